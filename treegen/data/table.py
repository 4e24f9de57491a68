"""`Table`, a set of named columns from any source, and the conversion of in-memory data to it."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from treegen import limits
from treegen.data.arrow_arrays import ColumnArray
from treegen.data.parsing.normalizer import ValueNormalizer
from treegen.errors import DataError, OptionError, build_not_found_error
from treegen.model.structure import Array
from treegen.model.values import format_clock, is_scalar, to_text
from treegen.utils.names import find_unique_match, fold_column_name


@dataclass(frozen=True)
class Table:
    names: tuple[str, ...]
    n_rows: int
    fetch_column: Callable[[int], ColumnArray]  # By index. Columns are converted lazily.
    name: str = "data"
    raw_names: tuple[Any, ...] = ()  # The names as the source has them: with their spaces, empty, or integers.
    is_positional: bool = False  # The source was an array, so the names are generated.
    normalizer: ValueNormalizer | None = None  # Only files are normalized.
    locate_row: Callable[[int], str] = lambda row: f"row {row + 1}"
    has_declared_types: bool = True  # Of the file formats, only Parquet has.

    def __post_init__(self) -> None:
        limits.check_limit(len(self.names), limits.MAX_COLUMNS, "Columns", "Choose fewer before training.")
        if len(set(self.names)) < len(self.names):
            repeated = Counter(self.names).most_common(1)[0][0]
            raise DataError(f"The column name {repeated!r} appears more than once. Rename one of them.")

    def find_column(self, name: object) -> int:
        """Return the index of column `name`. Without an exact match, case, spaces and underscores are ignored."""
        name = decode_cli_text(str(name))
        match = find_unique_match(name, self.names, fold_column_name)
        if match is None:
            if all(part.strip() in self.names for part in name.split(",")):
                raise OptionError(f"There is no column {name!r}. To name several, repeat the option.")
            raise build_not_found_error("column", name, self.names)
        return self.names.index(match)

    def take(self, rows: Array) -> Table:
        def fetch_column(index: int) -> ColumnArray:
            column = self.fetch_column(index)
            return column[rows] if isinstance(column, np.ndarray) else column.take(rows)

        return replace(
            self, n_rows=len(rows), fetch_column=fetch_column, locate_row=lambda row: self.locate_row(int(rows[row]))
        )

    def with_column(self, name: str, values: Any) -> Table:
        column = to_column(values)
        if len(column) != self.n_rows:
            raise DataError(f"{name!r} has {len(column):,} values, but the table has {self.n_rows:,} rows.")

        def fetch_column(index: int) -> ColumnArray:
            return column if index == len(self.names) else self.fetch_column(index)

        return replace(self, names=(*self.names, name), raw_names=(*self.raw_names, name), fetch_column=fetch_column)


def decode_cli_text(text: str) -> str:
    """Decode command-line `text` as UTF-8. Under an ASCII locale, Python passes its bytes as surrogate escapes."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def make_table(raw_names: Iterable[Any], n_rows: int, fetch_column: Callable[[int], ColumnArray]) -> Table:
    raw_names = tuple(raw_names)
    return Table(tuple(map(str, raw_names)), n_rows, fetch_column, raw_names=raw_names)


