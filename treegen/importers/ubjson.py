"""Decodes the subset of Universal Binary JSON that XGBoost writes, so that its files can be read without XGBoost."""

from typing import Any

import numpy as np

from treegen.serialization.integrity import ModelIntegrityError, require_valid

_DTYPE_BY_MARKER = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANT_BY_MARKER = {b"Z": None, b"T": True, b"F": False}


def loads(content: bytes) -> Any:
    return _UbjsonReader(content).read_value()


class _UbjsonReader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._offset = 0

    def read_value(self) -> Any:
        marker = self._read_bytes(1)
        if marker in _DTYPE_BY_MARKER:
            return self._read_numbers(marker, 1)[0]
        if marker in _CONSTANT_BY_MARKER:
            return _CONSTANT_BY_MARKER[marker]
        if marker == b"S":
            return self._read_string()
        if marker == b"[":
            return self._read_array()
        if marker == b"{":
            members = {}
            while not self._accept_marker(b"}"):
                key = self._read_string()
                members[key] = self.read_value()
            return members
        raise ModelIntegrityError(f"byte {self._offset:,} is not a type marker")

    def _read_array(self) -> list[Any]:
        marker = self._read_bytes(1) if self._accept_marker(b"$") else None
        require_valid(self._accept_marker(b"#"), "an array has no length")
        count = self.read_value()
        return self._read_numbers(marker, count) if marker else [self.read_value() for _ in range(count)]

    def _read_string(self) -> str:
        return self._read_bytes(self.read_value()).decode()

    def _read_numbers(self, marker: bytes, count: int) -> list[Any]:
        dtype = np.dtype(_DTYPE_BY_MARKER[marker])
        return np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype).tolist()

    def _accept_marker(self, marker: bytes) -> bool:
        is_match = self._content.startswith(marker, self._offset)
        self._offset += is_match
        return is_match

    def _read_bytes(self, count: int) -> bytes:
        require_valid(0 <= count <= len(self._content) - self._offset, "it is truncated")
        self._offset += count
        return self._content[self._offset - count : self._offset]
