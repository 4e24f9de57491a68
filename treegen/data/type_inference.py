"""Inferring a column's feature kind, encoding its values, and ordering its categories."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treegen.data import arrow_arrays
from treegen.data.arrow_arrays import ColumnArray, is_dictionary_encoded, is_text, match_regex, to_numpy
from treegen.data.dictionary import DictionaryColumn
from treegen.data.encoding import encode_numeric_categories, try_cast_durations, try_cast_numbers, try_cast_timestamps
from treegen.data.parsing import dates, numbers
from treegen.data.parsing.markers import DEFAULT_MARKERS, SPREADSHEET_ERRORS, TEXT_MARKERS
from treegen.data.parsing.normalizer import normalize_category
from treegen.data.parsing.numbers import MAX_LOW_CARDINALITY
from treegen.data.table import Table
from treegen.errors import DataError, OptionError, format_plural
from treegen.model.schema import Feature
from treegen.model.structure import Array
from treegen.model.values import CLOCK_PATTERN, DATE_PATTERN, MAX_TIMESTAMP, MIN_TIMESTAMP, SECONDS_PER_DAY, to_text
from treegen.utils.logging import log_warning

KIND_CHOICES = ("number", "category", "boolean", "date", "month", "time")

_MAX_INVALID_FRACTION = 0.02  # Text in more rows than this is not a typo, unless it has few distinct values.
_DATE_SAMPLE_SIZE = 30
_MIN_FAST_PATH_ROWS = 10_000
_ISO_MONTH = "^[0-9]{4}-(0[1-9]|1[0-2])$"
_YEAR_PREFIX = re.compile("[0-9]{4}-")
_OPEN_ENDED_RANGE = re.compile(r"[<>≤≥]=? ?\d+|\d+ ?(\+|(or )?more|plus)|more")  # As in the scale 2, 3, 4, 5more.


class InferredColumn(NamedTuple):
    feature: Feature
    values: Array  # Encoded, float64 (n_rows,). NaN is missing.
    markers: frozenset[str] = frozenset()


class NonNumericValueError(DataError):
    """Text in a numeric column. The caller adds the remedy, which depends on the column's role."""


class UnsupportedColumn(NamedTuple):
    reason: str


def infer_from_dtype(
    table: Table, name: str, column: ColumnArray, kind: str | None
) -> InferredColumn | DictionaryColumn | UnsupportedColumn:
    """Encode a typed or plain-text `column`, or return a `DictionaryColumn` for `infer_from_text`. Thread-safe.

    `kind` is the one of KIND_CHOICES that the user forced, or None to infer it.
    """
    if is_dictionary_encoded(column):
        if column.type.value_type in (pa.string(), pa.large_string()):
            return DictionaryColumn(table, name, column)
        column = arrow_arrays.decode_dictionary(column)
        kind = kind or "category"
    is_boolean = column.dtype == bool if isinstance(column, np.ndarray) else pa.types.is_boolean(column.type)
    if kind in (None, "date") and not is_boolean:
        may_be_dates = not is_text(column) or all(map(_YEAR_PREFIX.match, _iter_head_values(column)))
        if may_be_dates and _has_values(column) and (seconds := try_cast_timestamps(column)) is not None:
            return _make_date_column(name, seconds)
    if kind in (None, "time") and (seconds := try_cast_durations(column)) is not None:
        return InferredColumn(Feature(name, "duration"), seconds)
    if kind == "month" and try_cast_timestamps(column) is not None:
        return DictionaryColumn(table, name, pc.utf8_slice_codeunits(column.cast(pa.string()), 0, 7))
    if kind not in ("date", "month", "time") and (values := try_cast_numbers(table, name, column)) is not None:
        if kind == "category" and _has_exact_numeric_dtype(column) and (np.abs(values) >= 2**53).any():
            # float64 would merge these values.
            return infer_categories(DictionaryColumn(table, name, arrow_arrays.to_arrow(column)), keep_spellings=True)
        if is_text(column) and (kind == "category" or (kind is None and _has_numeric_identifiers(column, values))):
            return DictionaryColumn(table, name, column)
        return _make_numeric_column(name, values, kind or ("boolean" if is_boolean else "number"))
    if is_text(column):
        inferred = kind in (None, "number") and _infer_numbers_with_missing(table, name, column)
        return inferred or DictionaryColumn(table, name, column)
    if kind == "category" and try_cast_timestamps(column) is not None:
        return infer_categories(DictionaryColumn(table, name, column), keep_spellings=True)
    dtype = column.dtype if isinstance(column, np.ndarray) else column.type
    if kind:
        raise DataError(f"Column {name!r} holds {dtype}, which cannot be read as a {kind}.")
    return UnsupportedColumn(f"it holds {dtype}, which must first be made a number, a date or text")


