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
    """While shown, it replaces `sys.stderr`, so that it can erase the frame before the user's code prints."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._console = Console(file=io.StringIO(), color_system="standard" if has_colour(stream) else None)
        self._is_unicode = stream.encoding.lower().startswith("utf")
        self._redirects = ExitStack()
        self._is_shown = False
        self._mid_line = False
        """While a printed line is unfinished nothing is drawn or erased: the cursor may be on its last character."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def usable_size(self) -> tuple[int, int]:
        """Width and height. The last column stays free, since a terminal may wrap on reaching it."""
        columns, lines = size_of(self._stream)
        return max(1, columns - 1), min(max(0, lines - 2), MAX_HEIGHT)

    def show(self) -> None:
        self._is_shown = True
        self._redirects.enter_context(redirect_stderr(cast(TextIO, self)))
        if sys.stdout is self._stream:
            self._redirects.enter_context(redirect_stdout(cast(TextIO, self)))

    def hide(self) -> None:
        if self._is_shown:
            self._is_shown = False
            self._redirects.close()
            self._write_escapes(_ERASE_BELOW)

    def write(self, text: str) -> int:
        visible = _COLOUR.sub("", text)
        ends_mid_line = not visible.endswith("\n")
        # Any thread may print or draw, and threads switch at calls. So call nothing from here until the write.
        erase = _ERASE_BELOW if self._is_shown and not self._mid_line else ""
        if visible:
            self._mid_line = ends_mid_line
        self._stream.write(erase + text)
        return len(text)

    def draw(self, lines: list[Line], width: int) -> None:
        if self._is_shown and lines:
            body = "".join(f"{_ERASE_LINE}\r\n{self._render(line, width)}" for line in lines)
            # Scroll first, because a saved cursor position does not move when the text scrolls.
            self._write_escapes(f"{_SCROLL * len(lines)}\x1b[{len(lines)}A{_SAVE}{body}{_ERASE_BELOW}{_RESTORE}")

    def _render(self, line: Line, width: int) -> str:
        text = Text.assemble(*line)
        text.truncate(width, overflow="ellipsis")
        with self._console.capture() as capture:
            self._console.print(text, end="", soft_wrap=True)
        return capture.get() if self._is_unicode else capture.get().translate(ASCII)

    def _write_escapes(self, text: str) -> None:
        with suppress(OSError):  # A run outlives a terminal that has gone.
            if not self._mid_line:
                self._stream.write(text)
            self._stream.flush()
