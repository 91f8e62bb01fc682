"""Reading a text file as any common editor may have saved it."""

import codecs
import os
from contextlib import nullcontext
from typing import BinaryIO

from ..errors import UnreadableFile
from ..values import MAX_BYTES
from ..wording import closest


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES, stream: BinaryIO | None = None) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with no byte order mark and `\\n` for line ends.

    A `stream` is read in the file's place. Raises `UnreadableFile`, whose message is `NAME: cause`.
    """
    name = os.fspath(path)
    try:
        with nullcontext(stream) if stream else open(name, "rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise UnreadableFile(f"{name}: {_cause(name, error)}") from None
    if len(data) > max_bytes:
        raise UnreadableFile(f"{name}: it is larger than the limit of {max_bytes >> 20} MiB")
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UnreadableFile(f"{name}: line {line} is not valid {encoding.upper()}; save the file as UTF-8") from None
    if "\0" in text:
        raise UnreadableFile(f"{name}: this is not a text file")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _cause(name: str, error: Exception) -> str:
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


def _encoding_of(data: bytes) -> str:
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
    return "windows-1252" if stray > len(text) - len(text.encode("ascii", "ignore")) else "utf-8"
