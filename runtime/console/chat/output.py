"""Prints a chat's fragments. A terminal gets them as they come; in a pipe, standard output gets only answers."""

from collections.abc import Iterable
from typing import TextIO

import click

from ..terminal import has_colour
from ..text import inert
from .transcript import Fragment


class ChatOutput:
    def __init__(self, out: TextIO, err: TextIO) -> None:
        self.streams = out.isatty()
        self._out, self._err = out, err
        self._at_line_start = True
        self._held: list[str] = []
        """In a pipe: the latest speaker and their text, until it is known whether that is the turn's answer."""

    def show(self, fragments: Iterable[Fragment]) -> None:
        for kind, text in fragments:
            if kind == "note":
                self.note(text)
            elif not self.streams:
                if kind == "speaker":
                    self._flush_held()
                self._held.append(text)
            elif kind == "speaker":
                label = f"{inert(text)}: "
                self._write(click.style(label, fg="cyan", bold=True) if has_colour(self._out) else label)
            elif kind == "text":
                # Each control character is made inert by itself, so a sequence that is split over tokens is too.
                self._write(inert(text))
            else:
                self._write("" if self._at_line_start else "\n")

    def answer(self, output: str | None, *, already_shown: bool) -> None:
        """End a turn. One that has no output, such as one that waits for a message, answers with its last reply."""
        if self.streams:
            if output is not None and not already_shown:
                self._write(inert(output) + "\n")
            return
        last = "".join(self._held[1:])
        if output is None or last.strip() == output.strip():
            output, self._held = (last or None) if output is None else output, []
        self._flush_held()
        if output is not None:
            self._write(output + "\n")

    def note(self, text: str) -> None:
        self.print(f"  {text}", dim=True)

    def print(self, text: str, *, dim: bool = False) -> None:
        self._flush_held()
        line = inert(text)
        click.echo(click.style(line, dim=True) if dim and has_colour(self._err) else line, self._err)

    def _flush_held(self) -> None:
        if held := self._held:
            self._held = []
            self.print(f"{held[0]}: {''.join(held[1:])}")

    def _write(self, text: str) -> None:
        if text:
            self._at_line_start = text.endswith("\n")
            self._out.write(text)
            self._out.flush()
