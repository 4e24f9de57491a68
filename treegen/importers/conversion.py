"""The library-neutral columns and binary trees that all importers produce, and their conversion to a model."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from treegen.errors import UnsupportedModelError
from treegen.model.builder import pack_categories
from treegen.model.conditions import decode_value
from treegen.model.ensemble import Ensemble
from treegen.model.schema import UNSEEN, Feature, Schema
from treegen.model.structure import LEAF, Array
from treegen.model.tree import NodeStatistics, Tree
from treegen.serialization.integrity import require_valid

MIN_THRESHOLD = -sys.float_info.max  # Replaces a threshold of -inf, which a model cannot store.
_MAX_NARROW_FLOAT = 1e30  # A float32 this large can still be scaled without overflow.


class DistinctValues(NamedTuple):
    """The distinct non-missing values in one column of the user's table."""

    values: Sequence[Any] = ()
    is_categorical: bool = False  # Whether the column is dictionary-encoded, so that `values` is in code order.


ValuesByColumn = Mapping[str, DistinctValues]


@dataclass(frozen=True)
class ImportedColumn:
    """A feature, and the information needed to pass its values to the library."""

    feature: Feature
    labels: tuple[Any, ...] = ()  # The library's Python object for each category of the feature.
    codes: tuple[int, ...] = ()  # The library's integer code for each category.
    is_pandas_category: bool = False  # The library requires the pandas category dtype.
    is_dropped: bool = False  # A pipeline requires the column, but no output depends on it.
    is_boolean: bool = False  # The library records the column as boolean, though its trees compare it as a number.
    missing_value: Any = np.nan
    allows_missing: bool = True
    allows_unseen: bool = True
    allows_infinity: bool = False
    rejected_ranges: tuple[tuple[float, float], ...] = ()  # The library raises on numbers in each (low, high].
    default_number: float = 0.0  # An encoded value that the library accepts.
    unseen_value: Any = None  # Replaces the default unseen category, if the library requires another type.
    dtype: np.dtype[Any] | None = None  # Of numbers or integer categories, if the library's result depends on it.

    def cast_numbers(self, values: Array) -> Array:
        """Return float64 (n,) `values` in `dtype`, rounding up for integers. With NaN, integers stay float64."""
        if self.dtype is None:
            return values
        if self.dtype.kind == "f":
            limit = min(float(np.finfo(self.dtype).max), _MAX_NARROW_FLOAT)
            return values.clip(-limit, limit).astype(self.dtype)
        low, high = (0, 1) if self.dtype.kind == "b" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        values = np.ceil(values).clip(low, high)
        return values if np.isnan(values).any() else values.astype(self.dtype)

    def decode_series(self, encoded: Array) -> Any:
        """Decode `encoded`, float64 (n_rows,), to a pandas Series in the library's representation."""
        feature = self.feature
        if feature.time_scale:
            return pd.Series([decode_value(feature, value) for value in encoded.tolist()], dtype=object)
        if not feature.is_categorical:
            return pd.Series(self.cast_numbers(encoded))
        unseen_category = decode_value(feature, UNSEEN) if self.unseen_value is None else self.unseen_value
        choices = np.array([*self.labels, self.missing_value, unseen_category], object)  # UNSEEN is index -1.
        values = choices[np.nan_to_num(encoded, nan=len(self.labels)).astype(np.int64)]
        if self.is_pandas_category:
            categories = [self.labels[index] for index in np.argsort(self.codes)]
            if (encoded == UNSEEN).any():
                categories.append(unseen_category)
            return pd.Series(pd.Categorical(values, pd.Index(categories, dtype=self.dtype)))
        is_numeric = feature.kind == "numeric-category" and self.missing_value is not None
        return pd.Series(values, dtype=float if is_numeric else object)


@dataclass(frozen=True)
class ImportedModel:
    """A model and the columns that its library reads. Each rule number is the library's leaf ID plus one."""

    model: Ensemble
    columns: list[ImportedColumn]  # One for each feature of the model's schema.
    has_feature_names: bool
    is_reweighted: bool = False  # Whether class weights hide which class was the rarer in training.
    has_fixed_event: bool = False  # Whether the library says which class is the event.

    def build_input_table(self, encoded: Mapping[int, Array], n_rows: int) -> Any:
        """Build the library's input table. A column that is absent from `encoded` holds its default."""
        series = [
            column.decode_series(encoded.get(index, np.full(n_rows, column.default_number)))
            for index, column in enumerate(self.columns)
        ]
        frame = pd.concat(series, axis=1, ignore_index=True)
        if self.has_feature_names:
            return frame.set_axis([column.feature.name for column in self.columns], axis=1)
        return frame if any(column.is_pandas_category for column in self.columns) else frame.to_numpy()


