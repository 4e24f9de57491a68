"""Finding the header among the first rows of a sheet or a text file, and naming the columns."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from treegen.data.parsing.markers import DEFAULT_MARKERS
from treegen.errors import DataError, OptionError, format_plural
from treegen.options import ReadOptions
from treegen.utils.logging import log_warning

TextRow = Sequence[str]

SAMPLE_ROWS = 200
_MAX_EXTRA_HEADER_ROWS = 3
_MIN_DETECTION_ROWS = 20

_NUMBER = re.compile(r"[-+]?[$€£]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
_DATE_OR_TIME = re.compile(r"\d+[-/:][-+/:.\d TZ]+")


def count_nonempty(row: TextRow) -> int:
    return sum(map(bool, map(str.strip, row)))


def compute_modal_width(rows: Sequence[TextRow]) -> int:
    """Return the most frequent cell count of the nonempty `rows`. A tie goes to the earlier row."""
    return Counter(len(row) for row in rows if count_nonempty(row)).most_common(1)[0][0]


def has_header(options: ReadOptions) -> bool:
    return options.header and not options.names


def make_column_names(options: ReadOptions, width: int) -> list[str]:
    """Return `options.names`, or else x0, x1, ..., for a file without a header."""
    if options.names and len(options.names) != width:
        count = format_plural(len(options.names), "name")
        raise OptionError(f"--names gives {count}, but the file has {width:,} columns.")
    return list(options.names) or [f"x{index}" for index in range(width)]


def normalize_column_names(raw_names: TextRow) -> tuple[str, ...]:
    return tuple(name.strip() or f"column {number}" for number, name in enumerate(raw_names, 1))


def warn_repeated_headers(locations: Sequence[str]) -> None:
    if locations:
        more = f" and {len(locations) - 5:,} more" if len(locations) > 5 else ""
        log_warning(f"Skipped the header where it is repeated: {', '.join(locations[:5])}{more}.")


def find_header(rows: Sequence[TextRow], options: ReadOptions) -> int:
    """Return the header's index in `rows`, which are not all empty. With --skip-rows, it is the first nonempty row."""
    nonempty_indices = [index for index, row in enumerate(rows) if count_nonempty(row)]
    if options.skip_rows is not None:
        return nonempty_indices[0]
    header_index = _skip_title_rows(rows, nonempty_indices)
    n_skipped = nonempty_indices.index(header_index)
    if _is_data_row(rows[header_index], rows[header_index + 1 :]):
        raise DataError(
            "The first row looks like data, not like the names of columns. Pass --no-header, or name the columns "
            f"with --names A,B,C. If it is the header, pass --skip-rows {header_index}."
        )
    if n_skipped:
        log_warning(f"Skipped {format_plural(n_skipped, 'line')} above the header. --skip-rows overrides this.")
    return header_index


def count_extra_header_rows(rows: Sequence[TextRow], options: ReadOptions) -> int:
    """Return how many of `rows`, which follow the header, describe the columns. Raise an error if that is unclear."""
    for count, row in enumerate(rows[:_MAX_EXTRA_HEADER_ROWS], 1):
        if count_nonempty(row) and all(cell.startswith('{"ImportId"') for cell in row if cell):
            log_warning(f"Skipped {format_plural(count, 'extra header row')} of a survey export.")
            return count
    if options.skip_rows is None and len(rows) >= _MIN_DETECTION_ROWS and _is_extra_header_row(rows[0], rows[1:]):
        example = next(cell for cell in rows[0] if _classify_cell(cell) == "word")
        raise DataError(
            f"The row below the header looks like a second header row, such as questions or units: {example[:60]!r}. "
            "Delete the extra header rows. If it is data, pass --skip-rows with the number of lines above the header."
        )
    return 0


