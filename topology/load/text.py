"""Reading a text file as any common editor may have saved it."""

import codecs
import logging
import os
import sys
from contextlib import nullcontext
from typing import BinaryIO

from ..errors import UnreadableFile
from ..values import MAX_BYTES
from ..wording import closest

WINDOWS_1252 = "windows-1252"

logger = logging.getLogger("tellask")


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def read_text(path: str, max_bytes: int = MAX_BYTES) -> str:
    """The text of a file, with `\\n` for line ends. Raises `UnreadableFile`, whose message is `NAME: cause`."""
    name, advice = name_of(path), "save the file as UTF-8"
    try:
        data = read_bytes(path, max_bytes)
        text = decoded(data, encoding := encoding_of(data), advice)
    except UnreadableFile as error:
        raise UnreadableFile(f"{name}: {error}") from None
    if encoding == WINDOWS_1252:
        logger.warning("%s: it is not UTF-8, so it is read as Windows-1252; if that is wrong, %s", name, advice)
    return with_newlines(text)


def read_bytes(path: str, max_bytes: int = MAX_BYTES) -> bytes:
    """A file's content, or standard input's for `-`."""
    if path == "-" and sys.stdin is None:
        raise UnreadableFile("it is closed")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            return _up_to(file, max_bytes)
    except (OSError, ValueError) as error:
        raise UnreadableFile(cause_of(path, error)) from None


def _up_to(file: BinaryIO, max_bytes: int) -> bytes:
    """Read in blocks, since `read(n)` reserves n bytes however short the file is."""
    data = bytearray()
    while block := file.read(1 << 20):
        data += block
        if len(data) > max_bytes:
            raise UnreadableFile(f"it is larger than the limit of {max_bytes >> 20} MiB")
    return bytes(data)


def decoded(data: bytes, encoding: str, advice: str) -> str:
    """The text with no byte order mark, and with its line ends as they are."""
    fault = None
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text, fault = data.decode(encoding, "replace"), error
    if "\0" in text:
        line = _last_line(text[: text.index("\0")])
        raise UnreadableFile(f"this is not a text file: line {line} has a NUL character")
    if fault is not None:
        line = _last_line(data[: fault.start].decode(encoding, "replace"))
        raise UnreadableFile(f"line {line} is not valid {encoding.upper()}; {advice}")
    return text.lstrip("\ufeff")


def with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _last_line(text: str) -> int:
    return with_newlines(text).count("\n") + 1


def cause_of(name: str, error: Exception) -> str:
    if os.path.isdir(name):
        return "this is a folder, not a file"
    if not isinstance(error, FileNotFoundError):
        return f"cannot read the file: {getattr(error, 'strerror', None) or error}"
    folder, base = os.path.split(name)
    try:
        match = closest(base, os.listdir(folder or "."))
    except OSError:
        match = None
    return f"no such file; did you mean {os.path.join(folder, match)!r}?" if match else "no such file"


def encoding_of(data: bytes) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # First: UTF-32's LE mark starts with UTF-16's.
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if data.startswith(codecs.BOM_UTF8):
        return "utf-8"
    # In UTF-16 with no mark, every other byte of Latin text is zero.
    even, odd = data[0:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) > max(len(data[:400]) // 4, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    # Damaged UTF-8 would also decode as Windows-1252, with every accent garbled. So choose Windows-1252 only if the
    # invalid bytes outnumber the valid multi-byte characters.
    text = data.decode("utf-8", "ignore")
    stray = len(data) - len(text.encode())
    return WINDOWS_1252 if stray > len(text) - len(text.encode("ascii", "ignore")) else "utf-8"
