"""Inference and encoding of the target column and the weight column."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from treegen import limits
from treegen.data import type_inference
from treegen.data.arrow_arrays import ColumnArray, decode_dictionary, is_dictionary_encoded, is_text, match_regex
from treegen.data.dictionary import DictionaryColumn
from treegen.data.encoding import encode_column
from treegen.data.parsing import numbers
from treegen.data.parsing.markers import EXPORT_MARKERS
from treegen.data.table import Table
from treegen.data.type_inference import InferredColumn
from treegen.errors import DataError, format_plural
from treegen.model.schema import UNSEEN, ColumnFormat, Feature, FeatureKind, Label, Schema
from treegen.model.structure import Array
from treegen.options import TrainOptions
from treegen.utils.logging import collect_warnings, log_warning

MAX_INFERRED_CLASSES = 20
_MIN_AMBIGUOUS_CLASSES = 4
_MAX_AMBIGUOUS_CLASSES = 60  # Between these distinct counts, integers could be class labels or quantities.
MAX_TARGET = 1e100  # With MAX_WEIGHT, this keeps weighted sums of squares finite.
MAX_WEIGHT = 1e50


class EncodedTarget(NamedTuple):
    classes: tuple[Label, ...]
    y: Array  # Class indices or regression targets, float64 (n_rows,). NaN is missing.
    markers: frozenset[str] = frozenset()  # The missing-value markers that occur in the column.


def infer_target(table: Table, index: int, options: TrainOptions) -> EncodedTarget:
    name = table.names[index]
    column = table.fetch_column(index)
    task = options.task or (
        "regression"
        if (options.deviance or options.criterion == "squared-error") and not is_dictionary_encoded(column)
        else None
    )
    if is_dictionary_encoded(column):
        column = decode_dictionary(column)
        task = task or "classification"
        options = replace(options, keep_spellings=True)
    feature, values, markers = _infer_target_column(table, name, column, options, task)
    if feature.kind == "duration":
        raise DataError(f"{name!r} holds durations. To predict them, give them as a number of seconds or hours.")
    if feature.kind != "number":
        if task == "regression":
            raise DataError(f"Regression needs numbers, but {name!r} holds {feature.kind} values.")
        classes = tuple(feature.get_category(code) for code in range(len(feature.categories)))
        return _make_class_target(name, classes, values)._replace(markers=markers)

    if task != "regression":
        distinct, y = _factorize_numbers(values, max_distinct=None if task else MAX_INFERRED_CLASSES)
        is_int = distinct is not None and bool(np.isfinite(distinct).all() and (distinct == np.floor(distinct)).all())
        if distinct is not None and (task or (is_int and len(distinct) <= max(5, len(values) / 2))):
            if not task and len(distinct) >= _MIN_AMBIGUOUS_CLASSES:
                log_warning(
                    f"The numbers in {name!r} are read as classes. If they are amounts, pass --task regression."
                )
            if is_text(column) and not table.normalizer:  # In memory, the labels "0" and "1" are text.
                dictionary = DictionaryColumn(table, name, column)
                feature, y, _ = type_inference.infer_categories(dictionary, keep_spellings=True)
                return _make_class_target(name, feature.categories, y)
            if not np.isfinite(distinct).all() or (is_int and np.abs(distinct).max(initial=0) >= 2**53):
                raise DataError(f"The classes in {name!r} are too large to hold as numbers. Give them as text.")
            as_integers = is_int and not _has_float_values(column)
            classes = tuple((distinct.astype(np.int64) if as_integers else distinct + 0.0).tolist())
            return _make_class_target(name, classes, y)._replace(markers=markers)
    if (is_too_large := np.abs(values) > MAX_TARGET).any():
        row = int(is_too_large.argmax())
        raise DataError(f"Column {name!r}, {table.locate_row(row)}: {values[row]} is too large for a target.")
    if not task and _can_be_class_codes(values):
        log_warning(
            f"The numbers in {name!r} are read as amounts. If they are codes for classes, pass --task classification."
        )
    return EncodedTarget((), values, markers)


def _can_be_class_codes(values: Array) -> bool:
    """Return whether `values` holds few distinct integers, with at least 10 rows for each on average."""
    distinct, _ = _factorize_numbers(values, max_distinct=_MAX_AMBIGUOUS_CLASSES)
    return distinct is not None and len(values) >= 10 * len(distinct) and bool((distinct == np.floor(distinct)).all())


def _infer_target_column(
    table: Table, name: str, column: ColumnArray, options: TrainOptions, task: str | None
) -> InferredColumn:
    result = type_inference.infer_from_dtype(table, name, column, None)
    if isinstance(result, DictionaryColumn):
        dictionary = result
        words = dictionary.trimmed_values.filter(~numbers.is_plain_number(dictionary.trimmed_values)).to_pylist()
        allows_text = not table.normalizer and task != "regression"
        if allows_text and not dictionary.missing_markers.issuperset(map(str.lower, words)):
            return type_inference.infer_categories(dictionary, keep_spellings=True)
        forced_kind = "category" if task == "classification" else None
        with collect_warnings():
            try:
                result = type_inference.infer_from_text(dictionary, forced_kind, keep_spellings=options.keep_spellings)
            except type_inference.NonNumericValueError as error:
                remedy = "Correct it, pass it as --missing or, for classes, pass --task classification."
                raise DataError(f"{error} {remedy}") from None
            is_normalized = result.feature.kind == "category" and not options.keep_spellings
            if is_normalized and (markers := _find_missing_markers(result.feature.categories)):
                result = type_inference.infer_categories(dictionary, keep_spellings=False, extra_markers=markers)
        if result.feature.kind == "numeric-category":
            categories = np.append(result.feature.categories, np.nan)
            values = categories[np.nan_to_num(result.values, nan=-1).astype(int)]
            return InferredColumn(Feature(name), values, result.markers)
    if not isinstance(result, InferredColumn):
        raise DataError(f"{name!r} cannot be the target: {result.reason}.")
    if result.feature.time_scale and result.feature.kind != "duration":
        return type_inference.infer_categories(DictionaryColumn(table, name, column), keep_spellings=True)
    return result


def _find_missing_markers(classes: Sequence[str]) -> list[str]:
    """Return the `classes` that are export markers for a missing value. Among other region codes, NA is a code too."""
    markers = [word for word in classes if word in EXPORT_MARKERS]
    if any(re.fullmatch("[A-Z]{2}|EMEA|APAC", word) and word not in ("NA", "NO", "OK") for word in classes):
        return [word for word in markers if word != "NA"]
    return markers


def _factorize_numbers(values: Array, max_distinct: int | None) -> tuple[Array | None, Array]:
    """Return the distinct values (None if there are more than `max_distinct`) and each row's float64 index in them."""
    distinct = np.unique(values[:1000])
    if len(distinct) <= (max_distinct or limits.MAX_CLASSES) + 1:
        distinct = np.unique(values)
    distinct = distinct[~np.isnan(distinct)]
    if max_distinct and len(distinct) > max_distinct:
        return None, values
    return distinct, np.where(np.isnan(values), np.nan, np.searchsorted(distinct, values))


