"""Bounds what a compressed file unpacks to, so that a small file cannot take gigabytes."""

import gzip
import io
import zipfile
import zlib

from ...topology.errors import UnreadableFile
from ...topology.values import MAX_BYTES

MAX_GZIP_EXPANSION = 300
MAX_ZIP_EXPANSION = 100
"""Lower, since a workbook's XML takes far more memory again once it is parsed."""
FREE_BYTES = 4 << 20
"""Any file may unpack to this size."""


def gunzip(data: bytes) -> bytes:
    try:
        # Seeking unpacks without keeping anything, so a file past a limit takes no memory.
        size = gzip.GzipFile(fileobj=io.BytesIO(data)).seek(MAX_BYTES + 1)
        _require_size(size, len(data), MAX_GZIP_EXPANSION, "unpack it first")
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read()
    except (OSError, EOFError, zlib.error) as error:
        raise UnreadableFile(f"it is damaged, cut short, or not in gzip's format: {error}") from None


def require_zip_size(data: bytes) -> None:
    """zipfile never gives more of a part than its declared size."""
    size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
    _require_size(size, len(data), MAX_ZIP_EXPANSION, "save its sheet as CSV")


def _require_size(size: int, packed: int, expansion: int, advice: str) -> None:
    if size > MAX_BYTES:
        raise UnreadableFile(f"it unpacks to more than the limit of {MAX_BYTES >> 20} MiB")
    if size > max(expansion * packed, FREE_BYTES):
        raise UnreadableFile(f"it unpacks to more than the limit of {expansion} times its size; {advice}")
