"""The reader for Excel and OpenDocument workbooks, which always loads a whole sheet.

The used ranges are measured first: calamine allocates the bounding rectangle of a sheet's cells, and aborts the process
if that fails. One distant cell in a small file is enough to request gigabytes.
"""

import re
import zipfile
from dataclasses import dataclass, field
from typing import IO, Any
from xml.parsers import expat

from treegen import limits
from treegen.data.io import header
from treegen.data.io.batch import InputBatch, build_typed_column, make_row_locator
from treegen.data.io.size_limiter import SizeLimiter
from treegen.data.io.source import InputFile
from treegen.errors import DataError, FileError, build_not_found_error, format_names
from treegen.options import ReadOptions
from treegen.utils.logging import log_warning
from treegen.utils.output import StrPath

CellRange = tuple[tuple[int, int], tuple[int, int]]  # The row and column of its first and last cells.

BYTES_PER_CELL = 40  # calamine holds every cell of the used range, and Python then holds a pointer to each.
_CHUNK_SIZE = 1 << 20
_DIMENSION = re.compile(rb'dimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]{1,9})"')
_NONEMPTY_CELL = re.compile(rb'[<:]c r="([A-Z]{1,3})([0-9]{1,9})"[^>/]*>')


def is_workbook(source: InputFile) -> bool:
    if not source.is_zip:
        return source.magic.startswith(b"\xd0\xcf\x11\xe0")
    with zipfile.ZipFile(source.path) as archive:
        return any(name.startswith("xl/") or name == "content.xml" for name in archive.namelist())


def check_workbook_size(source: InputFile, limiter: SizeLimiter) -> None:
    if not source.is_zip:
        return
    with zipfile.ZipFile(source.path) as archive:
        limiter.add_size(expanded_bytes=sum(member.file_size for member in archive.infolist()))
        try:
            corrupt_member = archive.testzip()  # A part that is larger than the archive says fails its checksum.
        except RuntimeError:
            raise FileError("Cannot read the workbook: it needs a password or an unsupported method.") from None
        if corrupt_member:
            raise DataError(f"Cannot read the workbook: its part {corrupt_member!r} is damaged.")
        SizeLimiter(source.size).add_size(expanded_bytes=count_peak_cells(archive) * BYTES_PER_CELL)


def read_workbook(source: InputFile, options: ReadOptions) -> InputBatch:
    n_skipped = options.skip_rows or 0
    sheet_rows, merged_ranges = _read_sheet(source, options)
    rows = sheet_rows[n_skipped:]
    start = next((index for index, row in enumerate(rows) if any(_format_cell(cell).strip() for cell in row)), None)
    if start is None:
        raise DataError("The sheet is empty.")
    if header.has_header(options):
        sample = [list(map(_format_cell, row)) for row in rows[: start + header.SAMPLE_ROWS]]
        header_index = header.find_header(sample, options)
        raw_names = sample[header_index]
        start = header_index + 1 + header.count_extra_header_rows(sample[header_index + 1 :], options)
        first_column = 0
    else:
        first_column = next(index for index in range(len(rows[0])) if any(row[index] is not None for row in rows))
        raw_names = header.make_column_names(options, len(rows[0]) - first_column)

    _fill_merged_cells(sheet_rows, merged_ranges, n_skipped + start)
    data_rows = []
    row_numbers = []
    header_locations = []
    for row_number, row in enumerate(rows[start:], n_skipped + start + 1):
        if _is_repeated_header(row[first_column:], raw_names):
            header_locations.append(f"row {row_number}")
        else:
            data_rows.append(row)
            row_numbers.append(row_number)
    header.warn_repeated_headers(header_locations)
    columns = [build_typed_column([row[first_column + index] for row in data_rows]) for index in range(len(raw_names))]
    return InputBatch(raw_names, columns, make_row_locator("row", row_numbers))


def read_sheet_text(source: InputFile, options: ReadOptions) -> list[list[str]]:
    rows, merged_ranges = _read_sheet(source, options)
    _fill_merged_cells(rows, merged_ranges, 0)
    return [[_format_cell(cell) for cell in row] for row in rows]


def _read_sheet(source: InputFile, options: ReadOptions) -> tuple[list[list[Any]], list[CellRange]]:
    """Return the rows from A1 on, and the merged ranges. An empty cell is None; an error such as #DIV/0! is text."""
    from python_calamine import CalamineError, CalamineWorkbook, CellError

    is_ods = source.is_zip and zipfile.Path(source.path, "content.xml").exists()
    try:
        with open(source.path, "rb") as stream:
            workbook = CalamineWorkbook.from_filelike(stream)
        names = workbook.sheet_names
        if options.sheet is not None:
            names = [name for name in names if name.casefold() == options.sheet.casefold()]
            if not names:
                raise build_not_found_error("sheet", options.sheet, workbook.sheet_names)
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=not is_ods) for name in names)
        nonempty_sheets = (sheet for sheet in sheets if sheet.height)
        sheet = next(nonempty_sheets, None)
        if sheet is None or sheet.end is None:
            return [], []
        height, width = (index + 1 for index in sheet.end)
        limits.check_limit(width, limits.MAX_COLUMNS, "Columns", "Choose fewer before training.")
        SizeLimiter(source.size).add_size(n_rows=height - 1, expanded_bytes=height * width * BYTES_PER_CELL)
        if others := [other.name for other in nonempty_sheets]:
            sheet_list = format_names([sheet.name, *others])
            log_warning(f"Read the sheet {sheet.name!r}, the first of {sheet_list}. --sheet chooses another.")
        rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except CalamineError as error:
        raise DataError(f"Cannot read the workbook: {error}.") from None
    for row in rows:
        row[:] = [cell.value if isinstance(cell, CellError) else cell if cell != "" else None for cell in row]
    return rows, find_ods_merged_ranges(source.path, sheet.name) if is_ods else sheet.merged_cell_ranges


