"""Table formatting (aligned text, Markdown and CSV), and truncation of long category lists."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from treegen.model.formatting import escape_formula

TableCells = Sequence[str]

_NUMBER_PATTERN = re.compile(r"[-+]?[\d,.]+(e[-+]?\d+)?[%×]?|-?")

_MAX_LIST_LENGTH = 40
_TRUNCATED_LENGTH = 15
# Matches through the next ", ". `format_value` quotes any value that contains one.
_ITEM_PATTERN = re.compile(r'(?:"(?:\\.|[^"\\])*+"|[^,]|,(?! ))++(?:, )?')


def measure_display_width(text: str) -> int:
    """Return the width of `text` in terminal cells. A wide East Asian character takes two."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def format_text_table(headings: TableCells, rows: Sequence[TableCells]) -> Iterator[str]:
    """Yield aligned lines, with numeric columns right-aligned."""
    columns = list(zip(headings, *rows, strict=True))
    widths = [max(map(measure_display_width, column)) for column in columns]
    is_numeric = [all(map(_NUMBER_PATTERN.fullmatch, column[1:])) for column in columns]
    for row in (headings, *rows):
        pads = [" " * (width - measure_display_width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = zip(row, pads, is_numeric, strict=True)
        yield "  ".join(pad + cell if align_right else cell + pad for cell, pad, align_right in cells).rstrip()


def format_markdown_table(headings: TableCells, rows: Sequence[TableCells]) -> Iterator[str]:
    yield "| " + " | ".join(map(escape_markdown, headings)) + " |"
    yield "|" + " --- |" * len(headings)
    for row in rows:
        yield "| " + " | ".join(map(escape_markdown, row)) + " |"


def escape_markdown(text: str) -> str:
    """Escape markup in `text`. An underscore inside a word, or `<` before a space, is not markup."""
    return re.sub(r"[\\`*\[\]|&~$]|<(?! )|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def format_csv_table(headings: TableCells, rows: Sequence[TableCells]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(escape_formula, row) for row in (headings, *rows)])
    return text.getvalue()


def truncate_lists(line: str, compared_with: str | None = None) -> str:
    """Truncate the long category lists in `line`. Keep every condition, and the first items not in `compared_with`."""
    if line.count(", ") <= _MAX_LIST_LENGTH:
        return line
    others = None if compared_with is None else set(_ITEM_PATTERN.findall(compared_with))
    pieces = []
    for is_inner, group in groupby(_ITEM_PATTERN.findall(line), _is_inner_item):
        items = list(group)
        if is_inner and len(items) > _MAX_LIST_LENGTH:
            first = items[:_TRUNCATED_LENGTH]
            rest = items[_TRUNCATED_LENGTH:]
            differing = [] if others is None else [item for item in rest if item not in others][:_TRUNCATED_LENGTH]
            items = [*first, *differing, f"… {len(rest) - len(differing):,} more …, "]
        pieces += items
    return "".join(pieces)


def _is_inner_item(item: str) -> bool:
    """Return False for a list's last item, whose match extends into the next condition or the rest of the line."""
    return item.endswith(", ") and not re.search(r" and |\(or | → |  ", item)
