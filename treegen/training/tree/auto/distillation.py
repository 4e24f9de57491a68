"""Distillation for small regression datasets, where local search would fit noise: it runs on synthetic rows instead.

A random forest labels those rows, and only guides the choice of splits. The finished tree's thresholds, predictions
and counts all come from the real rows.
"""

from dataclasses import replace

import numpy as np

from treegen.data.dataset import Dataset
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.structure import Array
from treegen.training.config import TrainingConfig
from treegen.training.tree.grower import grow_trees
from treegen.training.tree.grown_tree import GrownTree
from treegen.training.tree.splitter import InMemorySplitter, SortedSample

_N_TREES = 64
_FEATURE_FRACTION = 0.5
_MIN_NODE_FRACTION = 1 / 42  # Rows are neighbors within a node of at least this fraction and _MIN_NODE_ROWS rows.
_MIN_NODE_ROWS = 17
_MIN_ROWS = 20
_MAX_OVERSAMPLING = 16
_MAX_CELLS = 400_000


class _RandomFeatureSplitter(InMemorySplitter):
    """Restricts each node to a random subset of the features that could split it."""

    rng: np.random.Generator

    def find_candidates(self, node_indices: Array, build_forest: object = None) -> Array:
        candidates = super().find_candidates(node_indices)
        keys = self.rng.random(candidates.shape) + (candidates["branches"] == 0)
        candidates["branches"][keys > np.sort(keys, axis=0)[int(np.ceil(len(candidates) * _FEATURE_FRACTION)) - 1]] = 0
        return candidates


def generate_distillation_data(
    config: TrainingConfig, data: Dataset, entries: Array, baseline_loss: float, rng: np.random.Generator
) -> Dataset | None:
    """Return real and synthetic rows labeled by a forest, or None if `data` is too large or the forest is no better."""
    n_rows = data.n_rows
    oversampling = min(_MAX_OVERSAMPLING, _MAX_CELLS // (n_rows * max(len(data.columns), 4)))
    if oversampling < 2 or n_rows < _MIN_ROWS or not data.columns:
        return None
    settings = config.settings._replace(cut_penalty=0.0, min_leaf=2.0)
    forest_config = TrainingConfig(data.schema, settings, config.class_weight)
    # Noisier data gets smaller bags, which makes the forest smoother.
    noise = baseline_loss / ((data.weights * (data.y - np.average(data.y, weights=data.weight)) ** 2).sum() or 1)
    bag_size = max(1, n_rows * np.clip(0.85 - noise, 0.3, 0.7))
    in_bag = rng.random((_N_TREES, n_rows)).argsort(axis=1) < bag_size
    bags = [SortedSample(np.flatnonzero(bag), entries) for bag in in_bag]
    splitter = _RandomFeatureSplitter(forest_config, data, bags)
    splitter.rng = rng
    trees = list(grow_trees(forest_config, splitter))
    leaves = [find_leaf_indices(tree, data.columns, n_rows) for tree in trees]
    predictions = np.array([tree.prediction[tree_leaves] for tree, tree_leaves in zip(trees, leaves, strict=True)])
    is_scored = ~in_bag.all(axis=0)
    out_of_bag = (predictions * ~in_bag).sum(axis=0)[is_scored] / (~in_bag).sum(axis=0)[is_scored]
    mean_error = np.average((out_of_bag - data.y[is_scored]) ** 2, weights=data.weights[is_scored])
    if mean_error * data.weights.sum() >= baseline_loss:
        return None

    # A synthetic row takes each column from one of two real rows that are neighbors in a tree of the forest.
    base_rows = np.array_split(rng.permutation(np.arange(oversampling * n_rows) % n_rows), _N_TREES)
    neighbor_rows = [_sample_neighbors(*arguments, rng) for arguments in zip(trees, leaves, base_rows, strict=True)]
    base, neighbors = (np.concatenate([np.arange(n_rows), *parts]) for parts in (base_rows, neighbor_rows))
    columns = [column[np.where(rng.random(len(base)) < 0.5, base, neighbors)] for column in data.columns]
    y = np.mean([tree.prediction[find_leaf_indices(tree, columns, len(base))] for tree in trees], axis=0)
    return replace(data, columns=columns, y=y, group=None, weight=None if data.weight is None else data.weight[base])


def _sample_neighbors(tree: GrownTree, leaves: Array, rows: Array, rng: np.random.Generator) -> Array:
    """Return a random neighbor for each of `rows`, from its deepest ancestor node that meets the minimum size."""
    ancestor = np.arange(tree.n_nodes)
    is_large = tree.support >= tree.support[0] * max(_MIN_NODE_FRACTION, _MIN_NODE_ROWS / len(leaves))
    for level in tree.depth_slices[1:]:
        ancestor[level] = np.where(is_large[level], ancestor[level], ancestor[tree.parent[level]])
    group = ancestor[leaves]
    members = np.argsort(group, kind="stable")
    sizes = np.bincount(group)
    return members[(sizes.cumsum() - sizes)[group[rows]] + rng.integers(0, sizes[group[rows]])]
