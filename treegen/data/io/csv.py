"""The reader for delimited text. Every cell is a string, or null if it is empty.

The text is read in blocks. pyarrow parses a block in which each line is one full row. Any other block, such as one
with a blank line, a multiline cell or an error, is parsed record by record, which tracks line numbers.
"""

import io
import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from treegen.data.io.batch import InputBatch, make_row_locator
from treegen.data.io.csv_dialect import CsvLayout, CsvRecord, detect_layout
from treegen.data.io.header import count_nonempty, warn_repeated_headers
from treegen.data.io.source import InputFile
from treegen.data.io.text import detect_encoding, iter_lines, open_text, read_line
from treegen.data.parsing.markers import SUMMARY_LABEL
from treegen.errors import DataError, format_plural
from treegen.jit.threads import get_thread_count, run_parallel
from treegen.options import ReadOptions

_MIN_BLOCK_SIZE = 1 << 20
_STREAMING_BLOCK_COUNT = 4  # The blocks that are prefetched and parsed in parallel.
_FULL_READ_BLOCK_COUNT = 16


@dataclass
class _TextBlock:
    text: str
    table: Any = None  # None unless each line is one full row.


class _ParsedRows(NamedTuple):
    table: Any
    line_numbers: Any  # The line on which each row starts.
    last_line: int


def read_delimited(source: InputFile, options: ReadOptions, *, read_all: bool) -> Iterator[InputBatch]:
    encoding = detect_encoding(source, options)
    layout = detect_layout(source, encoding, options)
    delimiter = layout.dialect.delimiter if len(layout.raw_names) > 1 else None
    header_locations: list[str] = []
    with open_text(source, encoding) as text:
        for table, lines, _ in _iter_parsed_rows(text, layout, read_all):
            if (is_header := _find_repeated_headers(table, layout)) is not None:
                lines = np.asarray(lines)
                header_locations += [f"line {line}" for line in lines[is_header]]
                table = table.filter(~is_header)
                lines = lines[~is_header]
            locate_row = make_row_locator("line", lines)
            yield InputBatch(layout.raw_names, table.columns, locate_row, delimiter, layout.sample_rows)
    warn_repeated_headers(header_locations)


def _iter_parsed_rows(text: IO[str], layout: CsvLayout, read_all: bool) -> Iterator[_ParsedRows]:
    """Yield at least one batch of rows, which may be empty."""
    line = layout.n_header_lines
    for _ in range(line):
        read_line(text)
    texts = _iter_text_blocks(text, _compute_block_size(layout))
    n_blocks = _FULL_READ_BLOCK_COUNT if read_all else _STREAMING_BLOCK_COUNT
    while blocks := _prefetch_blocks(texts, n_blocks, layout):
        while blocks:
            tables: list[Any] = []
            while blocks and blocks[0].table is not None and (read_all or not tables):
                tables.append(blocks.popleft().table)
            if tables:
                table = pa.concat_tables(tables)
                rows = _ParsedRows(table, range(line + 1, line + table.num_rows + 1), line + table.num_rows)
            else:
                rows = _parse_records(blocks, text, line, layout)
            line = rows.last_line
            yield rows
    if line == layout.n_header_lines:
        yield _ParsedRows(_build_arrow_schema(layout).empty_table(), [], line)


def _iter_text_blocks(text: IO[str], size: int) -> Iterator[str]:
    """Yield blocks of complete lines. A block is small enough to stay in the CPU cache between passes over it."""
    while block := text.read(size) + read_line(text):
        yield block


def _compute_block_size(layout: CsvLayout) -> int:
    return max(_MIN_BLOCK_SIZE, 4_000 * len(layout.raw_names))  # A wide table needs larger blocks for enough rows.


def _build_arrow_schema(layout: CsvLayout) -> Any:
    return pa.schema([(str(index), pa.string()) for index in range(len(layout.raw_names))])


def _prefetch_blocks(texts: Iterator[str], max_blocks: int, layout: CsvLayout) -> deque[_TextBlock]:
    """Read and parse up to `max_blocks` blocks. One thread reads while the others parse."""
    blocks: deque[_TextBlock] = deque()
    schema = _build_arrow_schema(layout)
    read_lock = threading.Lock()

    def read_and_parse(task: int, worker: int) -> None:
        with read_lock:
            if (text := next(texts, None)) is None:
                return
            blocks.append(block := _TextBlock(text))
        if not layout.dialect.is_whitespace_delimited:
            block.table = _try_parse_block(text, schema, layout)

    run_parallel(read_and_parse, range(max_blocks), get_thread_count())
    return blocks


