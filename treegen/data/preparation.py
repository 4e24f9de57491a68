"""Building a `Dataset` from a `Table`: selecting rows and columns, and inferring each feature's kind."""

import math
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treegen import limits
from treegen.data import type_inference
from treegen.data.arrow_arrays import ColumnArray, is_dictionary_encoded, to_numpy
from treegen.data.dataset import Dataset
from treegen.data.dictionary import DictionaryColumn
from treegen.data.encoding import map_columns
from treegen.data.exposure import check_deviance_target, divide_by_exposure
from treegen.data.outliers import compute_clip_bounds
from treegen.data.screening import ExclusionReason, find_exclusion_reason, find_unparsed_number
from treegen.data.table import Table
from treegen.data.target import infer_target, read_weights
from treegen.data.type_inference import InferredColumn, UnsupportedColumn, apply_category_order, get_category_order
from treegen.errors import DataError, OptionError, build_not_found_error, format_plural
from treegen.model.schema import ColumnFormat, Label, Schema
from treegen.model.structure import Array
from treegen.options import TrainOptions
from treegen.utils.logging import log_warning


def prepare_dataset(table: Table, target: str, options: TrainOptions) -> tuple[Dataset, Table]:
    """Return the dataset, and `table` restricted to the rows that the dataset holds."""
    if not table.n_rows:
        raise DataError("The table has no rows to learn from.")
    limits.check_limit(table.n_rows, limits.MAX_ROWS, "Rows", "Train inside a database with --db, or on a sample.")
    roles = resolve_column_roles(table, target, options)
    name = table.names[roles.target]
    classes, y, _ = infer_target(table, roles.target, options)
    if (has_target := y == y).sum() < len(y):
        if not has_target.any():
            raise DataError(f"No row has a value for {name!r}.")
        log_warning(f"Left out {format_plural(len(y) - has_target.sum(), 'row')} with no {name!r}.")
        table = table.take(np.flatnonzero(has_target))
        y = y[has_target]
    weight = None
    are_counts = False
    if classes and (options.deviance or roles.exposure is not None):
        flag = "--exposure" if roles.exposure is not None else f"--criterion {options.criterion}"
        raise OptionError(f"{flag} is for regression, but {name!r} is read as classes.")
    if roles.weight is not None:
        weight = read_weights(table, roles.weight)
        if not weight.any():
            raise DataError(f"Every row's weight is zero in the --weight column {options.weight!r}.")
    if roles.exposure is not None:
        y, exposure = divide_by_exposure(table, roles.exposure, y)
        weight = exposure if weight is None else weight * exposure
        if not weight.any():
            raise DataError(f"No row has an exposure above 0 in the --exposure column {options.exposure!r}.")
    if weight is not None:
        if not weight.all():
            table = table.take(np.flatnonzero(weight))
            y = y[weight > 0]
            weight = weight[weight > 0]
        if roles.exposure is None:
            are_counts = resolve_weights_are_counts(options, all_integers=bool((weight == np.floor(weight)).all()))
        if not are_counts:
            weight = weight / (math.fsum(weight) / len(weight))  # fsum does not depend on the row order.
        if (weight == 1).all():
            weight = None
            are_counts = False

    columns = infer_features(table, roles, options)
    schema = build_schema(columns, name, classes)
    if table.normalizer:
        schema = replace(schema, target_format=table.normalizer.get_column_format(schema.target))
    if classes:
        y = y.astype(np.int64)
    elif options.deviance:
        check_deviance_target(options.deviance, name, y)
    else:
        _warn_target_outliers(table, name, y, options)
    class_sizes = np.bincount(y, weight, len(classes)) if classes else np.zeros(0)
    schema = replace(schema, event=resolve_event_index(schema, class_sizes, options))
    group = None if roles.group is None else _encode_groups(table, roles.group)
    return Dataset(schema, [column.values for column in columns], y, weight, are_counts, group), table


class ColumnRoles(NamedTuple):
    """The indices of the columns that are not features."""

    target: int
    weight: int | None
    group: int | None
    exposure: int | None


