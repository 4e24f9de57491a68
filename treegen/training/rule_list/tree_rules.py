"""Writing the default tree as ordered rules, from which the search for a rule list starts.

In order, a rule needs no condition for a split whose other branch is already decided. With the smaller branch of each
split first, a tree of n leaves needs at most log2(n) conditions in a rule.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.model.schema import Feature, Schema
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.options import TrainOptions
from treegen.training.binned.binning import MISSING_BIN, ColumnBins
from treegen.training.binned.dataset import BinnedDataset
from treegen.training.binned.rules import BinnedCondition, BinnedRule, BinnedSample, add_condition
from treegen.training.folds import RowGroups
from treegen.training.presets import DEFAULT_NOISE
from treegen.training.tree.auto.fit import fit_prepared_rows
from treegen.training.tree.grown_tree import TreeFit
from treegen.utils.logging import collect_warnings, pause_progress

_MIN_NOISE = 0.01


class TreeRules(NamedTuple):
    rules: tuple[BinnedRule, ...]  # Without the default rule.
    tree_fit: TreeFit

    @property
    def noise(self) -> float:
        """The fraction of the root's loss that remains on held-out rows."""
        scores = [entry.validation_score for entry in self.tree_fit.pruning_path if entry.validation_score is not None]
        return float(np.clip(1 - max(scores), _MIN_NOISE, 1)) if scores else DEFAULT_NOISE


def fit_tree_rules(dataset: BinnedDataset, groups: RowGroups, options: TrainOptions, default_length: int) -> TreeRules:
    """Return the leaves of a default tree on the bins of `dataset`. `options` are those of the tree."""
    schema, columns = _encode_bins(dataset, dataset.codes)
    data = replace(dataset.data, schema=schema, columns=columns, y=dataset.y)
    with collect_warnings(propagate=False):
        tree_fit = fit_prepared_rows(data, options, groups, default_length)
    *rules, _ = _iter_ordered_rules(tree_fit.tree.to_tree(), 0, (), dataset.bins)
    return TreeRules(tuple(rules), tree_fit)


def find_event_leaves(
    dataset: BinnedDataset, options: TrainOptions, sample: BinnedSample
) -> list[tuple[BinnedRule, float]]:
    """Return the leaves of a default tree on `sample` with all their conditions, in descending event probability."""
    weight = None if (sample.weight == 1).all() else sample.weight
    data = Dataset(*_encode_bins(dataset, sample.codes), sample.target[:, 0].astype(np.int64), weight)
    with collect_warnings(propagate=False), pause_progress():
        tree = fit_prepared_rows(data, options, RowGroups(None)).tree.to_tree()
    leaves = []
    for leaf in tree.traversal.leaves:
        rule: BinnedRule = ()
        for node in tree.traversal.find_path(leaf):
            rule = add_condition(rule, _build_branch_condition(tree, node, dataset.bins))
        if len(rule):
            leaves.append((rule, tree.value.item(leaf, 1)))
    return sorted(leaves, key=lambda item: -item[1])


def _encode_bins(dataset: BinnedDataset, codes: Array) -> tuple[Schema, list[Array]]:
    """Return a schema and columns in which each value is the index of its bin."""
    features = []
    for column, bins in enumerate(dataset.bins):
        categories = () if bins.is_ordered else tuple(map(float, range(len(bins.is_occupied))))
        features.append(Feature(str(column), "number" if bins.is_ordered else "numeric-category", categories))
    columns = [np.where(column == MISSING_BIN, np.nan, column) for column in codes.T]
    return replace(dataset.data.schema, features=tuple(features)), columns


def _build_branch_condition(tree: Tree, node: int, bins: list[ColumnBins]) -> BinnedCondition:
    column = tree.traversal.feature[tree.traversal.parent[node]]
    is_occupied = bins[column].is_occupied
    mask = np.array([tree.traversal.condition[node].contains(code or math.nan) for code in range(len(is_occupied))])
    mask[MISSING_BIN] &= is_occupied[MISSING_BIN]
    return BinnedCondition(column, mask.tobytes())


def _iter_ordered_rules(tree: Tree, node: int, rule: BinnedRule, bins: list[ColumnBins]) -> Iterator[BinnedRule]:
    """Yield a rule for each leaf under `node`. `rule` has the conditions of the earlier branches above it."""
    n_leaves = tree.sum_subtrees(tree.is_leaf.astype(int))
    traversal = tree.traversal
    assert tree.statistics is not None
    support = tree.statistics.support
    while traversal.children[node]:
        first, node = sorted(traversal.children[node], key=lambda child: (n_leaves[child], support[child]))
        yield from _iter_ordered_rules(
            tree, first, add_condition(rule, _build_branch_condition(tree, first, bins)), bins
        )
    yield rule
