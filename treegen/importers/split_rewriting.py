"""Rewrites splits that a `Tree` cannot represent directly, and removes unreachable branches.

A library may route a range of values against the threshold, as LightGBM does with `zero_as_missing`. That requires
several splits, and copies of their subtrees.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen import limits
from treegen.errors import LimitError
from treegen.model.builder import TreeBuilder
from treegen.model.conditions import Interval
from treegen.model.structure import LEAF, Array
from treegen.model.tree import NodeStatistics, Tree

# The routing of one numeric split: ascending (inclusive upper bound, branch) pairs. The last bound is infinity.
BranchRuns = list[tuple[float, int]]


class _NodeInstance(NamedTuple):
    """One occurrence of a source node in the rewritten tree."""

    node: int
    intervals: dict[int, Interval]  # The values of each feature that can reach the node.
    is_copy: bool  # Only the original instance keeps the node's training statistics.


class _RewrittenSplit(NamedTuple):
    children: list[_NodeInstance]
    threshold: float = math.nan
    missing: int = 0
    unseen: int = 0
    branch_by_code: dict[int, int] | None = None


def route_as_missing(tree: Tree, nodes: Iterable[int], low: float, high: float) -> dict[int, BranchRuns]:
    """Return runs that send (`low`, `high`] down the missing branch of each of `nodes`, and keep its other values."""
    runs = {}
    for node in map(int, nodes):
        threshold = tree.threshold.item(node)
        runs[node] = [
            (upper, tree.missing_branch.item(node) if low < upper <= high else int(upper > threshold))
            for upper in sorted({threshold, low, high, math.inf})
        ]
    return runs


def rewrite_splits(
    trees: Iterable[Tree], build_overrides: Callable[[int, Tree], dict[int, BranchRuns]], cause: str
) -> list[Tree]:
    """Apply `build_overrides(index, tree)` to each tree. `cause` names their origin in the size limit error."""
    leaf_budget = limits.MAX_LEAVES
    results = []
    for index, tree in enumerate(trees):
        overrides = build_overrides(index, tree)
        if not overrides and not _has_unreachable_branch(tree):
            results.append(tree)
        elif rewritten := _SplitRewriter(tree, overrides).rewrite_tree(max(leaf_budget, 0) + tree.n_leaves):
            results.append(rewritten)
            leaf_budget -= rewritten.n_leaves - tree.n_leaves
        else:
            raise LimitError(f"Cannot import the model: {cause} would need over {limits.MAX_LEAVES:,} more leaves.")
    return results


def _has_unreachable_branch(tree: Tree) -> bool:
    if (tree.threshold == -np.inf).any() or ((tree.threshold == np.inf) & (tree.missing_branch == 0)).any():
        return True
    splits = np.flatnonzero(~tree.is_leaf)
    is_reachable = np.zeros(tree.n_nodes, bool)
    first = tree.first_child[splits]
    is_numeric = ~np.isnan(tree.threshold[splits])
    is_reachable[first + tree.missing_branch[splits]] = is_reachable[first + tree.unseen_branch[splits]] = True
    is_reachable[first[is_numeric]] = is_reachable[first[is_numeric] + 1] = True
    is_reachable[tree.first_child.repeat(tree.n_categories) + tree.category_branches] = True
    return not is_reachable[1:].all()


class _SplitRewriter:
    def __init__(self, tree: Tree, overrides: dict[int, BranchRuns]) -> None:
        self._tree = tree
        self._overrides = overrides
        self._feature = tree.feature.tolist()
        self._first_child = tree.first_child.tolist()
        self._threshold = tree.threshold.tolist()
        self._missing = tree.missing_branch.tolist()

    def rewrite_tree(self, max_leaves: int) -> Tree | None:
        instances = [_NodeInstance(0, {}, False)]
        splits = []
        for index, instance in enumerate(instances):  # Breadth-first: the list grows during iteration.
            split = self._rewrite_node(instance)
            while len(split.children) == 1:  # Replace the split with its only child.
                instances[index] = split.children[0]
                split = self._rewrite_node(instances[index])
            splits.append(split)
            instances += split.children
            if len(instances) > 2 * max_leaves:
                return None
        return self._build_tree(instances, splits)

    def _rewrite_node(self, instance: _NodeInstance) -> _RewrittenSplit:
        if self._feature[instance.node] == LEAF:
            return _RewrittenSplit([])
        if math.isnan(self._threshold[instance.node]):
            return self._rewrite_category_split(instance)
        return self._rewrite_numeric_split(instance)

    def _rewrite_category_split(self, instance: _NodeInstance) -> _RewrittenSplit:
        node = instance.node
        branch_by_code = self._tree.get_split_categories(node)
        missing = self._missing[node]
        unseen = int(self._tree.unseen_branch[node])
        reachable = sorted({missing, unseen, *branch_by_code.values()})
        children = [instance._replace(node=self._first_child[node] + branch) for branch in reachable]
        branch_by_code = {code: reachable.index(branch) for code, branch in branch_by_code.items()}
        return _RewrittenSplit(children, math.nan, reachable.index(missing), reachable.index(unseen), branch_by_code)

    def _rewrite_numeric_split(self, instance: _NodeInstance) -> _RewrittenSplit:
        """Split off the lowest run of values that share a branch. Repeat the node if several runs remain."""
        node = instance.node
        feature = self._feature[instance.node]
        interval = instance.intervals.get(feature, Interval())
        missing = self._missing[node]

        def make_child(branch: int, bounds: Interval, *, is_copy: bool = False) -> _NodeInstance:
            intervals = instance.intervals | {feature: bounds}
            return _NodeInstance(self._first_child[node] + branch, intervals, instance.is_copy or is_copy)

        runs = self._partition_interval(node, interval)
        if not runs:
            return _RewrittenSplit([make_child(missing, interval)])
        (threshold, branch), *rest = runs
        if not rest:
            if branch == missing or not interval.missing:
                return _RewrittenSplit([make_child(branch, interval)])
            missing_child = make_child(missing, Interval(math.inf, math.inf, True))
            return _RewrittenSplit([make_child(branch, interval._replace(missing=False)), missing_child], math.inf, 1)
        is_repeated = len(rest) > 1
        missing_left = branch == missing and not is_repeated
        low = Interval(interval.low, threshold, interval.missing and missing_left)
        high = Interval(threshold, interval.high, interval.missing and not missing_left)
        left = make_child(branch, low, is_copy=is_repeated)
        intervals = instance.intervals | {feature: high}
        right = instance._replace(intervals=intervals) if is_repeated else make_child(1 - branch, high)
        return _RewrittenSplit([left, right], threshold, 0 if missing_left else 1)

    def _partition_interval(self, node: int, interval: Interval) -> BranchRuns:
        """Return the runs of `node` that overlap `interval`, with no two adjacent ones on the same branch."""
        runs: BranchRuns = []
        lower = interval.low
        for bound, branch in self._overrides.get(node) or [(self._threshold[node], 0), (math.inf, 1)]:
            upper = min(bound, interval.high)
            if upper > lower:
                if runs and runs[-1][1] == branch:
                    runs.pop()
                runs.append((upper, branch))
                lower = upper
        return runs

    def _build_tree(self, instances: list[_NodeInstance], splits: list[_RewrittenSplit]) -> Tree:
        source = self._tree
        nodes = np.array([instance.node for instance in instances])
        builder = TreeBuilder(source.schema)
        for instance, split in zip(instances, splits, strict=True):
            if not split.children:
                builder.add_leaf()
                continue
            builder.add_split(
                self._feature[instance.node],
                split.threshold,
                n_children=len(split.children),
                missing_branch=split.missing,
                unseen_branch=split.unseen,
                branch_by_code=split.branch_by_code,
            )
        tree = replace(
            source,
            **builder.build_structure().get_structure_fields(),
            value=source.value[nodes],
            class_indices=None if source.class_indices is None else source.class_indices[nodes],
            explicit_rule_numbers=np.array(source.rule_numbers)[nodes],
        )
        if source.statistics is None:
            return tree
        is_copy = np.array([instance.is_copy for instance in instances])
        return replace(tree, statistics=_remap_statistics(source.statistics, nodes, is_copy))


def _remap_statistics(source: NodeStatistics, nodes: Array, is_copy: Array) -> NodeStatistics:
    statistics = source.take(nodes)
    statistics.support[is_copy] = 0
    if statistics.counts is not None:
        statistics.counts[is_copy] = 0
    if statistics.gain is not None:  # A gain counts once, however often its split is repeated.
        statistics.gain[:] /= np.bincount(nodes)[nodes]
    return statistics
