"""Stratified fold assignment that keeps groups and duplicate rows together, so that none leaks into validation."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.jit.decorators import jit_kernel, uint
from treegen.model.structure import Array

_MIN_DISTINCT_ROWS = 20  # With fewer distinct rows, repeated rows count as independent observations.
_MAX_CATEGORICAL_DUPLICATES = 20  # Categorical rows that repeat more often indicate correlated features.
_MIN_COLLISION_RATIO = 3  # Duplicates repeat this many times as often as under independent features.
_MAX_TARGET_DISAGREEMENT = 0.25  # Duplicates' targets differ at most this fraction as often as any two rows' do.
_MAX_EXACT_COUNT = 2**53


class FoldAssignment(NamedTuple):
    data: Dataset  # A row with a count weight is divided into one row per fold.
    fold_indices: Array  # int (n_repeats, n_rows)
    n_folds: int  # At most the number of rows or groups.

    def iter_splits(self) -> Iterator[tuple[Array, Array]]:
        """Yield the training and test row indices of each fold of each repeat."""
        for row_folds in self.fold_indices:
            for fold in range(self.n_folds):
                is_test = row_folds == fold
                if is_test.any() and not is_test.all():
                    yield np.flatnonzero(~is_test), np.flatnonzero(is_test)


class RowGroups(NamedTuple):
    """Sets of rows that must share a fold: the user's groups, or duplicates."""

    group_ids: Array | None  # int (n_rows,), or None if all rows are independent.
    duplicates_per_row: float = 1.0  # The weight of one independent observation.


def sort_rows_by_hash(data: Dataset) -> Dataset:
    """Return `data` in an order that depends only on its values, so that input order cannot affect training."""
    hashes = _hash_features(data)
    for salt, values in enumerate((data.y, data.weight, data.group)):
        if values is not None:
            _add_hashes(_to_float_bits(values), salt, hashes)
    order = np.argsort(hashes)
    return data if (order[1:] > order[:-1]).all() else data.take(order)


def assign_folds(
    data: Dataset, n_folds: int, seed: int | Sequence[int], *, n_repeats: int = 1, row_groups: RowGroups | None = None
) -> FoldAssignment:
    """Assign rows to folds, stratified by class. `row_groups` defaults to `find_row_groups(data)`."""
    rng = np.random.default_rng(seed)
    group_ids = (row_groups or find_row_groups(data)).group_ids
    if group_ids is None and data.weights_are_counts and data.weights.sum() < _MAX_EXACT_COUNT:
        return _assign_counts_to_folds(data, n_folds, rng)
    if group_ids is None:
        group_ids = np.arange(data.n_rows)
    n_groups = int(group_ids.max()) + 1
    n_folds = min(n_folds, n_groups)
    folds = np.empty((n_repeats, n_groups), np.int8)
    strata = _compute_strata(data, group_ids, n_groups)
    for group_folds in folds:
        order = rng.permutation(n_groups)
        order = order[np.argsort(strata[order], kind="stable")]
        group_folds[order] = np.arange(n_groups) % n_folds
    return FoldAssignment(data, folds[:, group_ids], n_folds)


def _compute_strata(data: Dataset, group_ids: Array, n_groups: int) -> Array:
    """Return uint16 (n_groups,): the rarity rank of each group's rarest class."""
    strata = np.zeros(n_groups, np.uint16)
    if not data.schema.is_regression:
        rarity = np.argsort(np.argsort(-np.bincount(data.y), kind="stable")).astype(np.uint16)
        np.maximum.at(strata, group_ids, rarity[data.y])
    return strata


def _assign_counts_to_folds(data: Dataset, n_folds: int, rng: np.random.Generator) -> FoldAssignment:
    """Assign each of the observations that a count weight represents to an independently drawn fold."""
    rounded = np.ceil(data.weights)
    counts = rng.multinomial(rounded.astype(np.int64), np.full(n_folds, 1 / n_folds))
    rows, fold = np.nonzero(counts)
    divided = replace(data.take(rows), weight=counts[rows, fold] * (data.weights / rounded)[rows])
    return FoldAssignment(divided, fold[None], n_folds)


