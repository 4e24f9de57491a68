"""Encoding a table by a model's schema, without inferring any type, and counting missing and unseen values."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treegen.data.arrow_arrays import ColumnArray, is_text, to_numpy
from treegen.data.dictionary import DictionaryColumn
from treegen.data.parsing import numbers
from treegen.data.parsing.markers import TEXT_MARKERS
from treegen.data.parsing.normalizer import AmbiguousValueError, normalize_category
from treegen.data.table import Table
from treegen.errors import DataError, TreegenError, find_closest_match, format_names, format_plural
from treegen.jit.threads import map_parallel
from treegen.model.schema import UNSEEN, ColumnFormat, Feature, Schema
from treegen.model.structure import Array
from treegen.model.values import to_text
from treegen.utils.logging import log_warning

_MIN_PARALLEL_ROWS = 20_000
_MIN_PARALLEL_ROWS_WIDE = 2_000
_MIN_WIDE_COLUMNS = 100
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MAX_EXAMPLES = 3


def try_cast_numbers(
    table: Table, name: str, column: ColumnArray, markers: Collection[str] = (), trained: ColumnFormat | None = None
) -> Array | None:
    """Return `column` as float64 (n_rows,), or None if it has to be parsed by distinct value."""
    if not is_text(column):
        values = _try_cast_float64(column)
        if values is not None and trained and table.normalizer:
            try:
                table.normalizer.check_percent_scale(values, trained)
            except AmbiguousValueError as error:
                location = table.locate_row(error.index)
                raise DataError(f"Column {name!r}, {location}: {values[error.index]:g} {error.reason}.") from None
        return values
    if markers:
        column = pc.if_else(pc.is_in(column, pa.array(list(markers), column.type)), None, column)
    values = numbers.parse_floats(column)
    if table.normalizer:
        return values if values is not None and table.normalizer.can_parse_as_plain(name, column, trained) else None
    return None if trained and trained.decimal == "comma" else values


def _try_cast_float64(column: ColumnArray) -> Array | None:
    if isinstance(column, np.ndarray):
        return column.astype(np.float64, copy=False)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return to_numpy(column.cast(pa.float64(), safe=False))
    if pa.types.is_decimal(column.type):
        return numbers.parse_floats(column.cast(pa.string()))  # Arrow's direct cast is not always the nearest double.
    return None


def try_cast_durations(column: ColumnArray) -> Array | None:
    """Return whole seconds, float64 (n_rows,), or None unless `column` has a duration type."""
    if isinstance(column, np.ndarray) or not pa.types.is_duration(column.type):
        return None
    ticks = to_numpy(column.cast(pa.int64()).fill_null(0))
    seconds = np.sign(ticks) * (np.abs(ticks) // _TICKS_PER_SECOND[column.type.unit])
    return np.where(to_numpy(column.is_null()), np.nan, seconds)


def try_cast_timestamps(column: ColumnArray) -> Array | None:
    """Return Unix seconds, float64 (n_rows,), or None unless `column` holds typed or ISO dates or timestamps."""
    if is_text(column):
        try:
            pc.cast(column.slice(0, 50), pa.timestamp("us"))
            column = pc.cast(column, pa.timestamp("us"))
        except pa.ArrowInvalid:
            return None
    if isinstance(column, np.ndarray) or not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
        return None
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    ticks = to_numpy(column.cast(pa.int64()).fill_null(0))
    return np.where(to_numpy(column.is_null()), np.nan, ticks // _TICKS_PER_SECOND[column.type.unit])


def encode_numeric_categories(categories: tuple[float, ...], values: Array) -> Array:
    """Return the index in `categories` of each of `values` as float64: UNSEEN if it is absent, NaN if missing."""
    if not categories:
        return np.where(np.isnan(values), np.nan, UNSEEN)
    order = np.argsort(categories)
    nearest = order[np.minimum(np.searchsorted(categories, values, sorter=order), len(categories) - 1)]
    return np.where(np.isnan(values), np.nan, np.where(np.array(categories)[nearest] == values, nearest, UNSEEN))


def find_feature_column(table: Table, feature: Feature, known_names: Collection[str] = ()) -> int:
    """Return the column index of `feature`. The error suggests none of `known_names`, the model's other columns."""
    if feature.name in table.names:
        return table.names.index(feature.name)
    try:
        if table.normalizer:
            return table.find_column(feature.name)
    except TreegenError:
        pass
    closest = find_closest_match(feature.name, [name for name in table.names if name not in known_names])
    hint = f" Is it {closest!r}? Columns are matched by name." if closest else ""
    raise DataError(f"The table has no column {feature.name!r}, which the model needs.{hint}")