def _iter_head_values(text: Any) -> Iterator[str]:
    return (cell.as_py() for cell in text.slice(0, 50) if cell.is_valid)


def _infer_numbers_with_missing(table: Table, name: str, text: Any) -> InferredColumn | None:
    """Parse a long column of decimals with a few missing markers, which has too many values to dictionary-encode."""
    if len(text) < _MIN_FAST_PATH_ROWS or match_regex(text.slice(0, 200), "^-?[0-9]*[.][0-9]+$").sum() < 20:
        return None
    words = table.normalizer.missing_markers if table.normalizer else DEFAULT_MARKERS
    variants = pa.array({to_case(word) for word in words for to_case in (str.lower, str.upper, str.title)}, text.type)
    markers = frozenset(pc.unique(text.filter(pc.is_in(text, variants))).to_pylist())
    if not markers or not markers.isdisjoint(SPREADSHEET_ERRORS):
        return None
    values = try_cast_numbers(table, name, text, markers)
    return None if values is None else InferredColumn(Feature(name), values, markers)


def _has_exact_numeric_dtype(column: ColumnArray) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "iu"
    return bool(pa.types.is_integer(column.type) or pa.types.is_decimal(column.type))


def _has_values(column: ColumnArray) -> bool:
    return isinstance(column, np.ndarray) or column.null_count < len(column)


def _has_numeric_identifiers(text: Any, values: Array) -> bool:
    sample = values[:100]
    if (sample > np.floor(sample)).any():
        return False
    if np.fmax.reduce(values, initial=0) >= 2**53 or np.fmin.reduce(values, initial=0) <= -(2**53):
        return True
    starts_with_zero = pc.starts_with(text, "0")
    if not pc.any(starts_with_zero).as_py():
        return False
    candidates = text.filter(pc.and_(starts_with_zero, pc.greater(pc.binary_length(text), 1)))
    return bool(numbers.has_leading_zeros(candidates).any())


def _make_numeric_column(name: str, values: Array, kind: str, markers: frozenset[str] = frozenset()) -> InferredColumn:
    if kind == "number":
        return InferredColumn(Feature(name), values, markers)
    if kind == "boolean":
        if not ((values == 0) | (values == 1) | np.isnan(values)).all():
            raise DataError(f"Column {name!r} holds numbers other than 0 and 1, so it cannot be a boolean.")
        return InferredColumn(Feature(name, "boolean", (0.0, 1.0)), values + 0.0, markers)
    categories = tuple((np.unique(values[~np.isnan(values)]) + 0.0).tolist())
    if not np.isfinite(categories).all():
        raise DataError(f"Column {name!r} holds infinity, which cannot be a category.")
    feature = Feature(name, "numeric-category", categories)
    return InferredColumn(feature, encode_numeric_categories(feature.categories, values), markers)


def _make_date_column(name: str, seconds: Array, markers: frozenset[str] = frozenset()) -> InferredColumn:
    if (seconds < MIN_TIMESTAMP).any() or (seconds > MAX_TIMESTAMP).any():
        raise DataError(f"Column {name!r} holds a date outside the years 1 to 9999.")
    has_time = (seconds % SECONDS_PER_DAY > 0).any()
    return InferredColumn(Feature(name, "timestamp" if has_time else "date"), seconds, markers)