def find_row_groups(data: Dataset) -> RowGroups:
    """Return the groups in `data.group`, or else the rows that repeat more often than chance explains."""
    if data.group is not None:
        is_ungrouped = np.isnan(data.group)
        codes = np.where(is_ungrouped, -1 - np.arange(data.n_rows), data.group)
        return RowGroups(np.unique(codes, return_inverse=True)[1])
    hashes = _hash_features(data)
    if not data.weights_are_counts and np.diff(np.sort(hashes)).all():
        return RowGroups(None)
    counts = data.weights if data.weights_are_counts else np.ones(data.n_rows)
    pattern = np.unique(hashes, return_inverse=True)[1]
    if not _has_duplicate_rows(data, pattern, counts):
        return RowGroups(None)
    return RowGroups(pattern, float(counts.sum() / (pattern.max() + 1)))


def _has_duplicate_rows(data: Dataset, pattern: Array, counts: Array) -> bool:
    """Return whether rows with equal feature `pattern` codes are duplicates, not independent observations.

    Low-cardinality features repeat by chance. Correlated features repeat more often, but their targets still differ.
    """
    n_patterns = int(pattern.max()) + 1
    rate = _compute_collision_rate(pattern, counts)
    if n_patterns < _MIN_DISTINCT_ROWS or rate <= 0:
        return False
    only_categories = all(feature.is_categorical for feature in data.schema.features)
    if only_categories and counts.sum() > _MAX_CATEGORICAL_DUPLICATES * n_patterns:
        return False
    target = _encode_values(data.y)
    disagreement = 1 - _compute_collision_rate(_encode_values(pattern * (target.max() + 1) + target), counts) / rate
    if disagreement > _MAX_TARGET_DISAGREEMENT * (1 - _compute_collision_rate(target, counts)):
        return False
    chance_rate = 1.0
    for column in data.columns:
        chance_rate *= _compute_collision_rate(_encode_values(column), counts)
        if rate > _MIN_COLLISION_RATIO * chance_rate:
            return True
    return False


def _encode_values(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]


def _compute_collision_rate(codes: Array, counts: Array) -> float:
    """Return the probability that two rows drawn without replacement have the same code."""
    sizes = np.bincount(codes, counts)
    total = counts.sum()
    return float((sizes * np.maximum(sizes - 1, 0)).sum() / (total * max(total - 1, 1)))


def _hash_features(data: Dataset) -> Array:
    """Return uint64 (n_rows,) hashes. Each is a sum over the features, so column order does not matter."""
    hashes = np.zeros(data.n_rows, np.uint64)
    for feature, column in zip(data.schema.features, data.columns, strict=True):
        _add_hashes(_to_float_bits(column), zlib.crc32(feature.name.encode(errors="replace")), hashes)
    return hashes


def _to_float_bits(values: Array) -> Array:
    return np.add(values, 0.0, dtype=float).view(np.uint64)  # Adding zero turns -0.0 into 0.0.


@jit_kernel
def _add_hashes(bits: Array, salt: int, hashes: Array) -> None:
    """Add the SplitMix64 hash of each of `bits`, uint64 (n_rows,), to `hashes`."""
    magnitude_mask = uint(0x7FFFFFFFFFFFFFFF)
    infinity = uint(0x7FF0000000000000)
    for row in range(len(bits)):
        is_nan = (bits[row] & magnitude_mask) > infinity
        mixed = (magnitude_mask if is_nan else bits[row]) + uint(salt + 1) * uint(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> uint(30))) * uint(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> uint(27))) * uint(0x94D049BB133111EB)
        hashes[row] += mixed ^ (mixed >> uint(31))