def _has_float_values(column: ColumnArray) -> bool:
    if is_text(column):
        return bool(match_regex(column.slice(0, 1000), "[.]0*$").any())
    return column.dtype.kind == "f" if isinstance(column, np.ndarray) else pa.types.is_floating(column.type)


def _make_class_target(name: str, classes: tuple[Label, ...], y: Array) -> EncodedTarget:
    limits.check_limit(len(classes), limits.MAX_CLASSES, f"Classes in {name!r}", "Is it the right target, or a number?")
    return EncodedTarget(classes, y)


def make_target_feature(schema: Schema) -> Feature:
    """Return a `Feature` with which the target column can be encoded like an input."""
    classes = schema.classes
    if not classes or isinstance(classes[0], str):
        return Feature(schema.target, "category" if classes else "number", classes, column_format=schema.target_format)
    kind: FeatureKind = "boolean" if isinstance(classes[0], bool) else "numeric-category"
    return Feature(schema.target, kind, tuple(map(float, classes)), column_format=schema.target_format)


def encode_target(schema: Schema, table: Table) -> Array:
    """Encode the target column by `schema`, as float64 (n_rows,). A class that the model lacks is UNSEEN."""
    with collect_warnings(propagate=False):
        markers = tuple(word for word in EXPORT_MARKERS if table.normalizer and word not in schema.classes)
        y = encode_column(replace(schema, text_markers=markers), make_target_feature(schema), table)
    if schema.classes and (y == UNSEEN).any() and not (y >= 0).any():
        raise DataError(f"None of the values in {schema.target!r} is a class that the model knows.")
    return y


def read_weights(table: Table, index: int, subject: str = "a weight") -> Array:
    name = table.names[index]
    weights = encode_column(Schema((), name), Feature(name, column_format=ColumnFormat(percent=None)), table)
    if (is_invalid := ~((weights >= 0) & (weights < MAX_WEIGHT))).any():
        location = f"{table.locate_row(int(is_invalid.argmax()))} ({format_plural(is_invalid.sum(), 'row')} in all)"
        raise DataError(f"Column {name!r}, {location}: {subject} must be a number in [0, {MAX_WEIGHT:g}).")
    return weights
