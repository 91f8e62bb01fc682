"""`tellask copy`: shows a copy's progress, and says what came of it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from ...stores import without_secrets
from ...stores.copying.copy import copy_store
from ..text import inert, json_line, table


def copy_and_report(source: str, target: str, *, as_json: bool) -> None:
    totals, was_there = copy_store(source, target, _progress)
    source, target = without_secrets(source), without_secrets(target)
    if as_json:
        click.echo(json_line({"from": source, "to": target, "already_copied": was_there, **totals._asdict()}))
    else:
        done = f"{target} already holds a copy of {source}" if was_there else f"copied {source} to {target}"
        counts = [(name.replace("_", " "), f"{count:,}") for name, count in totals._asdict().items()]
        click.echo(inert(f"{done}, and verified it\n{table(counts)}"))
    click.echo(
        "From now on use only one of the two stores: each would go on with the same runs and messages.", err=True
    )


@contextmanager
def _progress(phase: str, events: int) -> Iterator[Callable[[int], None]]:
    with click.progressbar(length=events, label=f"{phase:9}", file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        yield bar.update