@dataclass(frozen=True)
class ReferencePredictor:
    """The library's model, against which an import is validated. Each function takes the library's input table."""

    library: str
    predict: Callable[[Any], Array]  # Probabilities, or regression predictions.
    predict_leaves: Callable[[Any], Array] | None = None  # Leaf IDs, (n_rows, n_trees).
    float_type: type[np.floating[Any]] = np.float64  # The precision in which the library sums leaf values.
    sparse_is_missing: bool = False  # Whether the implicit entries of a sparse matrix are missing rather than zero.
    preprocess: Callable[[Any], Any] = lambda table: table  # The pipeline steps, applied before `predict`.
    extra_tolerance: float = 0.0  # For the rounding error that a calibration amplifies.


@dataclass(frozen=True)
class BinaryTree:
    """A tree in the libraries' layout. Arrays have shape (n_nodes,) unless noted, and node 0 is the root."""

    left: Array  # int; negative at a leaf.
    right: Array  # int.
    feature: Array  # int.
    threshold: Array  # float64; the largest value that goes left.
    missing_left: Array  # bool.
    value: Array  # float (n_nodes, n_outputs); read only at leaves.
    cover: Array  # float64; the training weight that reaches each node.
    gain: Array | None = None  # float64.
    counts: Array | None = None  # float64 (n_nodes, n_statistics), as in `NodeStatistics`.
    leaf_id: Array | None = None  # int; None if the library's leaf ID is the node index.
    first_score: int = 0
    categories_left: dict[int, Array] = field(default_factory=dict)  # bool (n_categories,), by categorical split.
    unseen_left: Array | None = None  # bool; None if unseen categories follow missing values.


def convert_tree(source: BinaryTree, schema: Schema, *, is_standalone: bool = False) -> Tree:
    order = _traverse_breadth_first(source)
    is_split = source.left[order] >= 0
    feature = np.where(is_split, source.feature[order], LEAF).astype(np.int64)
    require_valid(((feature >= 0) == is_split).all() and feature.max() < len(schema.features), "a split has no column")
    is_categorical = np.isin(order, list(source.categories_left))
    has_categories = np.array([column.is_categorical for column in schema.features])[feature] & is_split
    require_valid((has_categories == is_categorical).all(), "a split does not match the kind of its column")
    require_valid(not np.isnan(source.threshold[order][is_split & ~is_categorical]).any(), "a threshold is NaN")
    require_valid(np.isfinite(source.value[order][~is_split]).all(), "a leaf's value is not finite")

    unseen_left = (source.missing_left if source.unseen_left is None else source.unseen_left)[order]
    categories = {}
    for node in np.flatnonzero(is_categorical).tolist():
        codes = np.flatnonzero(source.categories_left[order[node]] != unseen_left[node])
        categories[node] = codes, np.full(len(codes), int(unseen_left[node]))
    tree = Tree(
        schema,
        feature=feature,
        threshold=np.where(is_split & ~is_categorical, np.maximum(source.threshold[order], MIN_THRESHOLD), np.nan),
        n_children=np.where(is_split, 2, 0),
        missing_branch=(is_split & ~source.missing_left[order]).astype(np.int64),
        unseen_branch=(is_categorical & ~unseen_left).astype(np.int64),
        **pack_categories(len(order), categories),
        value=source.value[order].astype(float),
        first_score=source.first_score,
        explicit_rule_numbers=np.where(is_split, 0, 1 + (order if source.leaf_id is None else source.leaf_id[order])),
        statistics=NodeStatistics(
            support=np.maximum(source.cover[order], 0.0),
            counts=None if source.counts is None else source.counts[order],
            gain=None if source.gain is None else np.where(is_split, np.nan_to_num(source.gain[order]), 0.0),
        ),
    )
    if is_standalone:
        return replace(tree, class_indices=tree.value.argmax(axis=1) if schema.classes else None)
    return _fill_internal_values(tree, source.cover[order])


def _traverse_breadth_first(source: BinaryTree) -> Array:
    children = np.column_stack([source.left, source.right]).astype(np.int64)
    levels = []
    level = np.array([0])
    n_visited = 0
    while len(level):
        levels.append(level)
        n_visited += len(level)
        require_valid(n_visited <= len(children) and level.min() >= 0, "a tree's nodes do not form a tree")
        level = children[level[source.left[level] >= 0]].ravel()
    return np.concatenate(levels)


def _fill_internal_values(tree: Tree, cover: Array) -> Tree:
    """Set each internal node's value to the `cover`-weighted mean of its leaves, which `explain` requires."""
    weight = np.where(tree.is_leaf, np.maximum(cover, 1e-12), 0)[:, None]  # A leaf may have had no rows.
    leaf_value = np.where(tree.is_leaf[:, None], tree.value, 0)
    sums = tree.sum_subtrees(np.hstack([weight, weight * leaf_value]))
    return replace(tree, value=np.where(tree.is_leaf[:, None], tree.value, sums[:, 1:] / sums[:, :1]))


