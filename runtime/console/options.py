"""The options that the commands which run a topology share, and what they mean."""

import inspect
import os
import re
import shlex
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ...actors.errors import Refused
from ...actors.log.failure import Failure
from ...topology.load.files import load
from ...topology.load.imports import resolve
from ...topology.specs import LLM
from ...topology.topology import Topology
from ..cluster.options import PerWorker
from ..resources import ModelChoice, redirect
from ..secrets import fault_of
from ..stores import open_store, without_secrets
from ..system import DEFAULT_STORE, System, default_store
from ..virtual_clock import VirtualClock

_VARIABLE = re.compile(r"[A-Z]+(_[A-Z0-9]+)*")


GC_THRESHOLD = 100_000


class RunOptions(Struct, frozen=True, kw_only=True):
    file: str
    store: str | None
    model: str | None
    base_url: str | None
    deps: str | None
    as_json: bool = False
    quiet: bool = False
    output: str | None = None
    cluster: str | None = None
    reuse: str | None = None
    secret: tuple[str, ...] = ()
    """The names of environment variables."""
    is_batch: bool = False
    """Whether the run is one of `--each`, whose output is written as it goes."""

    @property
    def where(self) -> str:
        return default_store() if self.store is None else self.store

    @property
    def is_in_memory(self) -> bool:
        return self.where in ("memory", ":memory:")

    @property
    def secrets(self) -> list[str]:
        return [secret_in(name) for name in self.secret]

    @asynccontextmanager
    async def system(
        self, topology: Topology, *, create: bool, clock: VirtualClock | None = None
    ) -> AsyncIterator[System]:
        """A system on the running loop. A store that is missing is made only if `create`."""
        models = self.models(topology)
        with closing(open_store(self.where, create=create)) as store:
            async with System(store, models, cluster=self.cluster, secrets=self.secrets, clock=clock) as system:
                yield system

    def load_with_root(self) -> Topology:
        if not (topology := load(self.file)).root:
            usage = shlex.join([self.file, next(iter(topology.entities)), "KEY", "MESSAGE"])
            raise Refused(f"{self.file} has only entities, so it has no root to run; try `tellask ask {usage}`")
        return topology

    def models(self, topology: Topology) -> dict[str, ModelChoice]:
        """`--model` and `--base-url` apply to every model that an agent uses."""
        used = {agent.model for agent in topology.agents.values() if isinstance(agent, LLM)}
        if self.model:
            names = used or {"default"}
            return {name: redirect(topology.models.get(name), self.model, self.base_url) for name in names}
        if self.base_url:
            return {name: replace(spec, base_url=self.base_url) for name, spec in topology.models.items()}
        return {}

    def redirected(self, topology: Topology) -> Topology:
        models = self.models(topology)
        return topology.replace(models={**topology.models, **models}) if models else topology

    def deps_factory(self) -> Callable[[], Any] | None:
        if self.deps is None:
            return None
        factory = resolve(self.deps, Path(self.file).resolve().parent)
        if not callable(factory):
            raise Refused(f"--deps needs a function that takes no arguments, and {self.deps} is not one")
        return factory

    async def make_deps(self) -> object:
        if (factory := self.deps_factory()) is None:
            return None
        try:
            deps = factory()
            deps = await deps if inspect.isawaitable(deps) else deps
        except Exception as error:
            failure = Failure.of(error)
            raise Refused(f"--deps {self.deps} failed:\n{failure.traceback or failure.cause}".rstrip()) from None
        return PerWorker(factory, local=deps) if self.cluster else deps

    def command(self, verb: str, session: str, *more: str) -> str:
        """The command line that continues a session. It names $TELLASK_STORE's store too: that may not stay set."""
        store = None if self.where == DEFAULT_STORE else without_secrets(self.where)
        # A URL is shown without its password, so one that has a password is passed by the variable.
        by_variable = self.store is None and store not in (None, self.where)
        flags = {
            "--store": None if by_variable else store,
            "--model": self.model,
            "--base-url": self.base_url,
            "--deps": self.deps,
        }
        flags |= {"--cluster": self.cluster, "--output": self.output}
        given = [word for option, value in flags.items() if value for word in (option, value)]
        given += [word for name in self.secret for word in ("--secret", name)]
        command = shlex.join([_program(), verb, self.file, "--session", session, *given, *more])
        return f'{command} --store "$TELLASK_STORE"' if by_variable else command


def secret_in(name: str) -> str:
    """The value of the variable. A name that is not set may be the secret itself, so an error may not show it."""
    if name not in os.environ:
        shown = f"${name} is" if _VARIABLE.fullmatch(name) and name not in os.environ.values() else "that is"
        raise Refused(f"--secret takes the name of an environment variable, and {shown} not set")
    if fault := fault_of(os.environ[name]) if os.environ[name] else "is empty":
        raise Refused(f"--secret: ${name} {fault}")
    return os.environ[name]


def _program() -> str:
    """The command as it was typed, if plain `tellask` on the PATH would not run this program."""
    typed, found = sys.argv[0], shutil.which("tellask")
    if Path(typed).stem != "tellask" or (found and os.path.realpath(found) == os.path.realpath(typed)):
        return "tellask"
    return typed
