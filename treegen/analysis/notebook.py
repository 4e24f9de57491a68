"""The HTML by which a notebook displays a result."""

import html
from collections.abc import Sequence
from typing import Any

from treegen.analysis.tables import TableCells, truncate_lists

_MAX_ROWS = 200


class SvgText(str):
    """The text of an SVG file, which a notebook displays as a picture."""

    __slots__ = ()

    def _repr_svg_(self) -> str:
        return str(self)


class NotebookDisplay:
    """A result that a notebook displays as tables, and that IPython's terminal prints as `str` does."""

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


def format_html_text(*lines: str) -> str:
    return "".join(f"<p>{html.escape(truncate_lists(line))}</p>" for line in lines if line)


def format_html_table(title: str, headings: TableCells, rows: Sequence[TableCells]) -> str:
    def format_row(tag: str, cells: TableCells) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(truncate_lists(cell))}</{tag}>" for cell in cells) + "</tr>"

    caption = f'<caption style="caption-side: top; text-align: left">{html.escape(title)}</caption>' if title else ""
    body = "".join(format_row("td", row) for row in rows[:_MAX_ROWS])
    remark = f"{len(rows) - _MAX_ROWS:,} more rows are not shown." if len(rows) > _MAX_ROWS else ""
    head = format_row("th", headings)
    # The class keeps Jupyter from typesetting the text between two dollar signs.
    table = f'<table class="tex2jax_ignore">{caption}<thead>{head}</thead><tbody>{body}</tbody></table>'
    return table + format_html_text(remark)
