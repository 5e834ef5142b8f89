"""Packs text into compressed blocks, so that the page unpacks only what it shows."""

import base64
import json
import zlib

_BLOCK_BYTES = 2**19
_LEVEL = 4  # higher levels take much longer for a few percent


class Blocks:
    """A list of JSON values. `starts` has the number of each block's first item."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self._packed: list[bytes] = []
        self._open: list[str] = []
        self._size = self._count = 0

    def append(self, item: object) -> int:
        """Gives the item's number."""
        if not self._open:
            self.starts.append(self._count)
        self._open.append(to_json(item))
        self._size += len(self._open[-1])
        self._count += 1
        if self._size >= _BLOCK_BYTES:
            self._close()
        return self._count - 1

    def packed(self) -> list[bytes]:
        self._close()
        return self._packed

    def _close(self) -> None:
        if self._open:
            self._packed.append(pack(f"[{','.join(self._open)}]"))
        self._open, self._size = [], 0


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def pack(text: str) -> bytes:
    """Base64 has no `-` or `>`, so nothing in the text can end the comment that holds it."""
    return base64.b64encode(zlib.compress(text.encode(), _LEVEL))