def infer_from_text(column: DictionaryColumn, kind: str | None, *, keep_spellings: bool) -> InferredColumn:
    """Infer the kind of a text column from its distinct values, and encode it."""
    trimmed = column.trimmed_values
    lowered = pc.utf8_lower(trimmed)
    is_missing = to_numpy(pc.is_in(lowered, pa.array([*column.missing_markers, ""], lowered.type)))
    markers = frozenset(trimmed.filter(is_missing).to_pylist()) - {""}
    is_error = to_numpy(pc.is_in(trimmed, pa.array(SPREADSHEET_ERRORS, trimmed.type)))
    if is_error.any() and column.table.normalizer:
        count = format_plural(column.counts[is_error].sum(), "cell")
        example = str(trimmed.filter(is_error)[0])
        log_warning(f"Column {column.name!r}: read {count} with a spreadsheet's error as missing.", example=example)
    if is_missing.all() and kind in (None, "category"):
        return infer_categories(column, keep_spellings=keep_spellings)

    is_boolean = to_numpy(pc.is_in(lowered, pa.array(["true", "false"], lowered.type)))
    if kind == "boolean" or (kind in (None, "category") and (is_boolean | is_missing).all()):
        booleans = column.encode_values(Feature(column.name, "boolean", (0.0, 1.0)), trimmed.to_pylist(), markers)
        return _make_numeric_column(column.name, column.expand_to_rows(booleans), "boolean", markers)

    if kind in (None, "month", "time") and (inferred := _infer_month_or_time(column, kind, is_missing, markers)):
        return inferred

    if kind != "date" and _is_numeric_text(column, kind, is_missing, markers):
        normalized = trimmed if kind == "category" else column.normalize_values("number")
        if (is_invalid := ~(numbers.is_plain_number(normalized) | is_missing)).any():
            raise NonNumericValueError(str(column.make_value_error(int(is_invalid.argmax()), "is not a number")))
        values = numbers.parse_floats(pc.if_else(is_missing, None, pc.utf8_trim(normalized, " ")))
        return _make_numeric_column(column.name, column.expand_to_rows(values), kind or "number", markers)

    if kind == "date" or (kind is None and _is_dominant_type(column, _match_dates(column, is_missing), is_missing)):
        texts = column.normalize_values("date").to_pylist()
        seconds = column.encode_values(Feature(column.name, "date"), texts, markers)
        return _make_date_column(column.name, column.expand_to_rows(seconds), markers)
    return infer_categories(column, keep_spellings=keep_spellings)


def _infer_month_or_time(
    column: DictionaryColumn, kind: str | None, is_missing: Array, markers: frozenset[str]
) -> InferredColumn | None:
    sample = column.trimmed_values.filter(~is_missing).slice(0, _DATE_SAMPLE_SIZE)
    if kind is None and not match_regex(sample, "[0-9]{4}|[0-9]:[0-9]").any():
        return None
    # Seasons such as 2011-12 look like months until 2012-13 occurs, so every value must match.
    may_be_months = any(map(dates.normalize_month, sample.to_pylist()))
    if kind == "month" or (
        kind is None
        and may_be_months
        and (match_regex(column.normalize_values("month"), _ISO_MONTH) | is_missing).all()
    ):
        feature = Feature(column.name, "month")
        months = column.encode_values(feature, column.normalize_values("month").to_pylist(), markers)
        return InferredColumn(feature, column.expand_to_rows(months), markers)
    if kind is None and not match_regex(sample, "(?i)^[-0-9 days,]+:[0-9:.]+.?([ap].?m.?)?$").any():
        return None
    times = column.normalize_values("clock")
    if kind is None and not _is_dominant_type(column, match_regex(times, f"^{CLOCK_PATTERN}$"), is_missing):
        return None
    minutes_first = match_regex(times, "^(2[4-9]|[3-5][0-9]):[0-9]{2}$")  # Race times run 59:30, then 1:02:03.
    if minutes_first.any() and match_regex(times, ":.*:").any():
        reason = "may start with hours or minutes. Write all three parts"
        raise column.make_value_error(int(minutes_first.argmax()), reason)
    seconds = column.expand_to_rows(column.encode_values(Feature(column.name, "time"), times.to_pylist(), markers))
    is_time_of_day = not ((seconds < 0) | (seconds >= SECONDS_PER_DAY)).any()
    return InferredColumn(Feature(column.name, "time" if is_time_of_day else "duration"), seconds, markers)