def resolve_column_roles(table: Table, target: str, options: TrainOptions) -> ColumnRoles:
    names = options.weight, options.group, options.exposure
    weight, group, exposure = (None if name is None else table.find_column(name) for name in names)
    roles = ColumnRoles(table.find_column(target), weight, group, exposure)
    if exposure is not None and (exposure == weight or options.weights_are == "counts"):
        raise OptionError(
            "--exposure weights the rows itself, so --weight must be another column, of relative weights."
        )
    if roles.target in roles[1:]:
        role = roles._fields[roles.index(roles.target, 1)]
        raise OptionError(f"The target {target!r} cannot also be the {role}.")
    if options.weights_are is not None and weight is None:
        raise OptionError(f"--weights-are {options.weights_are} applies to --weight, so it needs that too.")
    return roles


def resolve_weights_are_counts(options: TrainOptions, *, all_integers: bool) -> bool:
    """Return whether the weights are row counts. Warn if that is inferred, since it can change the tree greatly."""
    if options.weights_are is not None:
        return options.weights_are == "counts"
    if all_integers:
        log_warning(
            f"The weights in {options.weight!r} are whole numbers, so each counts as that many rows. "
            "If they are survey or importance weights, pass --weights-are relative."
        )
    else:
        log_warning(
            f"The weights in {options.weight!r} are not all whole numbers, so they are scaled to average 1. "
            "If each stands for that many rows, pass --weights-are counts."
        )
    return all_integers


def resolve_event_index(schema: Schema, class_sizes: Array, options: TrainOptions) -> int | None:
    """Return the index of `options.event`, or else of the rarer of 2 classes. A tie gives index 1: yes, true or 1."""
    if options.event is not None:
        return schema.find_class_index(options.event)
    if len(schema.classes) == 2:
        return 0 if class_sizes[0] < class_sizes[1] * (1 - 1e-9) else 1
    return None


def _encode_groups(table: Table, index: int) -> Array:
    """Return float64 (n_rows,) group codes, or NaN if missing. Codes follow the sorted values, not the row order."""
    name = table.names[index]
    try:
        dictionary = DictionaryColumn(table, name, table.fetch_column(index))
        values = pc.utf8_trim_whitespace(dictionary.values.cast(pa.large_string()))
    except pa.ArrowException:
        raise DataError(f"Column {name!r} cannot be the group: it must hold text, numbers or dates.") from None
    codes = to_numpy(pc.rank(values, tiebreaker="dense")).astype(float)
    codes[to_numpy(pc.equal(values, ""))] = np.nan
    if len(np.unique(codes[codes == codes])) < 2:
        raise DataError(f"Column {name!r} has fewer than two groups, so no group can be held out.")
    return dictionary.expand_to_rows(codes)


def _warn_target_outliers(table: Table, name: str, y: Array, options: TrainOptions) -> None:
    if bounds := compute_clip_bounds(y):
        outlier_rows = np.flatnonzero(bounds.is_outside(y))
        farthest_row = int(outlier_rows[np.abs(y[outlier_rows] - np.median(y)).argmax()])
        is_clipped = options.algorithm in ("auto", "scorecard") and options.prune != "none"
        effect = "Splits are chosen with such values capped" if is_clipped else "Such a value can decide the whole tree"
        log_warning(
            f"Column {name!r} has {format_plural(len(outlier_rows), 'outlier')}, far from all its other values; "
            f"the farthest is at {table.locate_row(farthest_row)}. {effect}. If it is a data error, correct it.",
            example=f"{y[farthest_row]:.15g}",
        )


def build_schema(columns: list[InferredColumn], target: str, classes: tuple[Label, ...]) -> Schema:
    text_markers = {marker for column in columns if column.feature.kind == "category" for marker in column.markers}
    markers = {marker for column in columns if column.feature.kind != "category" for marker in column.markers}
    features = tuple(column.feature for column in columns)
    return Schema(features, target, classes, tuple(sorted(text_markers)), tuple(sorted(markers)))


