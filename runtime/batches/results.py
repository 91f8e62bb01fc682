"""Reads a batch's results from its log."""

import tempfile
from array import array
from collections.abc import Iterator

from ...actors.log.events import ItemFinished, decode_event, encode_event
from ...actors.log.result import Result
from ..reading import read_page
from ..system import System


def results_of(system: System, run: Result) -> Iterator[ItemFinished]:
    """The last result of each item of the run's root, in order, up to the first item that has none. It blocks.

    The log has them in the order in which they finished, so they are sorted through a temporary file.
    """
    offsets, size, after = array("q"), 0, run.first_seq
    with tempfile.TemporaryFile() as file:
        while after < run.seq and (page := read_page(system, run.session, after).get()):
            after = page[-1].seq
            for event in page:
                if type(event) is ItemFinished and event.seq <= run.seq and "/" not in event.branch:
                    offsets.extend([-1] * (event.index + 1 - len(offsets)))
                    offsets[event.index] = size
                    size += file.write(encode_event(event) + b"\n")
        for offset in offsets:
            if offset < 0:
                return
            file.seek(offset)
            result = decode_event(file.readline())
            assert isinstance(result, ItemFinished)
            yield result