def map_columns(func: Callable[[int, ColumnArray], Any], table: Table, columns: dict[int, ColumnArray]) -> list[Any]:
    """Return `func(index, column)` for each column, in parallel if the table is large and needs conversion."""
    if table.normalizer:
        _ = table.normalizer.may_use_decimal_comma  # Fill the cached property before the threads start.
    is_large = table.n_rows >= (_MIN_PARALLEL_ROWS_WIDE if len(columns) >= _MIN_WIDE_COLUMNS else _MIN_PARALLEL_ROWS)
    parallel = is_large and any(getattr(column, "dtype", None) != np.float64 for column in columns.values())
    return map_parallel(lambda item: func(*item), columns.items(), parallel=parallel)


def encode_inputs(schema: Schema, feature_indices: Iterable[int], table: Table) -> dict[int, Array]:
    """Return the encoded column, float64 (n_rows,), of each feature in `feature_indices`, keyed by that index."""
    known_names = {schema.target, *(feature.name for feature in schema.features)}
    features = {index: schema.features[index] for index in feature_indices}
    columns = {i: table.fetch_column(find_feature_column(table, features[i], known_names)) for i in features}
    results = map_columns(lambda i, column: _try_encode_vectorized(schema, features[i], table, column), table, columns)
    return {
        i: _encode_dictionary_column(schema, features[i], result) if isinstance(result, DictionaryColumn) else result
        for i, result in zip(columns, results, strict=True)
    }


def encode_column(schema: Schema, feature: Feature, table: Table) -> Array:
    result = _try_encode_vectorized(schema, feature, table, table.fetch_column(find_feature_column(table, feature)))
    return _encode_dictionary_column(schema, feature, result) if isinstance(result, DictionaryColumn) else result


def _try_encode_vectorized(
    schema: Schema, feature: Feature, table: Table, column: ColumnArray
) -> Array | DictionaryColumn:
    values = None
    if feature.value_type == "date":
        values = try_cast_timestamps(column)
    elif feature.value_type == "clock":
        values = try_cast_durations(column)
    elif feature.value_type in ("number", "boolean"):
        values = try_cast_numbers(table, feature.name, column, schema.markers, feature.column_format)
    if values is not None:
        values = encode_numeric_categories(feature.categories, values) if feature.is_categorical else values
        if feature.kind != "boolean" or UNSEEN not in values:
            return values
    dtype = getattr(column, "type", None)
    if dtype is not None and not pa.types.is_dictionary(dtype) and (dtype.num_fields or dtype == pa.json_()):
        raise DataError(f"Column {feature.name!r} holds lists or other objects, not a {feature.kind} in each row.")
    try:
        return DictionaryColumn(table, feature.name, column)
    except pa.ArrowNotImplementedError:
        raise DataError(f"Column {feature.name!r} holds {dtype}, not a {feature.kind}.") from None


def _encode_dictionary_column(schema: Schema, feature: Feature, dictionary: DictionaryColumn) -> Array:
    values = dictionary.normalize_values(feature.value_type, feature.column_format).to_pylist()
    markers = set(schema.get_missing_markers(feature))
    if dictionary.table.normalizer and is_text(dictionary.values):
        if feature.value_type == "text":
            markers |= dictionary.table.normalizer.user_markers
            values = _match_category_aliases(feature, values, markers)
            if encoding := dictionary.table.normalizer.get_guessed_encoding():
                _reject_misdecoded_category(feature, dictionary, values, markers, encoding)
        else:
            markers |= {value for value in values if value.lower() in dictionary.missing_markers}
            feature = replace(feature, column_format=ColumnFormat())  # The numbers are already normalized.
    return dictionary.expand_to_rows(dictionary.encode_values(feature, values, markers))