def infer_features(
    table: Table, roles: ColumnRoles, options: TrainOptions, *, is_sample: bool = False
) -> list[InferredColumn]:
    """Infer and encode the feature columns. With `is_sample`, a column that is constant in the sample is kept."""
    forced_kinds = {table.find_column(name): str(kind).lower() for name, kind in (options.kind or {}).items()}
    if unknown := set(forced_kinds.values()) - set(type_inference.KIND_CHOICES):
        raise build_not_found_error("kind", min(unknown), type_inference.KIND_CHOICES)
    orders = {table.find_column(name): order for name, order in (options.order or {}).items()}
    for index in orders:
        if forced_kinds.setdefault(index, "category") != "category":
            name = table.names[index]
            raise OptionError(f"--order is for categories, but --kind makes {name!r} a {forced_kinds[index]}.")
    special_values = {table.find_column(name): codes for name, codes in (options.special or {}).items()}
    for index in special_values:
        if forced_kinds.setdefault(index, "number") != "number":
            name = table.names[index]
            raise OptionError(f"--special is for numbers, but {name!r} is to be read as a {forced_kinds[index]}.")
    selected = {table.find_column(name) for name in options.features}
    if conflicts := {roles.target, roles.weight, roles.exposure} & (selected | forced_kinds.keys()):
        name = table.names[conflicts.pop() or 0]
        raise OptionError(
            f"{name!r} is the target, the weight or the exposure, not a feature. --task sets the target's kind."
        )
    ignored = {table.find_column(name) for name in options.ignore}
    indices = sorted((selected or set(range(len(table.names))) - set(roles)) - ignored)
    columns = {index: table.fetch_column(index) for index in indices}

    def infer_column(index: int, column: ColumnArray) -> InferredColumn | DictionaryColumn | UnsupportedColumn:
        return type_inference.infer_from_dtype(table, table.names[index], column, forced_kinds.get(index))

    inferred = []
    for index, result in zip(indices, map_columns(infer_column, table, columns), strict=True):
        name = table.names[index]
        raw_name = table.raw_names[index]
        if isinstance(result, DictionaryColumn):
            is_categorical = is_dictionary_encoded(columns[index])
            result = _infer_text_feature(result, forced_kinds.get(index), options, is_categorical=is_categorical)
        if isinstance(result, UnsupportedColumn):
            log_warning(f"Left out column {name!r}: {result.reason}.")
            continue
        is_unnamed = not str(raw_name).strip()
        is_requested = index in selected or index in forced_kinds
        if not is_requested and (
            reason := find_exclusion_reason(result.feature, result.values, is_unnamed=is_unnamed, is_sample=is_sample)
        ):
            if reason in (ExclusionReason.ROW_ID, ExclusionReason.FREE_TEXT):
                if example := find_unparsed_number(result.feature):
                    raise DataError(
                        f"Column {name!r} holds numbers in a format that treegen cannot read, such as {example!r}. "
                        f"Write them as plain numbers in one unit, or pass --ignore {name} or --kind {name}=category."
                    )
                log_warning(f"Left out column {name!r}: {reason}. Naming its --kind keeps it.")
            elif not (is_unnamed and reason is ExclusionReason.EMPTY):
                log_warning(f"Left out column {name!r}: {reason}.")
            continue
        order = orders.get(index) or (None if is_sample else get_category_order(columns[index]))
        if order and result.feature.is_categorical:
            result = apply_category_order(result, order)
        n_categories = len(result.feature.categories)
        limits.check_limit(n_categories, limits.MAX_CATEGORIES, f"Categories in {name!r}", "--ignore it.")
        normalizer = table.normalizer if result.feature.value_type != "text" else None
        feature = replace(
            result.feature,
            has_integer_name=isinstance(raw_name, Integral),
            column_format=normalizer.get_column_format(name) if normalizer else ColumnFormat(),
            has_missing=is_sample or bool(np.isnan(result.values.min(initial=0))),
            is_indicator=result.feature.kind == "number" and not is_sample and _has_only_zero_and_one(result.values),
            special_values=special_values.get(index, ()),
        )
        inferred.append(result._replace(feature=feature))
    return inferred


def _has_only_zero_and_one(values: Array) -> bool:
    return all(((part == 0) | (part == 1) | np.isnan(part)).all() for part in (values[:100], values))


def _infer_text_feature(
    dictionary: DictionaryColumn, forced_kind: str | None, options: TrainOptions, *, is_categorical: bool
) -> InferredColumn:
    """Infer a text column's kind. With `is_categorical`, the declared categories are never merged."""
    try:
        kind = forced_kind or ("category" if is_categorical else None)
        return type_inference.infer_from_text(dictionary, kind, keep_spellings=options.keep_spellings or is_categorical)
    except type_inference.NonNumericValueError as error:
        remedy = f"Correct it, pass it as --missing or, for categories, pass --kind {dictionary.name}=category."
        raise DataError(f"{error} {remedy}") from None
