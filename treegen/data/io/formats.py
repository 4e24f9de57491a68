"""Detection of a file's format, by its content and then its suffix, and dispatch to its reader."""

import re
from collections.abc import Iterator
from enum import Enum

from treegen.data.io.arff import read_arff
from treegen.data.io.batch import InputBatch
from treegen.data.io.csv import read_delimited
from treegen.data.io.excel import check_workbook_size, is_workbook, read_workbook
from treegen.data.io.header import has_header
from treegen.data.io.json import read_json_array, read_json_lines
from treegen.data.io.size_limiter import SizeLimiter
from treegen.data.io.source import InputFile
from treegen.errors import DataError, OptionError
from treegen.options import ReadOptions


class FileFormat(Enum):
    DELIMITED = "delimited text"
    WORKBOOK = "a workbook"
    PARQUET = "Parquet"
    JSON_LINES = "JSON Lines"
    JSON_ARRAY = "JSON"
    ARFF = "ARFF"


_MARKUP_START = re.compile(rb"<(!doctype|!--|\?xml|(html|head|body|meta|style|table|div|link)[\s>])|mime-version:")
_FORMATS_BY_OPTION = {
    "encoding": {FileFormat.DELIMITED, FileFormat.JSON_LINES, FileFormat.JSON_ARRAY, FileFormat.ARFF},
    "delimiter": {FileFormat.DELIMITED},
    "skip_rows": {FileFormat.DELIMITED, FileFormat.WORKBOOK},
}
_NON_STREAMING_FORMATS = {FileFormat.WORKBOOK, FileFormat.JSON_ARRAY, FileFormat.ARFF}


def detect_format(source: InputFile) -> FileFormat:
    if is_workbook(source):
        return FileFormat.WORKBOOK
    if source.magic.startswith(b"PAR1"):
        return FileFormat.PARQUET
    for engine, magic in (("sqlite", b"SQLite format"), ("duckdb", b"DUCK")):
        if magic in source.magic and b"\0" in source.magic:
            remedy = f"Train on it with --db {engine}:///{source.name} --table NAME."
            raise DataError(f"{source.name} is a database. {remedy}")
    with source.open() as stream:
        head = stream.read(1 << 16).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if markup := _MARKUP_START.match(head[:400].replace(b"\0", b"").lstrip(b"\xff\xfe \r\n\t")):
        language = "XML" if markup[0].startswith(b"<?xml") and b"<html" not in head else "HTML"
        raise DataError(
            f"{source.name} holds {language}, which treegen does not read. Open it in a spreadsheet program, "
            "and save it as .xlsx or .csv."
        )
    if source.suffix in (".jsonl", ".ndjson", ".json") or head.startswith((b'{"', b'[{"')):
        return FileFormat.JSON_ARRAY if head.startswith(b"[") else FileFormat.JSON_LINES
    if source.suffix == ".arff" or (head.startswith((b"%", b"@")) and b"@relation" in head):
        return FileFormat.ARFF
    return FileFormat.DELIMITED


def check_file_size(source: InputFile, limiter: SizeLimiter) -> None:
    """Add the size of a file that will be read whole to `limiter`."""
    file_format = detect_format(source)
    if file_format is FileFormat.PARQUET:
        from treegen.data.io.parquet import check_parquet_size  # pyarrow.parquet is slow to import.

        check_parquet_size(source, limiter)
    elif file_format is FileFormat.WORKBOOK:
        check_workbook_size(source, limiter)
    else:
        limiter.add_text_file(source, limit_lines=file_format is not FileFormat.JSON_ARRAY)


def iter_file_batches(source: InputFile, options: ReadOptions, *, read_all: bool) -> Iterator[InputBatch]:
    """Yield at least one batch. With `read_all`, the caller has checked the size and will concatenate the batches."""
    file_format = detect_format(source)
    if options.sheet is not None and file_format is not FileFormat.WORKBOOK:
        raise OptionError(f"--sheet {options.sheet!r} is for workbooks, but this file is {file_format.value}.")
    if not has_header(options) and file_format not in (FileFormat.DELIMITED, FileFormat.WORKBOOK):
        raise OptionError(f"--no-header and --names are not for {file_format.value}, which names its own columns.")
    for name, applicable_formats in _FORMATS_BY_OPTION.items():
        if getattr(options, name) is not None and file_format not in applicable_formats:
            raise OptionError(f"--{name.replace('_', '-')} does not apply to {file_format.value}.")
    if not read_all and file_format in _NON_STREAMING_FORMATS:
        check_file_size(source, SizeLimiter(source.size))

    match file_format:
        case FileFormat.DELIMITED:
            yield from read_delimited(source, options, read_all=read_all)
        case FileFormat.WORKBOOK:
            yield read_workbook(source, options)
        case FileFormat.PARQUET:
            from treegen.data.io.parquet import read_parquet

            yield from read_parquet(source, read_all=read_all)
        case FileFormat.JSON_LINES:
            yield from read_json_lines(source, options, read_all=read_all)
        case FileFormat.JSON_ARRAY:
            yield read_json_array(source, options)
        case FileFormat.ARFF:
            yield read_arff(source, options)
