"""The entry point for reading a file, directory or glob pattern in any supported format, whole or in batches."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from treegen.data.arrow_arrays import decode_dictionary, is_text
from treegen.data.io import formats
from treegen.data.io.batch import InputBatch, RowLocator, concat_batches
from treegen.data.io.directories import add_partition_columns, reject_versioned_table
from treegen.data.io.header import normalize_column_names
from treegen.data.io.size_limiter import SizeLimiter
from treegen.data.io.source import READ_ERRORS, InputFile, open_input_file, strip_compression_suffix
from treegen.data.parsing.normalizer import ValueNormalizer
from treegen.data.table import Table, decode_cli_text, to_table
from treegen.errors import DataError, FileError, TreegenError
from treegen.options import ReadOptions
from treegen.utils.logging import collect_warnings
from treegen.utils.output import StrPath
from treegen.utils.paths import get_glob_prefix, is_glob_pattern, list_input_files

_SAMPLE_CELLS = 20_000


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def read_table(data: Any, options: ReadOptions) -> Table:
    if not is_path(data):
        if not isinstance(data, Table):
            options.reject_file_options("a table in memory")
        return to_table(data)
    (table,) = read_batches(data, options, read_all=True)
    return table


def read_files(paths: list[str], options: ReadOptions) -> Table:
    """Concatenate files that have the same columns. The conventions of the first file apply to all."""
    with _open_sources(paths) as sources:
        return _read_full_table(sources, options, _derive_table_name(paths[0]), partition_root=Path())


def read_batches(path: StrPath, options: ReadOptions, *, read_all: bool = False) -> Iterator[Table]:
    """Yield at least one table, and with `read_all` exactly one. The `path` "-" is standard input."""
    path = os.path.expanduser(path)
    name = _derive_table_name(path)
    partition_root = None
    if os.path.isdir(path):
        partition_root = Path(path)
    elif is_glob_pattern(path):
        partition_root = Path()

    with _open_sources(_list_input_files(path)) as sources:
        if read_all:
            yield _read_full_table(sources, options, name, partition_root)
            return

        def iter_batches() -> Iterator[InputBatch]:
            return _iter_batches(sources, options, partition_root, read_all=False)

        normalizer = None
        for batch in iter_batches():
            if normalizer is None:
                normalizer = _make_normalizer(batch, options, sources)
                normalizer.iter_column_batches = lambda column: _iter_distinct_values(iter_batches(), column)
            yield _build_table(batch, name, normalizer)


def _read_full_table(sources: list[InputFile], options: ReadOptions, name: str, partition_root: Path | None) -> Table:
    limiter = SizeLimiter(sum(source.size for source in sources))
    for source in sources:
        with wrap_read_errors(source.name, prefix_path=len(sources) > 1):
            formats.check_file_size(source, limiter)
    batch = concat_batches(list(_iter_batches(sources, options, partition_root, read_all=True)))
    return _build_table(batch, name, _make_normalizer(batch, options, sources))


def _iter_distinct_values(batches: Iterator[InputBatch], name: str) -> Iterator[Any]:
    """Yield the trimmed distinct values of column `name` in each batch. Warnings of this second pass are dropped."""
    while True:
        with collect_warnings(propagate=False):
            batch = next(batches, None)
        if batch is None:
            return
        column = decode_dictionary(batch.columns[normalize_column_names(batch.raw_names).index(name)])
        if is_text(column):
            yield pc.utf8_trim_whitespace(pc.unique(column).drop_null())


def _list_input_files(path: str) -> list[str]:
    with wrap_read_errors(path):
        files = list_input_files(path)
    if files != [path]:
        reject_versioned_table(path, files)
    if not files:
        message = f"No file matches {path}." if is_glob_pattern(path) else f"The directory {path} holds no table."
        raise FileError(message)
    return files


@contextmanager
def _open_sources(files: list[str]) -> Iterator[list[InputFile]]:
    with ExitStack() as stack:
        sources = []
        for file in files:
            with wrap_read_errors(file):
                sources.append(stack.enter_context(open_input_file(file)))
        yield sources


def _iter_batches(
    sources: list[InputFile], options: ReadOptions, partition_root: Path | None, *, read_all: bool
) -> Iterator[InputBatch]:
    """Yield the batches of all `sources`, with their columns in the order of the first."""
    has_multiple_files = len(sources) > 1
    first_names = None
    for source in sources:
        with wrap_read_errors(source.name, prefix_path=has_multiple_files):
            for batch in formats.iter_file_batches(source, options, read_all=read_all):
                if partition_root is not None:
                    batch = add_partition_columns(batch, _get_partition_path(source.name, partition_root))
                first_names = first_names or batch.raw_names
                if has_multiple_files:
                    batch = _reorder_columns(batch, first_names, sources[0].name)
                    batch = replace(batch, locate_row=_prefix_row_locator(source.name, batch.locate_row))
                yield batch


@contextmanager
def wrap_read_errors(path: str, *, prefix_path: bool = False) -> Iterator[None]:
    """Convert library errors to `TreegenError`. With `prefix_path`, every message names `path`."""
    try:
        yield
    except TreegenError as error:
        if prefix_path:
            raise type(error)(f"{path}: {error}") from None
        raise
    except UnicodeError as error:
        raise DataError(f"{path} is not all in one text encoding ({error}). Name its --encoding.") from None
    except MemoryError:  # Arrow's is also an ArrowException.
        raise
    except READ_ERRORS as error:
        raise FileError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _get_partition_path(file: str, root: Path) -> Path:
    directory = Path(file).parent
    return directory.relative_to(root) if directory.is_relative_to(root) else directory


def _reorder_columns(batch: InputBatch, raw_names: Sequence[str], first_file: str) -> InputBatch:
    if batch.raw_names == raw_names:
        return batch
    expected = normalize_column_names(raw_names)
    names = normalize_column_names(batch.raw_names)
    if sorted(names) != sorted(expected):
        raise DataError(f"The file does not have the same columns as {first_file}.")
    by_name = dict(zip(names, batch.columns, strict=True))
    return replace(batch, raw_names=raw_names, columns=[by_name[name] for name in expected])


def _prefix_row_locator(file: str, locate_row: RowLocator) -> RowLocator:
    return lambda row: f"{file}, {locate_row(row)}"


def _derive_table_name(path: str) -> str:
    """Return the file name without suffixes. For a pattern, return its literal name prefix, or else its directory."""
    if path == "-":
        return "data"
    name = strip_compression_suffix(os.path.abspath(get_glob_prefix(path))).stem
    if is_glob_pattern(path) and Path(path).parent == get_glob_prefix(path):
        prefix = re.split(r"[*?\[]", Path(path).name)[0].rstrip("-_. 0123456789")
        if prefix not in ("", "part"):
            name = Path(prefix).stem
    return decode_cli_text(name) or "data"


def _make_normalizer(batch: InputBatch, options: ReadOptions, sources: list[InputFile]) -> ValueNormalizer:
    def sample_cells() -> Any:
        return pa.array(islice(chain.from_iterable(batch.sample_rows), _SAMPLE_CELLS), pa.string())

    normalizer = ValueNormalizer(options, batch.delimiter, sample_cells if batch.sample_rows else None)
    normalizer.get_guessed_encoding = lambda: next(filter(None, (source.guessed_encoding for source in sources)), None)
    return normalizer


def _build_table(batch: InputBatch, name: str, normalizer: ValueNormalizer) -> Table:
    return Table(
        normalize_column_names(batch.raw_names),
        batch.n_rows,
        batch.columns.__getitem__,
        name=name,
        raw_names=tuple(batch.raw_names),
        normalizer=normalizer,
        locate_row=batch.locate_row,
        has_declared_types=batch.has_declared_types,
    )
