"""Writing scored rows, a batch at a time."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from treegen.data.arrow_arrays import decode_dictionary, is_text
from treegen.errors import DataError, OptionError

OutputBatch = tuple[Sequence[str], Sequence[Any]]  # Column names and Arrow columns.

_FORMATS_BY_SUFFIX = {".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_UNSUPPORTED_SUFFIXES = {".xlsx", ".xls", ".ods", ".arff", ".json", ".gz", ".bz2", ".xz", ".zst", ".zip"}


def infer_output_format(path: Path | None) -> str:
    suffix = path.suffix.lower() if path else ""
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise OptionError(f"Predictions are written as .csv, .tsv, .parquet or .jsonl, not as {suffix}.")
    return _FORMATS_BY_SUFFIX.get(suffix, "csv")


def write_batches(batches: Iterable[OutputBatch], stream: BinaryIO, file_format: str) -> None:
    if file_format == "parquet":
        _write_parquet(batches, stream)
    elif file_format == "jsonl":
        _write_json_lines(batches, stream)
    else:
        _write_delimited(batches, stream, "\t" if file_format == "tsv" else ",")


def _write_delimited(batches: Iterable[OutputBatch], stream: BinaryIO, delimiter: str) -> None:
    """Write `batches`. A worker thread formats each batch while this thread reads and scores the next."""
    with ThreadPoolExecutor(1) as executor:
        future = None
        try:
            for names, columns in batches:
                if future is None:
                    stream.write(_format_lines([pa.array([name], pa.string()) for name in names], delimiter))
                previous = future
                future = executor.submit(_format_lines, columns, delimiter)
                if previous:
                    stream.write(previous.result())
        finally:  # The rows before an invalid one are still written.
            if future:
                stream.write(future.result())


def _write_json_lines(batches: Iterable[OutputBatch], stream: BinaryIO) -> None:
    for names, columns in batches:
        rows = zip(*(column.to_pylist() for column in columns), strict=True)
        records = ({key: None if cell != cell else cell for key, cell in zip(names, row, strict=True)} for row in rows)
        stream.writelines(json.dumps(record, ensure_ascii=False, default=str).encode() + b"\n" for record in records)


def _write_parquet(batches: Iterable[OutputBatch], stream: BinaryIO) -> None:
    import pyarrow.parquet

    with ExitStack() as stack:  # After an error too, the writer must close before the stream does.
        writer = None
        for names, columns in batches:
            table = pa.table(list(columns), names=list(names))
            if writer is None:
                writer = stack.enter_context(pyarrow.parquet.ParquetWriter(stream, table.schema))
            try:
                table = table.cast(writer.schema)
            except pa.ArrowException as error:
                raise DataError(f"A column changes type between batches, which Parquet cannot hold: {error}") from None
            writer.write_table(table)


def _format_lines(columns: Sequence[Any], delimiter: str) -> Any:
    """Return CSV bytes with minimal quoting, so that cells round-trip. Arrow's own writer quotes all text."""
    if not len(columns[0]):
        return b""
    cells = [_quote_cells(_format_column(decode_dictionary(column)), delimiter) for column in columns]
    cells[-1] = pc.binary_join_element_wise(cells[-1], "", "\n")
    return _get_data_buffer(pc.binary_join_element_wise(*cells, delimiter))


def _format_column(column: Any) -> Any:
    if pa.types.is_boolean(column.type):
        column = pc.if_else(column, "True", "False")
    elif pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    elif not (is_text(column) or pa.types.is_integer(column.type) or pa.types.is_date(column.type)):
        column = pa.array([_format_cell(value) for value in column.to_pylist()], pa.string())
    column = column.cast(pa.string()).fill_null("")
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _format_cell(value: Any) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)


def _quote_cells(text: Any, delimiter: str) -> Any:
    content = _get_data_buffer(text).to_pybytes()
    if not any(special.encode() in content for special in (delimiter, '"', "\n", "\r")):
        return text
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, f'[{delimiter}"\r\n]'), quoted, text)


def _get_data_buffer(text: Any) -> Any:
    """Return the concatenated bytes of the strings in `text`, without a copy."""
    _, offsets, data = text.buffers()
    bounds = memoryview(offsets).cast("i")
    return data[bounds[text.offset] : bounds[text.offset + len(text)]] if data else pa.py_buffer(b"")
