"""Estimating the outputs of a tree whose splits are fixed. Training and `refresh` both call this."""

from dataclasses import replace

import numpy as np

from treegen.data.dataset import Dataset
from treegen.data.outliers import clip_group_counts, is_outlier_pattern
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model import statistics
from treegen.model.counts import MEAN, WEIGHT
from treegen.model.ensemble import Ensemble
from treegen.model.statistics import LeafCounts, compute_node_counts, merge_counts_by_rule
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.training.config import smooth_class_totals
from treegen.training.presets import normalize_class_weights
from treegen.training.tree.pruning.pessimistic import count_fractional_rows


def group_dataset(model: Ensemble, data: Dataset) -> LeafCounts:
    """Return the rows of `data`, grouped by the leaves that they reach in `model`."""
    return statistics.group_by_leaves(
        model, lambda index: find_leaf_indices(model.trees[index], data.columns, data.n_rows), data.y, data.weights
    )


def refit_tree(model: Ensemble, groups: LeafCounts, data: Dataset | None = None) -> Tree:
    """Return `model.tree` with node values estimated from `groups` under `model.settings`, before any constraint.

    Locked rules and rules with no rows keep their values, and every leaf keeps its class. `data` holds the same rows
    ungrouped, which only the setting `fractional_rows` needs.
    """
    tree = model.tree
    if model.schema.is_regression:
        values, has_rows = _estimate_means(model, groups)
    else:
        values, has_rows = _estimate_probabilities(model, groups, data)
    is_locked = np.isin(tree.rule_numbers, model.settings.locked_rules)
    values = np.where((has_rows & ~is_locked)[:, None], values, tree.value)
    # A split with no rows takes the mean of its leaves, so that the result does not depend on its previous value.
    leaf_means = statistics.with_node_averages(replace(tree, value=values), np.ones(tree.n_nodes)).value
    values = np.where(has_rows[:, None], values, leaf_means)
    classes = None if tree.class_indices is None else np.where(tree.is_leaf, tree.class_indices, values.argmax(axis=1))
    return replace(tree, value=values, class_indices=classes)


def _estimate_means(model: Ensemble, groups: LeafCounts) -> tuple[Array, Array]:
    """Return each node's mean target, float64 (n_nodes, 1), and whether the node has rows."""
    tree = model.tree
    leaves = groups.leaves[:, 0]
    counts = merge_counts_by_rule(tree, compute_node_counts(tree, leaves, groups.counts))
    if bounds := model.settings.clip_bounds:
        clipped_groups, is_outlier = clip_group_counts(groups.counts, bounds)
        clipped_counts = merge_counts_by_rule(tree, compute_node_counts(tree, leaves, clipped_groups))
        outliers_at_leaves = np.bincount(leaves, groups.row_counts * is_outlier, tree.n_nodes)
        outlier_counts = tree.sum_by_rule(tree.sum_subtrees(outliers_at_leaves))
        row_counts = tree.sum_by_rule(tree.sum_subtrees(np.bincount(leaves, groups.row_counts, tree.n_nodes)))
        counts = np.where(is_outlier_pattern(outlier_counts, row_counts)[:, None], counts, clipped_counts)
    return counts[:, [MEAN]], counts[:, WEIGHT] > 0


def _estimate_probabilities(model: Ensemble, groups: LeafCounts, data: Dataset | None) -> tuple[Array, Array]:
    """Return each node's class probabilities, float64 (n_nodes, n_classes), and whether the node has rows."""
    tree = model.tree
    settings = model.settings
    if settings.fractional_rows and data is not None and model.is_tree:
        counts = count_fractional_rows(tree, data)
    else:
        counts = compute_node_counts(tree, groups.leaves[:, 0], groups.counts)
    class_weights = normalize_class_weights(settings.class_weights, counts[0])
    totals = merge_counts_by_rule(tree, smooth_class_totals(tree, counts * class_weights, settings.smoothing))
    weights = totals.sum(axis=1)
    has_rows = weights > 0
    return totals / np.where(has_rows, weights, 1)[:, None], has_rows
