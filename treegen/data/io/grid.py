"""Reading a CSV file or a sheet as a grid of text, with no detection of a header or of types."""

from treegen.data.io import excel
from treegen.data.io.csv_dialect import detect_dialect, iter_sample_lines
from treegen.data.io.formats import FileFormat, check_file_size, detect_format
from treegen.data.io.reader import wrap_read_errors
from treegen.data.io.size_limiter import SizeLimiter
from treegen.data.io.source import open_input_file
from treegen.data.io.text import detect_encoding, iter_lines, open_text
from treegen.options import ReadOptions


def read_grid(path: str, options: ReadOptions) -> list[list[str]]:
    """Return the cells of each row, starting at A1. Every cell of a merged range has the range's value."""
    with wrap_read_errors(path), open_input_file(path) as source:
        check_file_size(source, SizeLimiter(source.size))
        if detect_format(source) is FileFormat.WORKBOOK:
            return excel.read_sheet_text(source, options)
        with open_text(source, detect_encoding(source, options)) as text:
            lines = list(iter_lines(text))
        # Cells hold spaces and commas, which would mislead the detector more often than a header does.
        header = next((line for line in lines if line.strip() and not line.lstrip('"').startswith("#")), "")
        delimiter = options.delimiter or max(",;\t|", key=header.count)
        if not options.delimiter and delimiter not in header:
            delimiter = max(",;\t|", key="".join(lines).count)
        dialect = detect_dialect(list(iter_sample_lines(lines)), source.suffix, ReadOptions(delimiter=delimiter))
        return [record.cells for record in dialect.iter_records(lines, 0)]