def is_sparse(data: Any) -> bool:
    """Return whether `data` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(type(data), "tocsc")


def to_table(data: Any) -> Table:
    """Convert a pandas, Polars or Arrow table, a 2-D array, a list of dicts, or a dict of columns."""
    if isinstance(data, Table):
        return data
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        labels = data.columns.tolist()
        return make_table(labels, len(data), lambda index: to_column(data[labels[index]]))
    if isinstance(data, Mapping):
        columns = [to_column(values) for values in data.values()]
        if len(lengths := {len(column) for column in columns}) > 1:
            raise DataError(f"The columns differ in length, from {min(lengths):,} to {max(lengths):,} values.")
        return make_table(data, len(columns[0]) if columns else 0, columns.__getitem__)
    polars = sys.modules.get("polars")
    if polars and isinstance(data, polars.LazyFrame):
        data = data.collect()
    if hasattr(data, "__arrow_c_stream__"):
        arrow = pa.table(data)
        return make_table(arrow.column_names, arrow.num_rows, lambda index: to_column(arrow.column(index)))
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        return records_to_table(data, list(dict.fromkeys(key for row in data for key in row)))
    if is_sparse(data):
        matrix = data.tocsc()
        names = [f"x{index}" for index in range(matrix.shape[1])]
        table = make_table(names, matrix.shape[0], lambda index: matrix[:, [index]].toarray().ravel())
        return replace(table, is_positional=True)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return to_table({name: data[name] for name in data.dtype.names})
    array = np.array(data, object) if isinstance(data, list | tuple) else data
    if not isinstance(array, np.ndarray) or array.ndim != 2:
        raise DataError(
            f"Cannot read a {type(data).__name__} of this shape as a table. "
            "Give a path, a pandas, Polars or Arrow table, a 2-D array or a list of dicts."
        )
    names = [f"x{index}" for index in range(array.shape[1])]
    return replace(make_table(names, len(array), lambda index: to_column(array[:, index])), is_positional=True)


def records_to_table(records: Sequence[Mapping[Any, Any]], keys: Sequence[Any]) -> Table:
    return make_table(keys, len(records), lambda index: to_column([row.get(keys[index]) for row in records]))


def to_column(values: Any) -> ColumnArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _normalize_arrow_type(values)
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype):
        array = values.to_numpy() if hasattr(type(values), "iloc") else np.asarray(values)
        if array.ndim != 1:
            raise DataError(f"A column must have one dimension, not {array.ndim}.")
        if dtype.kind in "fiub":
            return array
        if dtype.kind not in "mM":
            return _convert_objects(array.tolist())
        has_other_unit = np.datetime_data(dtype)[0] not in ("s", "ms", "us", "ns")
        return pa.array(array.astype(f"{dtype.kind}8[s]") if has_other_unit else array)
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
        return _normalize_arrow_type(pa.chunked_array(values))
    if dtype is not None:  # One of pandas' own types.
        if hasattr(getattr(dtype, "categories", None), "closed"):  # The intervals of pandas.cut, which have an order.
            values = getattr(values, "cat", values).rename_categories(str)
        try:
            return _normalize_arrow_type(pa.array(values, from_pandas=True))
        except pa.ArrowException, TypeError:
            pass
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise DataError(f"A column must be a sequence of values, not {values!r}.")
    return _convert_objects(list(values))


def _normalize_arrow_type(column: Any) -> ColumnArray:
    dtype = column.type
    if pa.types.is_dictionary(dtype):
        if isinstance(dtype.value_type, pa.ExtensionType):  # Such as the intervals of pandas.cut.
            return _convert_objects(column.cast(dtype.value_type).to_pandas().tolist())
        is_view = pa.types.is_string_view(dtype.value_type)
        return column.cast(pa.dictionary(pa.int32(), pa.string())) if is_view else column
    if isinstance(dtype, pa.ExtensionType):  # Such as the periods of pandas.
        return _convert_objects(column.to_pandas().tolist())
    if pa.types.is_interval(dtype) and not any(span and span.months for span in column.to_pylist()):
        spans = [span and timedelta(span.days, microseconds=span.nanoseconds // 1000) for span in column.to_pylist()]
        return pa.array(spans, pa.duration("us"))
    if pa.types.is_string_view(dtype) or pa.types.is_null(dtype) or pa.types.is_time(dtype):
        return column.cast(pa.large_string())
    return column


def _convert_objects(values: list[Any]) -> ColumnArray:
    """Convert `values`, keeping a uniform type. Mixed types become text that parses to the same numbers and dates."""
    types = set(map(type, values)) - {type(None)}
    if types == {str, float} and not any(value == value for value in values if type(value) is float):
        values = [
            value or None if type(value) is str else None for value in values
        ]  # pandas marks missing text as NaN.
        types = {str}
    try:
        if types <= {str} or types in ({bool}, {timedelta}) or types <= {int, float} or types <= {list, dict}:
            return _normalize_arrow_type(pa.array(values))
    except pa.ArrowException, OverflowError, UnicodeError:
        pass
    values = [_normalize_scalar(value) for value in values]
    new_types = set(map(type, values)) - {type(None)}
    if new_types != types and (new_types == {bool} or new_types <= {int, float}):
        return _convert_objects(values)
    try:
        if not all(map(is_scalar, {type(value): value for value in values}.values())):
            texts = [None if value is None else json.dumps(value, default=str, skipkeys=True) for value in values]
            return pa.ExtensionArray.from_storage(pa.json_(), pa.array(texts, pa.string()))  # No feature reads this.
        return pa.array([to_text(value) for value in values], pa.large_string())
    except UnicodeError as error:
        raise DataError(f"The table holds text that is not valid Unicode: {error}.") from None


def _normalize_scalar(value: Any) -> Any:
    if to_text(value) in (None, ""):
        return None
    if isinstance(value, np.timedelta64):
        return format_clock(value / np.timedelta64(1, "s"))
    if isinstance(value, timedelta):
        return format_clock(value.total_seconds())
    return value.item() if isinstance(value, np.number | np.bool_) else value
