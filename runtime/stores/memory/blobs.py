"""The memory store's blobs. Python frees each with the last event or mark that refers to it."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

from ..blobs.splitting import MIN_BYTES, Piece, Splitter, escaped


@dataclass(slots=True, weakref_slot=True)
class _Blob:
    data: bytes


@dataclass(slots=True)
class Packed:
    """Stands for the bytes that `bytes` gives of it."""

    parts: list[bytes | tuple[_Blob, int]]
    size: int

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return b"".join([escaped(part[0].data, part[1]) if isinstance(part, tuple) else part for part in self.parts])


class MemoryBlobs:
    def __init__(self) -> None:
        self._splitter = Splitter()
        self._blobs: WeakValueDictionary[bytes, _Blob] = WeakValueDictionary()

    def pack(self, session: str, data: bytes) -> bytes | Packed:
        if len(data) < MIN_BYTES or not (parts := self._splitter.split(session, data)):
            return data
        return Packed([self._shared(part) if isinstance(part, Piece) else part for part in parts], len(data))

    def _shared(self, piece: Piece) -> tuple[_Blob, int]:
        return self._blobs.setdefault(piece.data, _Blob(piece.data)), piece.escapes