def _try_parse_block(text: str, schema: Any, layout: CsvLayout) -> Any:
    """Return None unless each line is one full row and the unnamed trailing columns are empty."""
    table = parse_block(text, layout.dialect.delimiter, schema)
    if table is None or any(column.null_count < len(column) for column in table.columns[layout.n_named_columns :]):
        return None
    return table


def parse_block(text: str, delimiter: str, schema: Any) -> Any:
    """Return `text` as an Arrow table of strings, or None unless each line is one row of `schema`."""
    if text.startswith("\ufeff") or not "\0" < delimiter < "\x7f":  # pyarrow drops the first and refuses the second.
        return None
    content = (text if text.endswith(("\n", "\r")) else text + "\n").encode()
    # pyarrow's I/O thread would abort the process if it released a Python object during shutdown.
    buffer = pa.allocate_buffer(len(content))
    memoryview(buffer).cast("B")[:] = content
    try:
        table = pa.csv.read_csv(
            buffer,
            pa.csv.ReadOptions(column_names=schema.names, use_threads=False, block_size=len(content) + 1),
            pa.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=len(schema) > 1),
            pa.csv.ConvertOptions(column_types=schema, strings_can_be_null=True, null_values=[""], check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    line_count = content.count(b"\n")
    if b"\r" in content:
        line_count += content.count(b"\r") - content.count(b"\r\n")
    if table.num_rows != line_count:
        return None
    has_open_quote = (table.columns[-1][-1].as_py() or "").endswith(("\n", "\r"))
    return None if has_open_quote else table


def _parse_records(blocks: deque[_TextBlock], stream: IO[str], after_line: int, layout: CsvLayout) -> _ParsedRows:
    """Consume and parse the first of `blocks`, and each further block into which the last record continues."""
    end = after_line  # The last line of the blocks consumed so far.

    def iter_block_lines() -> Iterator[str]:
        nonlocal end
        while blocks:
            lines = io.StringIO(blocks.popleft().text, newline="").readlines()
            end += len(lines)
            yield from lines
        yield from iter_lines(stream)

    rows = []
    starts = []
    last_line = after_line
    for record in layout.dialect.iter_records(iter_block_lines(), after_line):
        if record.cells or len(layout.raw_names) == 1:
            rows.append(_normalize_record(record, layout))
            starts.append(record.first_line)
        last_line = record.last_line
        if last_line >= end:
            break
    columns = [pa.array([row[index] or None for row in rows], pa.string()) for index in range(len(layout.raw_names))]
    return _ParsedRows(pa.table(columns, schema=_build_arrow_schema(layout)), np.array(starts, np.int64), last_line)


def _normalize_record(record: CsvRecord, layout: CsvLayout) -> Sequence[str]:
    cells = record.cells
    width = len(layout.raw_names)
    if len(cells) == width and (layout.n_named_columns == width or not count_nonempty(cells[layout.n_named_columns :])):
        return cells
    if not count_nonempty(cells):
        return [""] * width
    if cells == layout.header:
        return layout.raw_names
    if len(cells) < width and _is_summary_line(cells):
        return [*cells, *[""] * (width - len(cells))]
    count = format_plural(len(cells), "cell")
    reference = "header" if layout.header else "table"
    raise DataError(f"Line {record.first_line} has {count}, but the {reference} has {layout.n_named_columns}.")


def _is_summary_line(cells: Sequence[str]) -> bool:
    """Return whether the only words in `cells` are one label such as Total. Exports omit its trailing cells."""
    words = [cell.strip() for cell in cells if re.search(r"[^\W\d_]{4}|^\W*[^\W\d_]+\W*$", cell)]
    return len(words) == 1 and SUMMARY_LABEL.fullmatch(words[0]) is not None


def _find_repeated_headers(table: Any, layout: CsvLayout) -> Any:
    """Return a bool mask of the rows that repeat the header, as in concatenated files, or None if there are none."""
    if not layout.header or count_nonempty(layout.raw_names) < 2:  # One cell may equal its column name by chance.
        return None
    repeated = pa.scalar(True)
    for index, name in reversed(list(enumerate(layout.raw_names))):
        # Each concatenated file may start with a byte-order mark, which also hides the quotes after it.
        variants = [name, f"\ufeff{name}", f'\ufeff"{name}"'] if index == 0 else [name]
        matches = pc.is_in(table.column(index), pa.array([text or None for text in variants], pa.string()))
        repeated = pc.and_(repeated, matches)
        if not pc.any(repeated).as_py():
            return None
    return repeated.to_numpy()
