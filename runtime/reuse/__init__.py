"""Answers model requests from the log of an earlier session. Importing this does not import sqlite3."""

from ...actors.agents.activation import Activation, ReuseSource, RunContext
from ...actors.kernel.actor import Ref
from ...actors.kernel.dispatcher import Kernel


def start_reusing(source: ReuseSource, kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> Ref:
    from .loader import ReuseLoader

    return ReuseLoader.start(source, kernel, parent, run, me)
