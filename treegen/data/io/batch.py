"""`InputBatch`, which every reader yields, and the concatenation of batches."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import pyarrow as pa

from treegen.data.arrow_arrays import decode_dictionary
from treegen.data.table import to_column

RowLocator = Callable[[int], str]  # Maps a row's index in a batch to its location in the file, such as "line 12".


@dataclass(frozen=True)
class InputBatch:
    raw_names: Sequence[str]
    columns: Sequence[Any]  # Arrow arrays.
    locate_row: RowLocator
    # For delimited text only: the delimiter and the first rows, which are evidence for the decimal mark.
    delimiter: str | None = None
    sample_rows: Sequence[Sequence[str]] = ()
    has_declared_types: bool = False  # The file states the type of each column.

    @property
    def n_rows(self) -> int:
        return len(self.columns[0]) if self.columns else 0


def make_row_locator(unit: str, numbers: Sequence[int]) -> RowLocator:
    return lambda row: f"{unit} {numbers[row]}"


def build_typed_column(values: list[Any]) -> Any:
    """Build a column from a format that stores every number as a float. Integral floats become integers."""
    return to_column([int(value) if _is_integral_float(value) else value for value in values])


def _is_integral_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def concat_batches(batches: Sequence[InputBatch]) -> InputBatch:
    """Concatenate `batches`, which must have the same columns."""
    first = batches[0]
    if len(batches) == 1:
        return first
    starts = list(accumulate((batch.n_rows for batch in batches[:-1]), initial=0))
    locators = [batch.locate_row for batch in batches]

    def locate_row(row: int) -> str:
        index = bisect_right(starts, row) - 1
        return locators[index](row - starts[index])

    columns = [_concat_columns(arrays) for arrays in zip(*(batch.columns for batch in batches), strict=True)]
    return replace(first, columns=columns, locate_row=locate_row)


def _concat_columns(arrays: Sequence[Any]) -> Any:
    if len({array.type for array in arrays}) == 1:
        return pa.chunked_array([chunk for array in arrays for chunk in _get_chunks(array)], arrays[0].type)
    # Files may disagree, as when one has no value in the column, or holds integers where another has doubles.
    tables = [
        pa.table({"values": pa.nulls(len(array)) if array.null_count == len(array) else decode_dictionary(array)})
        for array in arrays
    ]
    try:
        return to_column(pa.concat_tables(tables, promote_options="permissive")["values"])
    except pa.ArrowException:
        return to_column([value for array in arrays for value in array.to_pylist()])


def _get_chunks(column: Any) -> list[Any]:
    return column.chunks if isinstance(column, pa.ChunkedArray) else [column]
