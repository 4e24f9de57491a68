"""The readers for JSON Lines and JSON arrays of objects. A first pass collects the keys, which are the columns."""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from treegen import limits
from treegen.data.io.batch import InputBatch, make_row_locator
from treegen.data.io.size_limiter import SizeLimiter
from treegen.data.io.source import InputFile
from treegen.data.io.text import detect_encoding, iter_lines, open_text
from treegen.data.table import to_column
from treegen.errors import DataError, LimitError
from treegen.options import ReadOptions

_MAX_BATCH_ROWS = 65_536
_MAX_BATCH_CELLS = 4_000_000
_MAX_BATCH_CHARS = 64_000_000
_BYTES_PER_CELL = 8  # A key that a row lacks takes no space in the file, but does in memory.


class _JsonRecord(NamedTuple):
    number: int  # Its line number, or its 1-based position in the array.
    cells: dict[str, Any]
    n_chars: int = 0


def read_json_array(source: InputFile, options: ReadOptions) -> InputBatch:
    with open_text(source, detect_encoding(source, options, limit_lines=False)) as text:
        items = _parse_json(text.read(), 1)
    rows = [_JsonRecord(number, _require_object(item, f"Item {number}")) for number, item in enumerate(items, 1)]
    return _build_batch(rows, _collect_keys(rows, SizeLimiter(source.size)), "row")


def read_json_lines(source: InputFile, options: ReadOptions, *, read_all: bool) -> Iterator[InputBatch]:
    encoding = detect_encoding(source, options)
    keys = _collect_keys(_iter_records(source, encoding), SizeLimiter(source.size) if read_all else None)
    max_rows = min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // len(keys))
    rows: list[_JsonRecord] = []
    n_chars = 0
    for row in _iter_records(source, encoding):
        if not read_all and (len(rows) == max_rows or n_chars > _MAX_BATCH_CHARS):
            yield _build_batch(rows, keys, "line")
            rows = []
            n_chars = 0
        rows.append(row)
        n_chars += row.n_chars
    yield _build_batch(rows, keys, "line")


def _iter_records(source: InputFile, encoding: str) -> Iterator[_JsonRecord]:
    with open_text(source, encoding) as text:
        for number, line in enumerate(iter_lines(text), 1):
            if line.strip():
                cells = _require_object(_parse_json(line.rstrip(), number), f"Line {number}")
                yield _JsonRecord(number, cells, len(line))


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"Line {first_line + error.lineno - 1} is not JSON: {error.msg}.") from None
    except RecursionError:
        raise DataError(f"The JSON that starts on line {first_line} is nested too deeply.") from None
    except ValueError:
        raise LimitError(
            f"The JSON that starts on line {first_line} holds an integer that is over the limit of "
            f"{sys.get_int_max_str_digits():,} digits. Put it in quotes."
        ) from None


def _require_object(item: Any, location: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise DataError(f"{location} does not hold a JSON object, as each row must.")
    return item


def _collect_keys(rows: Iterable[_JsonRecord], limiter: SizeLimiter | None) -> list[str]:
    keys: dict[str, Any] = {}
    n_rows = 0
    for row in rows:
        keys.update(row.cells)
        n_rows += 1
        limits.check_limit(len(keys), limits.MAX_COLUMNS, "Columns", "Each different key is a column.")
    if not keys:
        raise DataError("The file is empty.")
    if limiter:
        limiter.add_size(expanded_bytes=n_rows * len(keys) * _BYTES_PER_CELL)
    return list(keys)


def _build_batch(rows: list[_JsonRecord], keys: list[str], unit: str) -> InputBatch:
    columns = [to_column([row.cells.get(key) for row in rows]) for key in keys]
    return InputBatch(keys, columns, make_row_locator(unit, [row.number for row in rows]))
