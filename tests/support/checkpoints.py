"""Checks that a checkpoint inside a run holds all that the fold does, and makes such checkpoints frequent."""

from collections.abc import Mapping
from contextlib import contextmanager
from unittest.mock import patch

import msgspec

from tellask.actors.agents.flow.streaming import map as streaming_map
from tellask.actors.agents.flow.streaming import sink
from tellask.actors.log.events import decode_event
from tellask.actors.log.folds import history as history_module
from tellask.actors.log.folds import saved_run
from tellask.actors.log.folds.history import History


@contextmanager
def at_small_scale(*, keeps_results=True):
    """Each commit has a checkpoint, and a batch has only `max_concurrency` items."""
    with (
        patch.multiple(history_module, STREAM_CHECKPOINT_BYTES=0, STREAM_CHECKPOINT_GROWTH=0),
        patch.object(streaming_map, "_LEAST_BATCH", 1),
        patch.object(sink, "MAX_KEPT_BYTES", sink.MAX_KEPT_BYTES * keeps_results),
    ):
        yield


def contents(value):
    """All that an object holds, in a form that can be compared."""
    if isinstance(value, msgspec.Struct):
        return type(value), [contents(getattr(value, name)) for name in value.__struct_fields__]
    own = {name: contents(each) for name, each in getattr(value, "__dict__", {}).items() if name != "_deadlines"}
    if isinstance(value, Mapping):
        return own, [(key, contents(each)) for key, each in value.items() if each != {}]
    return own or ([contents(each) for each in value] if isinstance(value, list | tuple) else value)


def assert_saved_whole(lines):
    history = History()
    for line in lines:
        history.apply(decode_event(line), len(line))
        if history.record:
            restored = saved_run.restore(saved_run.save(history.record))
            assert contents(restored) == contents(history.record)