def _reject_misdecoded_category(
    feature: Feature, dictionary: DictionaryColumn, values: list[str | None], markers: set[str], encoding: str
) -> None:
    """Raise an error for an unseen non-ASCII value, which may be a known category that `encoding` decoded wrongly."""
    for index, value in enumerate(values):
        if value and not value.isascii() and value not in feature.category_codes and value not in markers:
            reason = f"is not a known category, and the encoding {encoding} was only guessed. Name it with --encoding"
            raise dictionary.make_value_error(index, reason)


def _match_category_aliases(feature: Feature, values: list[str], markers: set[str]) -> list[str | None]:
    """Replace each unseen value of a file with the category that has the same normalized form, if exactly one does."""
    unseen = [value for value in values if value not in feature.category_codes and value not in markers]
    if not unseen:
        return list(values)
    by_key: dict[str, set[str | None]] = {normalize_category(marker): {None} for marker in (*TEXT_MARKERS, *markers)}
    for category in feature.categories:
        by_key.setdefault(normalize_category(category), set()).add(category)
    candidates = {value: by_key.get(normalize_category(value), set()) for value in unseen}
    aliases = {value: next(iter(matches)) for value, matches in candidates.items() if len(matches) == 1}
    if example := next((value for value, category in aliases.items() if category is not None), None):
        log_warning(
            f"Column {feature.name!r}: matched new spellings to known categories. Generated code knows only the "
            "spellings that training saw.",
            example=f"{example!r} is {aliases[example]!r}",
        )
    return [aliases.get(value, value) for value in values]


@dataclass
class DriftCounter:
    missing_counts: Counter[str] = field(default_factory=Counter)
    unseen_counts: Counter[str] = field(default_factory=Counter)
    unseen_examples: dict[str, dict[Any, None]] = field(default_factory=dict)

    def add_batch(self, schema: Schema, table: Table, columns: dict[int, Array]) -> None:
        for index, values in columns.items():
            feature = schema.features[index]
            self.missing_counts[feature.name] += int(np.isnan(values).sum())
            if feature.is_categorical and len(rows := np.flatnonzero(values == UNSEEN)):
                self.unseen_counts[feature.name] += len(rows)
                examples = self.unseen_examples.setdefault(feature.name, {})
                if len(examples) < _MAX_EXAMPLES:
                    column = table.take(rows[:100]).fetch_column(table.find_column(feature.name))
                    examples.update(dict.fromkeys(DictionaryColumn(table, feature.name, column).values.to_pylist()))

    def log_warnings(self) -> None:
        for name, missing in self.missing_counts.items():
            parts = [format_plural(missing, "missing value")] if missing else []
            if unseen := self.unseen_counts[name]:
                examples = format_names(list(self.unseen_examples[name])[:_MAX_EXAMPLES])
                rows = format_plural(unseen, "row")
                parts.append(f"{rows} with a category that training never saw, such as {examples}")
            if parts:
                log_warning(f"Column {name!r}: {'; '.join(parts)}.")


def find_unseen_aliases(schema: Schema, feature: Feature, table: Table, codes: Array) -> tuple[Array, list[str]]:
    """Find the cells that the file reader matched to a known category, but that generated code takes as unseen.

    `codes` is the encoded column, float64 (n_rows,). Returns a bool mask of those rows, and their distinct spellings.
    """
    if feature.kind != "category" or not table.normalizer:
        return np.zeros(table.n_rows, bool), []
    dictionary = DictionaryColumn(table, feature.name, table.fetch_column(find_feature_column(table, feature)))
    known = {None, "", *feature.category_codes, *schema.text_markers}
    texts = [to_text(value) for value in dictionary.values.to_pylist()]
    is_alias = np.array([text not in known for text in texts] + [False])[dictionary.indices] & (codes != UNSEEN)
    return is_alias, [str(texts[index]) for index in np.unique(dictionary.indices[is_alias])]
