"""Writing cells and workbooks so that numbers keep every bit, text stays text, and the bytes are reproducible."""

import io
import re
import zipfile
from datetime import datetime
from typing import Any

from openpyxl.writer.excel import ExcelWriter

from treegen.errors import UnsupportedModelError

MAX_TEXT_LENGTH = 32_767
MIN_MAGNITUDE = 1e-290  # Excel has no subnormal numbers, and no infinity. These limits leave room for arithmetic.
MAX_MAGNITUDE = 1e300
FIRST_SERIAL_DATE = 61  # 1 March 1900. Excel counts a 29 February before it.
UNIX_EPOCH_SERIAL = 25_569

# XML cannot hold these characters, and Excel reads _x0041_ as an escape.
_UNSAFE_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_x[0-9A-Fa-f]{1,4}_|x005F_")
_FIXED_TIME = (1980, 1, 1, 0, 0, 0)


def can_hold(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= MAX_TEXT_LENGTH and not _UNSAFE_TEXT.search(value)
    if isinstance(value, float):
        return value == 0 or MIN_MAGNITUDE <= abs(value) <= MAX_MAGNITUDE
    return value is None or abs(value) < 10**15


def write_value(cell: Any, value: Any) -> None:
    """Write `value` as a constant. Text that starts with = does not become a formula."""
    if not can_hold(value):
        raise UnsupportedModelError(f"An Excel cell cannot hold {repr(value)[:80]} exactly.")
    if isinstance(value, float):
        cell.value = repr(value)  # openpyxl would write only 16 digits of a number.
        cell.data_type = "n"
    else:
        cell.value = value
        if isinstance(value, str):
            cell.data_type = "s"
            cell.quotePrefix = value.startswith(("=", "+", "-", "@"))  # Editing the cell then keeps it text.


def save_workbook(workbook: Any, comment: str = "") -> bytes:
    """Return the file's bytes, which hold no time stamp. `comment` is readable without unzipping them."""
    for sheet in workbook:
        for row in sheet.iter_rows():
            for cell in row:
                if isinstance(cell.value, float) and can_hold(cell.value):  # As in a workbook that was loaded.
                    write_value(cell, cell.value)
    workbook.properties.created = workbook.properties.modified = datetime(*_FIXED_TIME)
    draft = io.BytesIO()
    ExcelWriter(workbook, zipfile.ZipFile(draft, "w")).save()
    content = io.BytesIO()
    with zipfile.ZipFile(draft) as source, zipfile.ZipFile(content, "w") as archive:
        archive.comment = comment.encode()
        for name in source.namelist():
            archive.writestr(zipfile.ZipInfo(name, _FIXED_TIME), source.read(name), zipfile.ZIP_DEFLATED)
    return content.getvalue()


def describe_workbook(workbook: Any) -> str:
    """Return a line for each cell that can decide an output: all but the inputs, and the copies of a formula."""
    lines = []
    for sheet in workbook:
        has_inputs = sheet is workbook.worksheets[0]
        for row in sheet.iter_rows(max_row=2 if has_inputs else None):
            cells = (cell for cell in row if not has_inputs or cell.row == 1 or cell.data_type == "f")
            values = (
                (cell, float(cell.value) if cell.data_type == "n" else cell.value)
                for cell in cells
                if cell.value is not None
            )
            lines += [f"{sheet.title}!{cell.coordinate} {value}" for cell, value in values]
    return "\n".join(lines)
