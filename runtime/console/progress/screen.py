"""Lines that are drawn again and again on a terminal, below whatever else is printed.

The cursor rests above them, where the next ordinary output belongs, and each frame is one write that ends there. So
nothing has to remember where the last frame was: a resized window, a child process that prints and another thread
cannot make it erase anything but itself.
"""

import io
import re
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from rich.console import Console
from rich.text import Text

from ..terminal import has_colour, size_of
from .tree import ASCII, Line

MAX_HEIGHT = 30

_ERASE_LINE, _ERASE_BELOW = "\x1b[K", "\x1b[J"
_SAVE, _RESTORE, _SCROLL = "\x1b7", "\x1b8", "\x1bD"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Screen:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._console = Console(file=io.StringIO(), color_system="standard" if has_colour(stream) else None)
        self._is_unicode = stream.encoding.lower().startswith("utf")
        self._redirects = ExitStack()
        self._open = False
        self._mid_line = False
        """While a printed line is unfinished nothing is drawn or erased: the cursor may be on its last character."""

    def room(self) -> tuple[int, int]:
        """The last column stays free, since a terminal may wrap on reaching it."""
        columns, lines = size_of(self._stream)
        return max(1, columns - 1), min(max(0, lines - 2), MAX_HEIGHT)

    def open(self) -> None:
        self._open = True
        above = cast(TextIO, _Above(self._stream, self))
        self._redirects.enter_context(redirect_stderr(above))
        if sys.stdout is self._stream:
            self._redirects.enter_context(redirect_stdout(above))

    def close(self) -> None:
        if self._open:
            self._open = False
            self._redirects.close()
            self._write(_ERASE_BELOW)

    def print(self, text: str) -> None:
        visible = _COLOUR.sub("", text)
        ends_mid_line = not visible.endswith("\n")
        # Any thread may print or draw, so no call stands between reading `_mid_line` and the write that relies on it.
        erase = _ERASE_BELOW if self._open and not self._mid_line else ""
        if visible:
            self._mid_line = ends_mid_line
        self._stream.write(erase + text)

    def draw(self, lines: list[Line], width: int) -> None:
        if self._open and lines:
            body = "".join(f"{_ERASE_LINE}\r\n{self._render(line, width)}" for line in lines)
            # Scrolling comes first, because the saved place does not move with the text.
            self._write(f"{_SCROLL * len(lines)}\x1b[{len(lines)}A{_SAVE}{body}{_ERASE_BELOW}{_RESTORE}")

    def _render(self, line: Line, width: int) -> str:
        text = Text.assemble(*line)
        text.truncate(width, overflow="ellipsis")
        with self._console.capture() as capture:
            self._console.print(text, end="", soft_wrap=True)
        return capture.get() if self._is_unicode else capture.get().translate(ASCII)

    def _write(self, text: str) -> None:
        with suppress(OSError):  # A run outlives a terminal that has gone.
            if not self._mid_line:
                self._stream.write(text)
            self._stream.flush()


class _Above:
    """Stands in for the stream, and clears the way for what the user's code prints."""

    def __init__(self, stream: TextIO, screen: Screen) -> None:
        self._stream = stream
        self._screen = screen

    def write(self, text: str) -> int:
        self._screen.print(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