def widen_float32_thresholds(bounds: Array) -> Array:
    """Return, for each of `bounds`, the largest float64 that is at most the bound after rounding to float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        lower = bounds.astype(np.float32)
        lower = np.where(lower > bounds, np.nextafter(lower, np.float32(-np.inf)), lower)
        upper = np.nextafter(lower, np.float32(np.inf))
        # Rounding treats infinity as the next power of two.
        middle = (np.maximum(lower.astype(float), -(2.0**128)) + np.minimum(upper.astype(float), 2.0**128)) / 2
        widened = np.where(middle.astype(np.float32) <= bounds, middle, np.nextafter(middle, -np.inf))
    return np.where(bounds == np.inf, np.inf, widened)


def to_ordered_bits(values: Array) -> Array:
    """Return the int64 rank of each float64 in `values`. Adjacent doubles have adjacent ranks."""
    return np.where(values < 0, -1, 1) * np.abs(values).view(np.int64)


def from_ordered_bits(keys: Array) -> Array:
    return np.copysign(np.asarray(np.abs(keys)).view(np.float64), keys)


def decode_bitset(words: Sequence[int] | Array) -> Array:
    """Return the indices of the set bits in 32-bit `words`."""
    return np.flatnonzero(np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little"))


def generate_feature_names(count: int) -> list[str]:
    return [f"x{index}" for index in range(count)]


def get_feature_names(estimator: Any) -> list[str]:
    if hasattr(estimator, "feature_names_in_"):
        return list(map(str, estimator.feature_names_in_))
    return generate_feature_names(estimator.n_features_in_)


def get_output_function(estimator: Any) -> Callable[[Any], Array]:
    """Return the method of `estimator` that gives the probabilities, the predicted number or the anomaly score."""
    if hasattr(estimator, "predict_proba"):
        return estimator.predict_proba
    if hasattr(estimator, "score_samples"):
        return lambda table: -estimator.score_samples(table)
    return estimator.predict


def is_missing(value: Any) -> bool:
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))


def build_numeric_column(name: str, **attributes: Any) -> ImportedColumn:
    return ImportedColumn(Feature(name, has_integer_name=_is_integer(name)), **attributes)


def build_category_column(name: str, categories: Sequence[Any], **attributes: Any) -> ImportedColumn:
    """Build a column whose library codes are the indices in `categories`."""
    pairs = [(label, code) for code, label in enumerate(categories) if not is_missing(label)]
    labels = [label for label, _ in pairs]
    if all(isinstance(label, str) for label in labels):
        if "" in labels:
            raise UnsupportedModelError(f"Column {name!r} has the category '', which treegen reads as missing.")
        feature = Feature(name, "category", tuple(map(str, labels)))
    elif all(isinstance(label, bool | np.bool_) for label in labels) and len(labels) == 2:
        feature = Feature(name, "boolean", (0.0, 1.0))
        pairs = sorted(pairs)
    elif all(isinstance(label, int | float | np.number | np.bool_) for label in labels):
        feature = Feature(name, "numeric-category", tuple(float(label) + 0.0 for label in labels))
    else:
        raise UnsupportedModelError(f"The categories of {name!r} must be all text, all numbers or all booleans.")
    if len(set(feature.categories)) < len(pairs):
        raise UnsupportedModelError(f"Two categories of {name!r} are equal as text or as float64.")
    feature = replace(feature, has_integer_name=_is_integer(name))
    return ImportedColumn(feature, tuple(label for label, _ in pairs), tuple(code for _, code in pairs), **attributes)


def build_coded_column(name: str, codes: Sequence[int]) -> ImportedColumn:
    """Build a column whose values are the library's category codes."""
    codes = sorted({0, *codes})
    return replace(build_category_column(name, codes), codes=tuple(codes))


def _is_integer(name: str) -> bool:
    return re.fullmatch("0|-?[1-9][0-9]{0,17}", name) is not None


def build_schema(columns: list[ImportedColumn], n_classes: int) -> Schema:
    """Build a schema with placeholder target and class names, which the libraries' files do not store."""
    features = tuple(column.feature for column in columns)
    require_valid(len({feature.name for feature in features}) == len(features), "two columns have the same name")
    return Schema(features, "target", tuple(range(n_classes)))


def reindex_features(model: Ensemble, features: Sequence[Feature]) -> Ensemble:
    """Return `model` over `features`, which must include every feature that it splits on."""
    index_by_name = {feature.name: index for index, feature in enumerate(features)}
    # LEAF is -1, so the last entry maps LEAF to itself.
    indices = np.array([*(index_by_name.get(feature.name, LEAF) for feature in model.schema.features), LEAF])
    trees = []
    for tree in model.trees:
        statistics = tree.statistics
        if statistics and statistics.competitors is not None:
            statistics = replace(statistics, competitors=indices[statistics.competitors])
        trees.append(replace(tree, feature=indices[tree.feature], statistics=statistics))
    return replace(model, trees=tuple(trees)).with_schema(replace(model.schema, features=tuple(features)))
