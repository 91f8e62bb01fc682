"""`--each`: what `tellask run` and `tellask resume` add to a run that is a batch."""

import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

import click
from msgspec.structs import replace

from ....actors.agents.flow.streaming.contexts import Item, SourceContext
from ....actors.errors import Refused
from ....topology.errors import UnreadableFile
from ....topology.topology import Topology
from ...batches.input_file import InputFile
from ...batches.output_file import OutputFile
from ...batches.wrapping import BatchInput, for_each
from ...files.outputs import is_same_file, is_special
from ...system import System
from ..options import RunOptions
from ..report import note
from ..text import inert


def batch_topology(
    options: RunOptions, system: System, topology: Topology, batch: BatchInput, out: TextIO, *, is_new: bool
) -> tuple[Topology, OutputFile]:
    if options.output and is_same_file(options.output, batch.file.path):
        raise Refused(f"cannot write {options.output}: it is the file of --each")
    if options.as_json and not options.output:
        raise Refused("a batch's results go to standard output, so with --json give --output too")

    def source(ctx: SourceContext[Any], input: object) -> Iterator[Item]:
        return batch.file.items(ctx, note)

    def show(data: bytes) -> None:
        if out.isatty() and sys.stderr.isatty():  # That puts it above the live tree.
            sys.stderr.write(inert(data.decode()))
        else:
            click.echo(inert(data.decode()) if out.isatty() else data.decode(), out, nl=False, color=True)

    output = OutputFile(system, options.output, show, is_new=is_new)
    return for_each(topology, source, output.sink, batch.concurrency), output


def resumed(batch: BatchInput, path: str | None, concurrency: int | None, *, is_read: bool) -> BatchInput:
    """The batch as the options of `tellask resume` change it. `is_read` says that the log has all of its records."""
    file = batch.file
    if path is not None:
        file = replace(file, path=path, is_gzipped=path.lower().endswith(".gz"))
    if not is_read:
        _require_same_records(file, is_given=path is not None)
    elif file.checksum is not None and os.path.isfile(file.path):
        try:
            file.require_unchanged()
        except UnreadableFile:
            note(f"{file.path} has changed since the batch read it; the batch keeps the records that it read")
    return BatchInput(file, concurrency or batch.concurrency)


def _require_same_records(file: InputFile, *, is_given: bool) -> None:
    if file.checksum is None and not is_given:
        raise Refused("the batch was read from a pipe; give it the same records again, with --each - or --each PATH")
    if file.checksum is not None and (file.path == "-" or is_special(file.path)):
        raise Refused("the batch was read from a file, so --each must name that file or a copy of it")
    file.require_unchanged()
