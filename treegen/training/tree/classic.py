"""ID3, C4.5 and CART: grow a greedy tree, then prune it."""

from dataclasses import replace

import numpy as np

from treegen.data.dataset import Dataset
from treegen.inference.tree_kernel import aggregate_node_targets, find_leaf_indices
from treegen.model.structure import LEAF, Array, expand_ranges
from treegen.options import TrainOptions
from treegen.training.config import TrainingConfig
from treegen.training.folds import RowGroups, find_row_groups, sort_rows_by_hash
from treegen.training.presets import PRESETS, build_config, resolve_pruning
from treegen.training.tree.grower import grow_trees, prune_best_first
from treegen.training.tree.grown_tree import GrownTree, TreeFit
from treegen.training.tree.ordinal import expand_ordinal_splits
from treegen.training.tree.pruning import pessimistic
from treegen.training.tree.pruning.selection import (
    PruningResult,
    select_by_validation,
    select_without_validation,
)
from treegen.training.tree.pruning.validation import choose_classic_plan, run_validation
from treegen.training.tree.splitter import InMemorySplitter, build_sorted_entries

_MIN_VALIDATION_ROWS = 50  # With fewer rows, the size that cross-validation selects is mostly noise.
_N_PASSES = 2
_MAX_CANDIDATE_BRANCHES = 16


def fit_classic(data: Dataset, options: TrainOptions) -> TreeFit:
    pruning = resolve_pruning(options)
    if pruning == "cv":
        data = sort_rows_by_hash(data)
    config = build_config(data, options)
    if pruning == "pessimistic":
        tree_fit = fit_pessimistic(config, data, options)
    elif pruning == "none":
        tree_fit = TreeFit(_grow_tree(config, data, options), "not pruned")
    else:
        result = _select_subtree(config, data, options)
        tree = result.tree
        tree_fit = TreeFit(tree, result.description, result.build_path_entries(tree), result.config.metric_name)
    if config.settings.fractional_rows:  # C4.5 trains with fractional rows, but a prediction follows a single path.
        tree_fit = tree_fit._replace(tree=choose_missing_branches(config, tree_fit.tree, data))
    return tree_fit


def fit_pessimistic(config: TrainingConfig, data: Dataset, options: TrainOptions) -> TreeFit:
    confidence = options.confidence or 0.25
    # max_leaves applies last, so that it is not spent on splits that pruning removes.
    tree = pessimistic.collapse_subtrees(config, _grow_tree(replace(config, max_leaves=None), data, options))
    tree = prune_best_first(config, pessimistic.prune_tree(config, tree, data, confidence))
    return TreeFit(tree, f"pruned pessimistically at confidence {confidence:g}")


def _grow_tree(config: TrainingConfig, data: Dataset, options: TrainOptions) -> GrownTree:
    (tree,) = grow_trees(config, InMemorySplitter(config, data))
    tree = expand_ordinal_splits(tree, data.schema)
    return pessimistic.collapse_subtrees(config, tree) if PRESETS[options.algorithm].collapse_subtrees else tree


def _select_subtree(config: TrainingConfig, data: Dataset, options: TrainOptions) -> PruningResult:
    if options.complexity is not None or not can_validate(data, row_groups := find_row_groups(data)):
        return select_without_validation(config, _grow_tree(config, data, options), options)
    entries = build_sorted_entries(data)
    validation = run_validation(config, data, entries, choose_classic_plan(data), row_groups, options.seed)
    return select_by_validation(config, validation, penalize_size=False)


def can_validate(data: Dataset, row_groups: RowGroups) -> bool:
    has_multiple_groups = row_groups.group_ids is None or bool(np.any(row_groups.group_ids))
    min_weight = _MIN_VALIDATION_ROWS * row_groups.duplicates_per_row
    return has_multiple_groups and data.n_rows > 1 and data.weights.sum() >= min_weight


def choose_missing_branches(config: TrainingConfig, tree: GrownTree, data: Dataset) -> GrownTree:
    """Route each split's missing values to the branch that best predicts those training rows, and recompute counts."""
    by_weight = np.lexsort((-tree.support.round(6), tree.parent))  # Siblings in descending order of weight.
    first_child = np.minimum(tree.first_child, tree.n_nodes - 1)
    heaviest = np.where(tree.feature == LEAF, 0, by_weight[first_child] - tree.first_child)
    tree = replace(tree, missing_branch=heaviest, unseen_branch=np.where(tree.n_categories > 0, heaviest, 0))
    missing_masks = {index: mask for index in tree.input_indices if (mask := np.isnan(data.columns[index])).any()}
    if missing_masks:
        rows = np.flatnonzero(np.logical_or.reduce(list(missing_masks.values())))
        is_missing = np.zeros((len(data.columns) + 1, len(rows)), bool)  # The extra last row is indexed by LEAF.
        for index, mask in missing_masks.items():
            is_missing[index] = mask[rows]
        for _ in range(_N_PASSES):
            nodes = find_leaf_indices(tree, data.columns, rows)
            for level in reversed(tree.depth_slices):
                nodes = np.where(nodes >= level.stop, tree.parent[nodes], nodes)
                in_level = (nodes >= level.start) & is_missing[tree.feature[nodes], np.arange(len(rows))]
                if in_level.any():
                    tree = _choose_branches(config, tree, data, rows[in_level], nodes[in_level], by_weight)
    return replace(tree, counts=aggregate_node_targets(tree, data))


def _choose_branches(
    config: TrainingConfig, tree: GrownTree, data: Dataset, rows: Array, nodes: Array, by_weight: Array
) -> GrownTree:
    n_branches = np.minimum(tree.n_children[nodes], _MAX_CANDIDATE_BRANCHES)
    children = by_weight[expand_ranges(tree.first_child[nodes], n_branches)]
    rows = rows.repeat(n_branches)
    leaves = find_leaf_indices(tree, data.columns, rows, children)
    y = data.y[rows]
    # Accuracy decides, and the probability of the true class breaks ties.
    row_scores = (tree.prediction[leaves] == y) + 1e-3 * tree.probabilities[leaves, y]
    scores = np.bincount(children, row_scores * data.weights[rows] * config.split_class_weight[y], tree.n_nodes)
    missing = tree.missing_branch.copy()
    for node in np.unique(nodes):
        siblings = by_weight[tree.first_child[node] :][: tree.n_children[node]]
        missing[node] = siblings[scores[siblings].round(9).argmax()] - tree.first_child[node]
    return replace(tree, missing_branch=missing)