def _is_extra_header_row(row: TextRow, below: Sequence[TextRow]) -> bool:
    """Return whether `row` has a unique word in 2 or more numeric or categorical columns, and no other value."""
    unusual_count = 0
    for index, cell in enumerate(row):
        if _classify_cell(cell) == "missing":
            continue
        column = [other[index].strip() for other in below if len(other) == len(row)]
        if _classify_cell(cell) != "word" or cell.strip().casefold() in map(str.casefold, column):
            return False
        values = [value for value in column[_MAX_EXTRA_HEADER_ROWS:] if _classify_cell(value) != "missing"]
        has_words = any(_classify_cell(value) == "word" for value in values)
        unusual_count += bool(values) and (not has_words or 10 * len(set(values)) <= len(values))
    return unusual_count >= 2


def _skip_title_rows(rows: Sequence[TextRow], nonempty_indices: list[int]) -> int:
    width = compute_modal_width(rows)
    max_nonempty = max(count_nonempty(row) for row in rows if len(row) == width)
    for index, next_index in pairwise(nonempty_indices):
        if not _is_title_row(rows[index], rows[next_index], width, max_nonempty):
            return index
    return nonempty_indices[-1]


def _is_title_row(row: TextRow, next_row: TextRow, width: int, max_nonempty: int) -> bool:
    numbers_follow = any(_classify_cell(cell) == "number" for cell in next_row)
    if len(row) == width and count_nonempty(row) > 1 and numbers_follow:
        return False
    if len(row) < width and count_nonempty(row) < count_nonempty(next_row) == max_nonempty and not numbers_follow:
        return True
    n_names = count_nonempty(row)
    if len(row) == width > 1 and not row[0].strip() and row[-1].strip():
        n_names += 1  # pandas leaves its index unnamed.
    return n_names <= max_nonempty / 2


def _classify_cell(cell: str) -> Literal["missing", "number", "date", "word"]:
    cell = cell.strip()
    if not cell or cell.lower() in DEFAULT_MARKERS:
        return "missing"
    if _NUMBER.fullmatch(cell):
        return "number"
    return "date" if _DATE_OR_TIME.fullmatch(cell) else "word"


def _is_data_row(first: TextRow, below: Sequence[TextRow]) -> bool:
    """Return whether `first` is clearly a data row like the rows `below` it."""
    others = [row for row in below if len(row) == len(first) and not _is_repeated_row(row, first)]
    if below and not others:
        return False
    values: list[tuple[str, list[str]]] = []  # Each number or date of the first row, with the cells below it.
    n_words = n_recurring = 0
    for index, cell in enumerate(first):
        kind = _classify_cell(cell)
        if kind == "missing":
            continue
        column = [row[index].strip() for row in others if _classify_cell(row[index]) != "missing"]
        if column and all(_classify_cell(other) != kind for other in column):
            return False  # A word above numbers, for example, is a name.
        if kind == "word":
            n_words += 1
            n_recurring += cell.strip() in column
        else:
            values.append((cell.strip(), column))
    if n_recurring >= 2 and n_recurring > n_words / 2:
        return True
    return bool(values) and not _is_numeric_header(values, has_repeated_text=n_recurring > 0)


def _is_repeated_row(row: TextRow, first: TextRow) -> bool:
    """Return whether `row` equals `first`, ignoring the byte-order mark that a concatenated file may start with."""
    return row[1:] == first[1:] and row[0].strip('\ufeff"') == first[0].strip('"')


def _is_numeric_header(values: list[tuple[str, list[str]]], *, has_repeated_text: bool) -> bool:
    """Return whether the numbers in a first row are column names, such as pandas' 0, 1, 2 or years."""
    if not all(cell.isdecimal() and len(cell) < 10 for cell, _ in values):
        return False
    numbers = [int(cell) for cell, _ in values]
    if len(set(numbers)) == len(numbers) and all(_is_year(cell) for cell, _ in values):
        return not any(column and all(map(_is_year, column)) for _, column in values)
    if has_repeated_text:
        return False
    from_zero = list(range(len(numbers)))
    from_one = list(range(1, len(numbers) + 1))
    if len(numbers) == 1:  # One 0 is a name only above non-integers.
        return numbers == from_zero and not any(cell.isdecimal() for cell in values[0][1])
    return numbers == from_zero or (numbers == from_one and len(numbers) > 2)


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdecimal() and 1800 <= int(cell) <= 2100
