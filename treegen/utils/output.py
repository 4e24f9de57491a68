"""Atomic file output that never overwrites an input."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from treegen.errors import FileError
from treegen.utils.paths import StrPath as StrPath
from treegen.utils.paths import list_input_files

_BINARY_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods", ".docx", ".doc", ".pdf", ".parquet", ".png", ".zip", ".gz"}


def check_writable(path: StrPath, inputs: Iterable[object] = ()) -> None:
    """Raise FileError if `path` is not writable or is among `inputs`, before any long work. Skip non-path inputs."""
    path = Path(path)
    for source in inputs if path.exists() else ():
        files = list_input_files(source) if isinstance(source, str | os.PathLike) else []
        if any(os.path.exists(file) and path.samefile(file) for file in files):
            raise FileError(f"{path} is also an input, and treegen never writes over one. Choose another output.")
    if path.is_dir():
        raise FileError(f"Cannot write {path}: it is a directory.")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir():
        raise FileError(f"Cannot write {path}: {directory} is not a directory.")
    if not os.access(path if path.exists() else directory, os.W_OK):
        raise FileError(f"Cannot write {path}: permission denied.")


def reject_binary_suffix(path: StrPath, content_type: str) -> None:
    """Raise FileError if the suffix of `path` implies a binary format, since text of `content_type` is written."""
    suffix = Path(path).suffix.lower()
    if suffix in _BINARY_SUFFIXES:
        raise FileError(f"Cannot write {path}: the output is {content_type}, not a {suffix} file.")


@contextmanager
def open_atomic(path: StrPath) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only if the block exits without an exception."""
    check_writable(path)
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must not be replaced.
            with open(path, "wb") as stream:
                yield stream
            return
        destination = Path(path).resolve()
        destination.parent.mkdir(parents=True, exist_ok=True)
        temporary = destination.with_name(f".treegen-{secrets.token_hex(6)}.tmp")
        try:
            # A replacement file is private until it gets the mode of the file that it replaces.
            mode = 0o600 if destination.exists() else 0o666
            with open(temporary, "xb", opener=partial(os.open, mode=mode)) as stream:
                yield stream
            if destination.exists():
                shutil.copymode(destination, temporary)
            temporary.replace(destination)
        finally:
            temporary.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror or error}.") from None


def write_files(files: Mapping[StrPath, str | bytes]) -> None:
    """Write all temporary files before renaming any, so that a failed write leaves no mix of old and new files."""
    with ExitStack() as stack:
        for path, content in files.items():
            stream = stack.enter_context(open_atomic(path))
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
