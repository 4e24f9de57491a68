"""Target statistics ("counts"): a weight per class or, for regression, WEIGHT, MEAN and SQUARED_ERROR."""

import numpy as np

from treegen.model.structure import Array, TreeStructure

WEIGHT, MEAN, SQUARED_ERROR = range(3)  # Column indices. The squared error is about the mean.
MAX_COMPETITORS = 2  # The number of runner-up features that each split stores.

_TINY = np.finfo(float).tiny


def aggregate_targets(group: Array, n_groups: int, y: Array, weight: Array | None, n_classes: int) -> Array:
    """Return float64 (n_groups, n_classes or 3) counts. `group` (int), `y` and `weight` have shape (n_rows,)."""
    if n_classes:
        return np.bincount(group * n_classes + y, weight, n_groups * n_classes).reshape(-1, n_classes).astype(float)
    weight = np.ones(len(y)) if weight is None else weight
    # Offsets from one of the group's own values keep the mean of equal values exact.
    anchor = np.zeros(n_groups)
    anchor[group] = y
    counts = np.zeros((n_groups, 3))
    counts[:, WEIGHT] = np.bincount(group, weight, n_groups)
    shift = np.bincount(group, weight * (y - anchor[group]), n_groups)
    counts[:, MEAN] = anchor + shift / np.maximum(counts[:, WEIGHT], _TINY)
    counts[:, SQUARED_ERROR] = np.bincount(group, weight * (y - counts[group, MEAN]) ** 2, n_groups)
    return counts


def aggregate_subtrees(tree: TreeStructure, leaf_counts: Array) -> Array:
    """Return the counts of every node. `leaf_counts` has a row per node, which is zero for splits."""
    if not tree.schema.is_regression:
        return tree.sum_subtrees(leaf_counts)
    weight = leaf_counts[:, WEIGHT]
    anchor = leaf_counts[weight.argmax(), MEAN]
    shift = leaf_counts[:, MEAN] - anchor
    sums = tree.sum_subtrees(
        np.column_stack([weight, weight * shift, leaf_counts[:, SQUARED_ERROR] + weight * shift**2])
    )
    shift = sums[:, MEAN] / np.maximum(sums[:, WEIGHT], _TINY)
    squares = np.maximum(sums[:, SQUARED_ERROR] - sums[:, MEAN] * shift, 0)
    pooled = np.column_stack([sums[:, WEIGHT], anchor + shift, squares])
    return np.where(tree.is_leaf[:, None], leaf_counts, pooled)


def compute_impurity(class_counts: Array, *, use_entropy: bool) -> Array:
    """Return the entropy in bits, or the Gini impurity, of each row of `class_counts`, times its total weight."""
    weight = np.maximum(class_counts.sum(axis=1, keepdims=True), _TINY)
    fractions = np.where(class_counts > 0, class_counts / weight, 1)
    return (class_counts * (-np.log2(fractions) if use_entropy else 1 - fractions)).sum(axis=1) + 0.0


def merge_counts(counts: Array, group: Array, n_groups: int, *, is_regression: bool) -> Array:
    """Merge the rows of `counts` that have the same index in `group`."""
    if not is_regression:
        return np.column_stack([np.bincount(group, column, n_groups) for column in counts.T]).astype(float)
    has_weight = counts[:, WEIGHT] > 0
    counts = counts[has_weight]
    group = group[has_weight]
    merged = aggregate_targets(group, n_groups, counts[:, MEAN], counts[:, WEIGHT], 0)
    merged[:, SQUARED_ERROR] += np.bincount(group, counts[:, SQUARED_ERROR], n_groups)
    return merged
