"""The slow record-by-record parser, which tracks line numbers, and detection of the delimiter, header and width."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from treegen import limits
from treegen.data.io import header as headers
from treegen.data.io.header import SAMPLE_ROWS, TextRow, compute_modal_width, count_nonempty, find_header, has_header
from treegen.data.io.source import InputFile
from treegen.data.io.text import iter_lines, open_text
from treegen.errors import DataError, LimitError, OptionError
from treegen.options import ReadOptions

# A cell is either quoted or a run of non-whitespace characters. R writes a quote within quotes as \".
_WHITESPACE_CELL = re.compile(r'"((?:[^"\\]|\\.|"")*+)"(?![^ \t\r\n])|([^ \t\r\n]+)')
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_MAX_SNIFF_LINES = 40
_MAX_SNIFF_LINE_LENGTH = 2_000

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_LENGTH))


class CsvRecord(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]  # A blank line has none.
    starts_with_quote: bool


def iter_whitespace_records(lines: Iterable[str], after_line: int) -> Iterator[CsvRecord]:
    """Yield records whose cells are separated by runs of spaces and tabs."""
    for line_number, line in enumerate(lines, after_line + 1):
        cells = [unquoted or re.sub(r'\\"|""', '"', quoted) for quoted, unquoted in _WHITESPACE_CELL.findall(line)]
        yield CsvRecord(line_number, line_number, cells, line.startswith('"'))


def iter_delimited_records(lines: Iterable[str], after_line: int, delimiter: str) -> Iterator[CsvRecord]:
    """Yield records lazily: no line is consumed from `lines` before its record is requested."""
    buffer: list[str] = []  # The lines of the record that is being read.
    first_line = after_line + 1
    blank_chars = " \t\r\n\x1a".replace(delimiter, "")  # DOS ends a file with \x1a.

    def make_unclosed_quote_error() -> DataError:
        return DataError(f"Line {first_line}: a quoted cell starts here and is not closed.")

    def iter_buffered_lines() -> Iterator[str]:
        length = 0
        for line in lines:
            length = length + len(line) if buffer else len(line)
            if length > limits.MAX_LINE_LENGTH:
                raise LimitError(
                    f"Line {first_line}: a quoted cell starts here and is not closed within the limit of "
                    f"{limits.MAX_LINE_LENGTH:,} characters."
                )
            buffer.append(line)
            yield line
        if buffer:
            raise make_unclosed_quote_error()

    for cells in csv.reader(iter_buffered_lines(), delimiter=delimiter):
        if len(buffer) > 1:  # An unmatched quote extends to the next quote, which rarely ends a cell.
            try:
                next(csv.reader(buffer, delimiter=delimiter, strict=True))
            except csv.Error:
                raise make_unclosed_quote_error() from None
        last_line = first_line + len(buffer) - 1
        yield CsvRecord(first_line, last_line, cells if buffer[0].strip(blank_chars) else [], buffer[0].startswith('"'))
        first_line = last_line + 1
        buffer.clear()


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str
    is_whitespace_delimited: bool = False  # Any run of spaces and tabs is one delimiter.

    def iter_records(self, lines: Iterable[str], after_line: int) -> Iterator[CsvRecord]:
        if self.is_whitespace_delimited:
            return iter_whitespace_records(lines, after_line)
        return iter_delimited_records(lines, after_line, self.delimiter)


@dataclass(frozen=True)
class CsvLayout:
    dialect: CsvDialect
    raw_names: list[str]  # One for each cell of a row.
    n_named_columns: int  # The cells after these must be empty: they come from delimiters at the ends of the rows.
    header: TextRow  # As the file has it, or as --names gives it.
    n_header_lines: int
    sample_rows: Sequence[TextRow]


def detect_layout(source: InputFile, encoding: str, options: ReadOptions) -> CsvLayout:
    n_skipped = options.skip_rows or 0
    with open_text(source, encoding) as text:
        lines = islice(iter_lines(text), n_skipped, None)
        dialect = detect_dialect(list(iter_sample_lines(lines)), source.suffix, options)
    with open_text(source, encoding) as text:
        lines = islice(iter_lines(text), n_skipped, None)
        records = list(_iter_sample_records(dialect, lines, n_skipped))
    rows = [record.cells for record in records]
    if not any(map(count_nonempty, rows)):
        raise DataError("The file is empty.")
    if not has_header(options):
        width = compute_modal_width(rows)
        return CsvLayout(dialect, headers.make_column_names(options, width), width, options.names, n_skipped, rows)

    # R quotes its header. Above text rows it is one cell short, and would be mistaken for a title.
    is_from_r = records[0].starts_with_quote and _has_row_names(rows[0], records[1:], dialect)
    index = 0 if is_from_r else find_header(rows, options)
    header = rows[index]
    index += headers.count_extra_header_rows(rows[index + 1 :], options)
    sample = rows[index + 1 :]
    if _has_row_names(header, records[index + 1 :], dialect):
        return CsvLayout(dialect, ["", *header], len(header) + 1, header, records[index].last_line, sample)

    # Spreadsheets leave delimiters at the ends of the header, of the rows, or of both.
    width = compute_modal_width(sample) if any(map(count_nonempty, sample)) else len(header)
    if any(count_nonempty(row[min(width, len(header)) :]) for row in (header, *sample)):
        width = len(header)
    raw_names = (header + [""] * width)[:width]
    return CsvLayout(dialect, raw_names, min(len(header), width), header, records[index].last_line, sample)


def iter_sample_lines(lines: Iterable[str]) -> Iterator[str]:
    for line in islice(lines, _MAX_SNIFF_LINES):
        # A truncated line may end inside quotes, so its quotes are removed.
        yield line if len(line) < _MAX_SNIFF_LINE_LENGTH else line[:_MAX_SNIFF_LINE_LENGTH].replace('"', "") + "\n"


def _iter_sample_records(dialect: CsvDialect, lines: Iterable[str], after_line: int) -> Iterator[CsvRecord]:
    length = 0
    for record in islice(dialect.iter_records(lines, after_line), SAMPLE_ROWS):
        limits.check_limit(len(record.cells), limits.MAX_COLUMNS, "Columns", "Choose fewer before training.")
        yield record
        length += sum(map(len, record.cells))
        if length > limits.MAX_LINE_LENGTH:
            return


def detect_dialect(lines: list[str], suffix: str, options: ReadOptions) -> CsvDialect:
    if not any(line.strip() for line in lines):
        raise DataError("The file is empty.")
    if "\0" in "".join(lines)[:200]:
        raise DataError("The file holds NUL characters, so it is not a table in a format that treegen reads.")
    if options.delimiter:
        delimiter = _DELIMITER_NAMES.get(options.delimiter, options.delimiter)
        if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
            raise OptionError(f"--delimiter must be one character of ASCII, not a quote or newline; got {delimiter!r}.")
    else:
        delimiter = _detect_delimiter("".join(lines), suffix)
    if delimiter != " ":
        return CsvDialect(delimiter)
    rows = [record.cells for record in iter_whitespace_records(lines, 0) if record.cells]
    if not options.delimiter and len(rows[0]) == 1:
        return CsvDialect(",")  # There is one column, and its values have spaces in them.
    return CsvDialect(" ", is_whitespace_delimited=not _is_single_space_delimited(lines))


def _detect_delimiter(sample: str, suffix: str) -> str:
    candidates = [",", ";", "\t", "|"]
    # In a file named .csv, single spaces between unquoted words are within the cells, as in a column of timestamps.
    if suffix != ".csv" or re.search('" "|  ', sample):
        candidates.append(" ")
    if not any(other in sample for other in candidates[1:]):
        return ","  # There is nothing to choose, and the detector is slow to import.
    from clevercsv import Detector

    dialect = Detector().detect(sample, delimiters=candidates)
    if dialect is None:
        raise DataError("Cannot detect the delimiter. Pass --delimiter.")
    return dialect.delimiter or ","  # A file of one column has none.


def _is_single_space_delimited(lines: list[str]) -> bool:
    """Return whether one space separates the cells, so that two enclose an empty cell, as pandas writes it."""
    rows = [re.sub('"[^"]*"', "x", line.rstrip("\r\n")).split(" ") for line in lines if line.strip()]
    has_empty_cells = any("" in row[1:] for row in rows[1:])
    return has_empty_cells and "" not in rows[0][1:] and len({len(row) for row in rows}) == 1


def _has_row_names(header: TextRow, next_records: Sequence[CsvRecord], dialect: CsvDialect) -> bool:
    """Return whether each row starts with a row name that has no cell in `header`, as R writes it."""
    records = [record for record in next_records if count_nonempty(record.cells) and record.cells != header]
    rows = [record.cells for record in records]
    if not rows or compute_modal_width(rows) != len(header) + 1 or count_nonempty(header) < len(header):
        return False
    names = [row[0] for row in rows]
    if len(set(names)) < len(names) or not any(row[-1].strip() for row in rows):
        return False
    if all(record.starts_with_quote for record in records):
        return True
    # Unquoted names need more evidence if the delimiter is a comma, since a decimal comma also adds a cell.
    are_row_numbers = len(names) > 3 and names == [str(number) for number in range(1, len(names) + 1)]
    return len(header) > 1 and (dialect.delimiter != "," or are_row_numbers)
