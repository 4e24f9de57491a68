"""Access to a file's bytes, through pipes and compression."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa

from treegen.errors import DataError, FileError, format_names

READ_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException

_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".zip"}


def strip_compression_suffix(path: str | Path) -> Path:
    """Return `sales.csv` for `data/sales.csv.gz`."""
    path = Path(path)
    return Path(path.stem if path.suffix.lower() in _COMPRESSED_SUFFIXES else path.name)


class InputFile:
    """A file that can be opened more than once."""

    def __init__(self, name: str, path: str) -> None:
        self.name = name  # The path that the user passed. For a pipe, `path` is that of a temporary copy.
        self.path = path
        self.suffix = strip_compression_suffix(name).suffix.lower()
        self.size = os.path.getsize(path)
        self.is_known_ascii = False  # Set by the first complete pass, so that later passes skip the check.
        self.guessed_encoding: str | None = None  # Set if the encoding was detected, and is not Unicode.
        with open(path, "rb") as stream:
            self.magic = stream.read(16)

    @property
    def is_zip(self) -> bool:
        return self.magic.startswith(b"PK\x03\x04")

    def open(self) -> IO[bytes]:
        """Open the decompressed content."""
        if self.is_zip:
            return self._open_zip_member()
        if self.magic.startswith(b"\x28\xb5\x2f\xfd"):
            return io.BufferedReader(pa.input_stream(self.path, compression="zstd"))
        if self.magic.startswith(b"\x1f\x8b"):
            return gzip.open(self.path)  # type: ignore[return-value]
        if re.match(b"BZh[1-9]1AY", self.magic):
            return bz2.open(self.path)
        if self.magic.startswith(b"\xfd7zXZ"):
            return lzma.open(self.path)
        return open(self.path, "rb")

    def _open_zip_member(self) -> IO[bytes]:
        with zipfile.ZipFile(self.path) as archive:
            members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
            if len(members) != 1:
                raise DataError(f"The archive must hold one table, but it holds {format_names(members)}.")
            try:
                return archive.open(members[0])
            except RuntimeError:
                raise FileError("The archive needs a password or an unsupported method. Unpack it first.") from None


@contextmanager
def open_input_file(path: str) -> Iterator[InputFile]:
    """Open `path`. A pipe is copied to a temporary file, which is deleted when the block or the program ends."""
    is_pipe = path == "-" or (os.path.exists(path) and not os.path.isfile(path))
    if not is_pipe:
        yield InputFile(path, path)
        return
    with tempfile.TemporaryDirectory(prefix="treegen-") as directory:
        copy_path = os.path.join(directory, "input")
        with ExitStack() as stack:
            pipe = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            shutil.copyfileobj(pipe, stack.enter_context(open(copy_path, "wb")))
        yield InputFile(path, copy_path)