def _fill_merged_cells(rows: list[list[Any]], merged_ranges: list[CellRange], first_data_row: int) -> None:
    """Copy the value of each merged range among the data rows to all its cells. The workbook stores only the first."""
    for (top, left), (bottom, right) in merged_ranges:
        if not (first_data_row <= top < len(rows) and left < len(rows[top])):
            continue
        if top == bottom and sum(cell is not None for cell in rows[top]) == 1:
            continue  # A caption or a remark across the table.
        value = rows[top][left]
        for row in rows[top : bottom + 1]:
            row[left : right + 1] = [value] * len(row[left : right + 1])


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    return "" if cell is None else str(cell)


def _is_repeated_header(row: list[Any], raw_names: list[str]) -> bool:
    is_equal = all(_format_cell(cell) == name for cell, name in zip(row, raw_names, strict=True))
    return is_equal and header.count_nonempty(raw_names) > 1  # One cell may equal its column name by chance.


def count_peak_cells(archive: zipfile.ZipFile) -> int:
    max_cells = 0
    for name in archive.namelist():
        with archive.open(name) as part:
            if name == "content.xml":
                # calamine loads all the sheets of an OpenDocument file together.
                max_cells = max(max_cells, sum(sheet.height * sheet.width for sheet in _scan_ods_sheets(part)))
            elif name.startswith("xl/worksheets/") and name.endswith(".xml"):
                max_cells = max(max_cells, _count_xlsx_cells(part))
    return max_cells


def _count_xlsx_cells(sheet: IO[bytes]) -> int:
    chunk = sheet.read(_CHUNK_SIZE)
    if declared := _DIMENSION.search(chunk):
        n_cells = _parse_column_letters(declared[1]) * int(declared[2])
        if n_cells * BYTES_PER_CELL <= limits.MAX_EXPANDED_BYTES:
            return n_cells
    # The declared range also counts cells that are only formatted, so a large one is checked by scanning the cells.
    width = height = 0
    while chunk:
        if matches := _NONEMPTY_CELL.findall(chunk):
            width = max(width, *map(_parse_column_letters, {letters for letters, _ in matches}))
            height = max(height, int(matches[-1][1]))
        next_chunk = sheet.read(_CHUNK_SIZE)
        chunk = chunk[-200:] + next_chunk if next_chunk else b""  # A cell's tag may lie across two chunks.
    return width * height


def _parse_column_letters(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


@dataclass
class _SheetExtent:
    """The scan position in a sheet, and the extent of its nonempty cells."""

    row: int = 0
    column: int = 0
    height: int = 0
    width: int = 0
    name: str = ""
    merged_ranges: list[CellRange] = field(default_factory=list)


def find_ods_merged_ranges(path: StrPath, sheet_name: str) -> list[CellRange]:
    """Return the merged ranges of an OpenDocument sheet, which calamine does not report."""
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        return next(sheet.merged_ranges for sheet in _scan_ods_sheets(content) if sheet.name == sheet_name)


def _scan_ods_sheets(content: IO[bytes]) -> list[_SheetExtent]:
    """Measure each sheet in `content`. A row or cell element may have any repeat count."""
    sheets = [_SheetExtent()]

    def handle_start_element(tag: str, attributes: dict[str, str]) -> None:
        sheet = sheets[-1]
        if tag == "table:table":
            sheets.append(_SheetExtent(name=attributes.get("table:name", "")))
        elif tag == "table:table-row":
            sheet.row += int(attributes.get("table:number-rows-repeated", 1))
            sheet.column = 0
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            sheet.column += int(attributes.get("table:number-columns-repeated", 1))
            if "office:value-type" in attributes:
                sheet.height = sheet.row
                sheet.width = max(sheet.width, sheet.column)
                row_span = int(attributes.get("table:number-rows-spanned", 1))
                column_span = int(attributes.get("table:number-columns-spanned", 1))
                if row_span * column_span > 1:
                    top = sheet.row - 1
                    left = sheet.column - 1
                    sheet.merged_ranges.append(((top, left), (top + row_span - 1, left + column_span - 1)))

    parser = expat.ParserCreate()
    parser.StartElementHandler = handle_start_element
    try:
        parser.ParseFile(content)
    except (expat.ExpatError, ValueError) as error:
        raise DataError(f"Cannot read the workbook: {error}.") from None
    return sheets