def _is_numeric_text(column: DictionaryColumn, kind: str | None, is_missing: Array, markers: frozenset[str]) -> bool:
    trimmed = column.trimmed_values
    normalizer = column.table.normalizer
    is_number = normalizer.match_numbers(column.name, trimmed) if normalizer else numbers.is_plain_number(trimmed)
    if kind == "category":
        is_numeric = (numbers.is_plain_number(trimmed) | is_missing).all() and not (markers - {"?"})
    else:
        is_numeric = kind == "number" or _is_dominant_type(column, is_number & ~is_missing, is_missing)
    if not is_numeric or kind == "number":
        return bool(is_numeric)
    # Parsing as float64 would merge distinct codes: 007 and 7, 1.10 and 1.1, or two 20-digit integers.
    if kind == "category" and match_regex(trimmed, "^-?[0-9]{16,}$").any():
        return False
    pattern = "^[0-9]+[.][0-9]*[1-9]0*$" if kind == "category" else "^[0-9]{16,}$"
    candidates = trimmed.filter(match_regex(trimmed, pattern))
    if len(pc.unique(candidates)) > len(pc.unique(candidates.cast(pa.float64()))):
        return False
    is_code = numbers.has_leading_zeros(trimmed)
    if is_code.any() and not kind and len(trimmed) > MAX_LOW_CARDINALITY:
        message = f"Column {column.name!r}: read as codes, for their leading zeros. --kind overrides this."
        log_warning(message, example=repr(trimmed[int(is_code.argmax())].as_py()))
    return not is_code.any()


def _match_dates(column: DictionaryColumn, is_missing: Array) -> Array:
    if column.table.normalizer is None:
        return match_regex(column.trimmed_values, f"^{DATE_PATTERN}$")
    sample = column.trimmed_values.filter(~is_missing).slice(0, _DATE_SAMPLE_SIZE).to_pylist()
    if not any(any(dates.parse_date_candidates(value)) for value in sample):
        return np.zeros(len(is_missing), bool)
    return np.array([any(dates.parse_date_candidates(value)) for value in column.trimmed_values.to_pylist()], bool)


def _is_dominant_type(column: DictionaryColumn, is_valid: Array, is_missing: Array) -> bool:
    """Return whether the values that are neither valid nor missing are typos, rather than evidence of categories."""
    is_invalid = ~(is_valid | is_missing)
    n_valid = column.counts[is_valid].sum()
    n_invalid = column.counts[is_invalid].sum()
    if not n_invalid or n_valid <= n_invalid:
        return not n_invalid
    is_low_cardinality = is_valid.sum() <= MAX_LOW_CARDINALITY
    if is_low_cardinality and all(
        _OPEN_ENDED_RANGE.fullmatch(v) for v in column.trimmed_values.filter(is_invalid).to_pylist()
    ):
        return False
    if n_invalid <= _MAX_INVALID_FRACTION * (n_valid + n_invalid):
        return True
    if is_low_cardinality:  # In a small table, one word among numbers that rarely repeat is still a typo.
        return bool(n_invalid == 1 and n_valid >= 3 and is_valid.sum() > n_valid / 2)
    return bool(is_invalid.sum() <= min(MAX_LOW_CARDINALITY, is_valid.sum() / 4))


