"""Detection of the subtotal, total and average rows of a file, which must not be trained on or scored."""

import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treegen.data.arrow_arrays import decode_dictionary, is_text, match_regex, to_arrow, to_numpy
from treegen.data.parsing.markers import SUMMARY_LABEL
from treegen.data.table import Table
from treegen.model.structure import Array
from treegen.utils.logging import log_warning

_MAX_FOOTER_ROWS = 12  # Only this many last rows are searched for a footer.
_MAX_SUBTOTALS_TESTED = 20
_LETTER_PATTERN = re.compile(r"[^\W\d_]")
_NUMBER_PATTERN = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_NUMBER_AFFIX_PATTERN = r"^[A-Z]{3} |[\s\x{a0}\x{202f}'%+\p{Sc}]"


def drop_summary_rows(table: Table) -> Table:
    """Return `table` without its subtotal rows and its footer. Only files have those."""
    if table.normalizer is None or table.n_rows < 3:
        return table
    return _drop_footer(_drop_subtotals(table))


def _drop_subtotals(table: Table) -> Table:
    """Drop the rows with a label such as Subtotal, if most of them hold the sums of the rows since the previous one."""
    label_rows = _find_labeled_rows(table)
    starts = np.append(0, label_rows + 1)[:-1]
    groups = [(int(start), int(stop)) for start, stop in zip(starts, label_rows, strict=True) if stop - start >= 2]
    # A single summary row near the end is a footer.
    if len(groups) < 2 and not (groups and groups[0][1] < table.n_rows - _MAX_FOOTER_ROWS):
        return table
    sample = groups[:_MAX_SUBTOTALS_TESTED]
    if 2 * sum(_is_subtotal(table, start, stop) for start, stop in sample) <= len(sample):
        return table
    locations = [table.locate_row(row) for row in label_rows[:5].tolist()]
    more = f" and {len(label_rows) - len(locations):,} more" if len(label_rows) > len(locations) else ""
    log_warning(f"Left out the totals and subtotals: {', '.join(locations)}{more}.")
    return table.take(np.delete(np.arange(table.n_rows), label_rows))


def _find_labeled_rows(table: Table) -> Array:
    """Return the ascending indices of the rows that have a summary label in a text column."""
    is_labeled = np.zeros(table.n_rows, bool)
    for index in range(len(table.names)):
        column = table.fetch_column(index)
        if is_text(column) and any(_LETTER_PATTERN.search(cell or "a") for cell in column.slice(0, 5).to_pylist()):
            values = pc.unique(column)
            candidates = values.filter(match_regex(values, "tota|sum|gesamt|[^ -~]", ignore_case=True)).to_pylist()
            if labels := [value for value in candidates if SUMMARY_LABEL.fullmatch(value.strip())]:
                is_labeled |= to_numpy(pc.is_in(column, pa.array(labels, column.type)))
    return np.flatnonzero(is_labeled)


def _is_subtotal(table: Table, start: int, stop: int) -> bool:
    """Return whether at least a third of the numbers in row `stop` are the sums of the rows from `start` up to it."""
    number_count = sum_count = 0
    for index in range(len(table.names)):
        column = decode_dictionary(to_arrow(table.fetch_column(index)[start : stop + 1]))
        cell = _format_cell(column[-1].as_py())
        if _parse_by_decimal_mark(pa.array([cell])):
            number_count += 1
            is_repeated = cell in map(_format_cell, column[:-1].slice(0, 1000).to_pylist())
            sum_count += not is_repeated and _matches_aggregate(cell, column[:-1], (np.sum,))
    return sum_count > 0 and 3 * sum_count >= number_count


def _drop_footer(table: Table) -> Table:
    start = max(2, table.n_rows - _MAX_FOOTER_ROWS)
    tails = [to_arrow(table.fetch_column(index)[start:]).to_pylist() for index in range(len(table.names))]
    rows = {start + offset: [_format_cell(cell) for cell in row] for offset, row in enumerate(zip(*tails, strict=True))}

    footer: list[int] = []
    for row_index in _find_footer_candidates(rows):
        if _is_summary_row(rows[row_index], table, footer[0] if footer else row_index):
            footer.append(row_index)
    if not footer:
        return table
    for row_index in footer:
        log_warning(f"Left out a total or an average at the end of the table: {table.locate_row(row_index)}.")
    return table.take(np.delete(np.arange(table.n_rows), footer))


