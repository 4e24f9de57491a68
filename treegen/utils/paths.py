"""Expansion of an input path (a file, a directory or a glob pattern) to a list of files."""

import glob
import os
from itertools import takewhile
from pathlib import Path

StrPath = str | os.PathLike[str]


def is_glob_pattern(path: StrPath) -> bool:
    """Return whether `path` has `*`, `?` or `[` and is not the name of an existing file."""
    path = os.path.expanduser(path)
    return glob.has_magic(path) and not os.path.exists(path)


def list_input_files(path: StrPath) -> list[str]:
    """Return the files that `path` refers to, in order. A pattern or a directory may have none."""
    path = os.path.expanduser(path)
    if os.path.isdir(path):
        return _list_data_files(path)
    if not is_glob_pattern(path):
        return [path]
    files = []
    for match in sorted(glob.glob(path, recursive=True)):
        if os.path.isdir(match):
            files += _list_data_files(match)
        elif _is_data_file(match):
            files.append(match)
    return list(dict.fromkeys(files))  # `**` matches a directory and also the files in it.


def get_glob_prefix(path: StrPath) -> Path:
    """Return the components of `path` before the first one with a wildcard."""
    path = Path(os.path.expanduser(path))
    if not is_glob_pattern(path):
        return path
    return Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))


def _list_data_files(directory: str) -> list[str]:
    files = []
    for parent, subdirectories, names in os.walk(directory, onerror=_raise_error, followlinks=True):
        # Spark and Hive store internal files under names like _temporary. A name like _id=3 is a partition.
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "_")) or "=" in name]
        files += [os.path.join(parent, name) for name in names]
    return sorted(filter(_is_data_file, files))


def _raise_error(error: OSError) -> None:
    raise error  # By default os.walk skips a directory that it cannot list, which would silently drop its rows.


def _is_data_file(file: str) -> bool:
    """Return False for hidden files, markers such as _SUCCESS, and the empty part files that Spark writes."""
    name = os.path.basename(file)
    is_marker = name.startswith("_") and "." not in name
    return not name.startswith(".") and not is_marker and os.path.getsize(file) > 0