def infer_categories(
    column: DictionaryColumn, *, keep_spellings: bool, extra_markers: Collection[str] = ()
) -> InferredColumn:
    """Encode text categories. In a file, values that differ only in case or spaces merge into the most frequent one."""
    values = [value if isinstance(value, str) else str(value) for value in column.values.to_pylist()]
    normalizer = column.table.normalizer
    known_markers = {*TEXT_MARKERS, *extra_markers, *normalizer.user_markers} if normalizer else set()
    markers = frozenset(value for value in values if value.strip() in known_markers) - {""}
    present = [value for value in values if value and value not in markers]
    canonical = {value: value for value in present}
    if normalizer and not keep_spellings:
        canonical = _merge_category_aliases(
            column.name, present, dict(zip(values, column.counts.tolist(), strict=True))
        )
    categories = tuple(sorted(set(canonical.values())))
    aliases = {value: category for value, category in sorted(canonical.items()) if value != category}
    feature = Feature(column.name, "category", categories, aliases)
    codes = [feature.category_codes.get(value, np.nan) for value in values]
    return InferredColumn(feature, column.expand_to_rows(codes), markers)


def _merge_category_aliases(name: str, values: list[str], counts: dict[str, int]) -> dict[str, str]:
    keys = [normalize_category(value) for value in values]
    if len(set(keys)) == len(keys):
        return {value: value.strip() for value in values}
    counts_by_key: dict[str, Counter[str]] = {}
    for value, key in zip(values, keys, strict=True):
        counts_by_key.setdefault(key, Counter())[value.strip()] += counts[value]
    modes = {key: min(count, key=lambda alias: (-count[alias], alias)) for key, count in counts_by_key.items()}
    canonical = {value: modes[key] for value, key in zip(values, keys, strict=True)}
    example = next(value for value, category in canonical.items() if value != category)
    log_warning(
        f"Column {name!r}: merged {format_plural(len(values) - len(modes), 'spelling')} into others that "
        "differ only in case or spaces. --keep-spellings keeps them apart.",
        example=f"{example!r} is {canonical[example]!r}",
    )
    return canonical


def get_category_order(column: ColumnArray) -> list[Any] | None:
    """Return the categories of an ordered pandas Categorical or Arrow dictionary, including those in no row."""
    if not (is_dictionary_encoded(column) and column.type.ordered):
        return None
    categories, _ = arrow_arrays.factorize_column(column)
    if pa.types.is_decimal(categories.type):
        categories = categories.cast(pa.string())
    return [category for category in categories.to_pylist() if category is not None and category != ""]


def apply_category_order(column: InferredColumn, order: Sequence[Any]) -> InferredColumn:
    """Return `column` recoded so that its categories are exactly `order`."""
    feature = column.feature
    if feature.kind == "boolean":  # Two values can be split in only one way.
        return column
    by_key = {normalize_category(category): category for category in feature.categories if isinstance(category, str)}
    exact = {category for category in order if category in feature.category_codes}
    by_key = {key: category for key, category in by_key.items() if category not in exact}
    categories = tuple(_resolve_category(feature, category, by_key) for category in order)
    codes = {category: code for code, category in enumerate(categories)}
    if len(codes) < len(categories):
        duplicate = Counter(categories).most_common(1)[0][0]
        raise OptionError(f"The order of {feature.name!r} names the category {duplicate!r} twice.")
    if omitted := [category for category in feature.categories if category not in codes]:
        count = format_plural(len(omitted), "level")
        raise OptionError(f"The order of {feature.name!r} leaves out {count}, such as {omitted[0]!r}.")
    new_codes = np.array([*(codes[category] for category in feature.categories), np.nan])
    values = new_codes[np.nan_to_num(column.values, nan=-1).astype(np.int64)]
    return column._replace(feature=replace(feature, categories=categories, ordered=True), values=values)


def _resolve_category(feature: Feature, value: Any, by_key: dict[str, str]) -> Any:
    if feature.kind == "numeric-category":
        try:
            number = float(value)
        except TypeError, ValueError:
            number = np.nan
        if not np.isfinite(number):
            raise OptionError(f"{feature.name!r} holds numbers, but its order names {value!r}.")
        return number + 0.0
    for text in (str(value), to_text(value)):
        if text in feature.category_codes:
            return feature.categories[feature.category_codes[text]]
    return by_key.get(normalize_category(str(value)), str(value))