def _format_cell(cell: Any) -> str:
    text = "" if cell is None or cell != cell else str(cell).strip()
    return "" if text in ("-", "–", "—", "NA") else text


def _find_footer_candidates(rows: dict[int, list[str]]) -> list[int]:
    """Return the rows with a label such as Total that only other such rows and one-cell remarks follow."""
    candidates = []
    for row_index, cells in reversed(rows.items()):
        if any(SUMMARY_LABEL.fullmatch(cell) for cell in cells):
            candidates.append(row_index)
        elif sum(map(bool, cells)) > 1:
            break
    return candidates[::-1]


def _is_summary_row(cells: list[str], table: Table, n_above: int) -> bool:
    """Return whether the labeled row `cells` aggregates the first `n_above` rows. The label alone is no evidence."""

    def slice_column(index: int) -> Any:
        return decode_dictionary(to_arrow(table.fetch_column(index)[:n_above]))

    label_index = next(index for index, cell in enumerate(cells) if SUMMARY_LABEL.fullmatch(cell))
    other_indices = [index for index, cell in enumerate(cells) if not SUMMARY_LABEL.fullmatch(cell)]
    blanks = [index for index in other_indices if not cells[index]]
    numbers = [index for index in other_indices if _parse_by_decimal_mark(pa.array([cells[index]]))]
    has_words = any(_LETTER_PATTERN.search(cells[index]) for index in other_indices if index not in numbers)
    n_matches = sum(_matches_aggregate(cells[index], slice_column(index)) for index in numbers)

    labels = slice_column(label_index)
    label_recurs = is_text(labels) and pc.any(pc.equal(pc.utf8_trim_whitespace(labels), cells[label_index])).as_py()
    if has_words or label_recurs:  # It resembles a data row, so a coincidental match must be excluded.
        return n_matches >= 2 and n_matches == len(numbers)
    if len(blanks) == len(other_indices) > 0:
        return True
    if n_matches and n_matches >= len(numbers) / 2:
        return True
    n_unusual_blanks = sum(slice_column(index).null_count == 0 for index in blanks)
    if n_unusual_blanks > len(numbers):
        return True
    # A total may be stale, or count rows that were filtered out. It is then still far above every other value.
    return n_unusual_blanks > 0 and all(_is_above_twice_max(cells[index], slice_column(index)) for index in numbers)


def _is_above_twice_max(cell: str, column: Any) -> bool:
    by_mark = _parse_by_decimal_mark(column)
    parsed = _parse_by_decimal_mark(pa.array([cell]))
    return any(parsed[mark][0] > 2 * np.max(by_mark[mark], initial=0) for mark in parsed.keys() & by_mark.keys())


def _matches_aggregate(cell: str, column: Any, aggregates: tuple[Any, ...] = (np.sum, np.mean)) -> bool:
    """Return whether `cell` equals one of the `aggregates` of `column`, to the precision of its digits."""
    by_mark = _parse_by_decimal_mark(column)
    for decimal_mark, (cell_value,) in _parse_by_decimal_mark(pa.array([cell])).items():
        values = by_mark.get(decimal_mark, ())
        if len(values) < 2 or cell_value == 0:
            continue
        decimals = re.search(rf"[{decimal_mark}](\d+)", cell)
        rounding = 0.5 * 10.0 ** -len(decimals[1]) if decimals else 0.5
        tolerance = min(rounding, 0.01 * abs(cell_value))
        for expected in (aggregate(values) for aggregate in aggregates):
            if math.isclose(cell_value, expected, rel_tol=1e-4, abs_tol=tolerance):  # The column may be rounded.
                return True
    return False


def _parse_by_decimal_mark(column: Any) -> dict[str, Any]:
    """Return the numbers in `column` under each decimal mark that gives any. This lenient parse is only a heuristic."""
    dtype = column.type
    if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype):
        return {".": to_numpy(column.drop_null().cast(pa.float64(), safe=False))}
    if not is_text(column):
        return {}
    stripped = pc.replace_substring_regex(column, _NUMBER_AFFIX_PATTERN, "")
    by_mark = {}
    for decimal_mark, thousands in (".", ","), (",", "."):
        plain = pc.replace_substring(pc.replace_substring(stripped, thousands, ""), decimal_mark, ".")
        numbers = plain.filter(pc.match_substring_regex(plain, _NUMBER_PATTERN))
        if len(numbers):
            by_mark[decimal_mark] = to_numpy(numbers.cast(pa.float64()))
    return by_mark
