"""Node statistics from grouped counts, which may be computed in memory or in a database."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.model.counts import SQUARED_ERROR, aggregate_subtrees, aggregate_targets, merge_counts
from treegen.model.ensemble import Ensemble
from treegen.model.structure import Array
from treegen.model.tree import NodeStatistics, Tree


class LeafCounts(NamedTuple):
    """Rows in groups that reach the same leaf in every tree. For one tree, a group is a leaf.

    A scorecard's rules overlap, so its points can be fitted only from groups, and not from each rule's own counts.
    """

    leaves: Array  # int (n_groups, n_trees): the group's leaf in each tree.
    counts: Array  # float64 (n_groups, n_classes or 3): the target statistics, as in model/counts.py.
    row_counts: Array  # (n_groups,): the unweighted number of rows.

    @property
    def n_rows(self) -> int:
        return int(self.row_counts.sum())


def group_by_leaves(
    model: Ensemble,
    get_leaves: Callable[[int], Array],
    y: Array,
    weight: Array,
    row_counts: Array | None = None,
    squared_errors: Array | None = None,
) -> LeafCounts:
    """Group rows by their leaf in every tree, and by their side of `model.settings.clip_bounds`.

    `get_leaves(tree_index)` returns int64 (n,). `y` holds class indices or numbers, and `weight` is float64 (n,).
    If an entry aggregates several rows, `row_counts` gives their number and `squared_errors` their error about `y`.
    """
    keys = np.zeros(len(y), np.int64)
    key_count = 3
    if bounds := model.settings.clip_bounds:
        keys += (y < bounds[0]) + 2 * (y > bounds[1])
    leaves_by_tree = []
    for index, tree in enumerate(model.trees):
        if key_count * tree.n_nodes >= 2**62:
            distinct_keys, keys = np.unique(keys, return_inverse=True)
            key_count = len(distinct_keys)
        leaves = get_leaves(index)
        leaves_by_tree.append(leaves.astype(np.min_scalar_type(tree.n_nodes)))
        keys = keys * tree.n_nodes + leaves
        key_count *= tree.n_nodes
    distinct_keys, group = np.unique(keys, return_inverse=True)
    group_count = len(distinct_keys)
    example_rows = np.zeros(group_count, np.int64)
    example_rows[group] = np.arange(len(y))
    group_leaves = np.zeros((group_count, len(model.trees)), np.int32, order="F")
    for index, leaves in enumerate(leaves_by_tree):
        group_leaves[:, index] = leaves[example_rows]

    counts = aggregate_targets(group, group_count, y, weight, len(model.schema.classes))
    if model.schema.is_regression and squared_errors is not None:
        counts[:, SQUARED_ERROR] += np.bincount(group, squared_errors, group_count)
    sizes = (weight > 0) * (1.0 if row_counts is None else row_counts)
    return LeafCounts(group_leaves, counts, np.bincount(group, sizes, group_count))


def merge_counts_by_rule(tree: Tree, counts: Array) -> Array:
    """Return the per-node `counts`, with each leaf's replaced by the total for its rule."""
    numbers, rule_indices = np.unique(tree.rule_numbers, return_inverse=True)
    if len(numbers) > tree.n_leaves:
        return counts
    merged = merge_counts(counts, rule_indices, len(numbers), is_regression=tree.schema.is_regression)
    return np.where(np.array(tree.rule_numbers)[:, None] > 0, merged[rule_indices], counts)


def compute_node_counts(tree: Tree, leaves: Array, counts: Array) -> Array:
    """Return the counts of every node, given each group's leaf, int (n_groups,), and its row of `counts`."""
    return aggregate_subtrees(tree, merge_counts(counts, leaves, tree.n_nodes, is_regression=tree.schema.is_regression))


def with_statistics(model: Ensemble, leaf_counts: LeafCounts) -> Ensemble:
    """Return `model` with the same outputs and the node statistics of `leaf_counts`."""
    trees = []
    for index, tree in enumerate(model.trees):
        counts = compute_node_counts(tree, leaf_counts.leaves[:, index], leaf_counts.counts)
        statistics = NodeStatistics.from_counts(counts, is_regression=model.schema.is_regression)
        trees.append(replace(tree, statistics=statistics, follows_majority=False))
    return replace(model, trees=tuple(trees)).with_metadata(rows=leaf_counts.n_rows)


def with_node_averages(tree: Tree, weight: Array) -> Tree:
    """Set each split's value to the mean of its leaves, weighted by `weight` (n_nodes,). Explanations use these."""
    weight = np.where(tree.is_leaf, weight / (weight.max() or 1), 0)
    weight = np.where(tree.is_leaf, np.maximum(weight, 1e-100), 0) / tree.n_leaves  # Avoids a zero total.
    averages = tree.sum_subtrees(tree.value * weight[:, None]) / tree.sum_subtrees(weight)[:, None]
    value = np.where(tree.is_leaf[:, None], tree.value, averages)
    if tree.class_indices is None:
        return replace(tree, value=value)
    return replace(tree, value=value, class_indices=np.where(tree.is_leaf, tree.class_indices, value.argmax(axis=1)))
