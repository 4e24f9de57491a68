"""C4.5's pessimistic pruning, which scores a leaf by an upper bound on its error rate and needs no held-out rows."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.inference.tree_kernel import get_column_pointers, load_feature_value, pack_nodes, select_branch
from treegen.jit.decorators import jit_inline, jit_kernel, uint
from treegen.model.structure import LEAF, Array, TreeStructure
from treegen.training.config import TrainingConfig
from treegen.training.tree.grown_tree import GrownTree

_WeightedRows = tuple[Array, Array]  # Dataset row indices and their float64 weights.
_ERROR_MARGIN = 0.1 + 1e-6  # C4.5 prefers the simpler tree unless it has over 0.1 more estimated errors.


def collapse_subtrees(config: TrainingConfig, tree: GrownTree) -> GrownTree:
    """Collapse the subtrees that have no fewer training errors than a leaf. C4.5 does this even without pruning."""
    loss = config.compute_training_loss(tree.counts)
    return tree.prune_at(tree.sum_subtrees(loss * (tree.feature == LEAF)) >= loss - 1e-3)


def prune_tree(config: TrainingConfig, tree: GrownTree, data: Dataset, confidence: float) -> GrownTree:
    """Prune bottom-up: keep each subtree, collapse it to a leaf, or replace it with its largest branch."""
    fractional_rows = config.settings.fractional_rows
    estimator = _ErrorEstimator(tree, data, config.split_class_weight, confidence, fractional_rows=fractional_rows)
    links = estimator.links
    estimate = np.zeros(tree.n_nodes)
    all_rows = np.arange(data.n_rows), data.weights
    # Each entry is a position in the tree, its rows and, once its children are pushed, its largest child.
    stack: list[tuple[int, _WeightedRows, int | None]] = [(0, all_rows, None)]
    while stack:
        position, rows, largest_child = stack.pop()
        node = links.replacement[position]
        children = slice(links.first_child[node], links.first_child[node] + links.n_children[node])
        if largest_child is None and links.n_children[node]:
            largest_child, subtrees = estimator.partition_rows(position, rows)
            estimate[children] = estimator.leaf_errors[children]
            stack += [(position, rows, largest_child), *((child, child_rows, None) for child, child_rows in subtrees)]
            continue
        estimate[position] = leaf_errors = estimator.leaf_errors[position]
        if largest_child is None:
            continue
        subtree_errors = estimate[children].sum()
        has_subtree = links.n_children[links.replacement[largest_child]]
        raised_errors = estimator.estimate_errors(largest_child, rows) if has_subtree else leaf_errors
        if leaf_errors <= min(subtree_errors, raised_errors) + _ERROR_MARGIN:
            links.n_children[node] = 0
        elif raised_errors <= subtree_errors + _ERROR_MARGIN:
            links.replacement[position] = links.replacement[largest_child]
            stack.append((position, rows, None))
        else:
            estimate[position] = subtree_errors
    estimator.estimate_errors(0, all_rows)
    recounted = config.replace_counts(tree, estimator.counts)
    return recounted.extract_subtree(0, links.first_child, links.n_children, links.replacement)


def count_fractional_rows(tree: TreeStructure, data: Dataset) -> Array:
    """Return class counts, float64 (n_nodes, n_classes), with rows that lack a split's value divided among branches."""
    estimator = _ErrorEstimator(tree, data, np.ones(len(tree.schema.classes)), 0.25, fractional_rows=True)
    estimator.estimate_errors(0, (np.arange(data.n_rows), data.weights))
    return estimator.counts


class _TreeLinks(NamedTuple):
    first_child: Array
    n_children: Array
    replacement: Array  # int64 (n_nodes,): the node now at each position, which subtree raising changes.
    packed_nodes: Array
    category_codes: Array
    category_branches: Array


class _PruningData(NamedTuple):
    column_locations: Array  # From `get_column_pointers`.
    y: Array
    split_class_weight: Array
    fractional_rows: bool
    confidence: float
    z_score: float  # The standard normal quantile at 1 - confidence.


class _RoutingBuffers(NamedTuple):
    stack: Array  # int64 (n_nodes + 1, 4). A frame is a position, its start and stop in `rows`, and the depth left.
    rows: Array
    weights: Array
    branches: Array  # The branch that each row takes, or -1 for all of them.
    branch_weights: Array  # The weight of the non-missing rows in each branch of the latest split.

    @staticmethod
    def allocate(tree: TreeStructure, capacity: int) -> _RoutingBuffers:
        stack = np.empty((tree.n_nodes + 1, 4), np.int64)
        rows, branches = np.empty((2, capacity), np.int64)
        return _RoutingBuffers(stack, rows, np.empty(capacity), branches, np.empty(tree.n_children.max() + 1))


class _ErrorEstimator:
    """Routes rows to estimate a tree's errors. With `fractional_rows`, a missing value takes every branch."""

    def __init__(
        self, tree: TreeStructure, data: Dataset, class_weight: Array, confidence: float, *, fractional_rows: bool
    ) -> None:
        splits = pack_nodes(tree), tree.category_codes, tree.category_branches
        self.links = _TreeLinks(tree.first_child, tree.n_children.copy(), np.arange(tree.n_nodes), *splits)
        self.counts = np.zeros((tree.n_nodes, len(class_weight)))
        self.leaf_errors = np.zeros(tree.n_nodes)  # The estimated errors of each position as a leaf.
        z = NormalDist().inv_cdf(1 - confidence)
        pointers = get_column_pointers(tree, data.columns)
        self._data = _PruningData(pointers, data.y, class_weight, fractional_rows, confidence, z)
        self._tree = tree
        self._buffers = _RoutingBuffers.allocate(tree, 4 * data.n_rows)

    def estimate_errors(self, position: int, rows: _WeightedRows, depth: int = 2**62) -> float:
        """Return the estimated errors under `position`, down to `depth`. Fill `counts` and `leaf_errors`."""
        n_rows = len(rows[0])
        while True:
            buffers = self._buffers
            if n_rows <= len(buffers.rows):
                buffers.rows[:n_rows], buffers.weights[:n_rows] = rows
                buffers.stack[0] = position, 0, n_rows, depth
                errors = _estimate_subtree_errors(self.links, self._data, buffers, self.counts, self.leaf_errors)
                if errors >= 0:
                    return errors
            self._buffers = _RoutingBuffers.allocate(self._tree, 2 * len(buffers.rows))

    def partition_rows(self, position: int, rows: _WeightedRows) -> tuple[int, list[tuple[int, _WeightedRows]]]:
        """Return the largest child of `position`, and each non-leaf child with its rows."""
        self.estimate_errors(position, rows, depth=1)
        buffers = self._buffers
        frames = buffers.stack[: self.links.n_children[self.links.replacement[position]]].tolist()
        subtrees = [
            (child, (buffers.rows[start:stop].copy(), buffers.weights[start:stop].copy()))
            for child, start, stop, _ in frames
            if self.links.n_children[self.links.replacement[child]]
        ]
        return frames[buffers.branch_weights[: len(frames)].argmax()][0], subtrees


@jit_kernel
def _estimate_subtree_errors(
    links: _TreeLinks, data: _PruningData, buffers: _RoutingBuffers, counts: Array, leaf_errors: Array
) -> float:
    """Return the estimated errors under the single frame on the stack, or -1 if `buffers` is too small for the rows."""
    pointers, y, class_weight, fractional, confidence, z = data
    stack, rows, weights, branches, branch_weights = buffers
    stack_size = 1
    errors = 0.0
    while stack_size:
        stack_size -= 1
        node = links.replacement[stack[stack_size, 0]]
        start = uint(stack[stack_size, 1])
        stop = uint(stack[stack_size, 2])
        depth = stack[stack_size, 3]
        n_children = links.n_children[node]
        node_counts = counts[node]
        for k in range(len(node_counts)):
            node_counts[k] = 0.0
        for i in range(start, stop):
            node_counts[uint(y[uint(rows[i])])] += weights[i]
        total = max_total = 0.0
        for k in range(len(node_counts)):
            total += node_counts[k] * class_weight[k]
            max_total = max(max_total, node_counts[k] * class_weight[k])
        leaf_errors[stack[stack_size, 0]] = _compute_error_bound(total, total - max_total, confidence, z)
        if not (depth and n_children):
            errors += leaf_errors[stack[stack_size, 0]]
            continue

        packed_node = links.packed_nodes[node]
        frames = stack[stack_size : stack_size + n_children]
        n_missing = 0
        known_total = 0.0
        for branch in range(n_children):
            frames[branch, 2] = 0
            branch_weights[branch] = 0.0
        for i in range(start, stop):
            value = load_feature_value(packed_node, pointers, rows[i])
            if value != value and fractional:
                branches[i] = -1
                n_missing += 1
            else:
                branches[i] = taken = select_branch(packed_node, value, links.category_codes, links.category_branches)
                frames[taken, 2] += 1
                branch_weights[taken] += weights[i]
                known_total += weights[i]
        end = np.int64(stop)
        for branch in range(n_children):
            length = frames[branch, 2] + n_missing
            frames[branch, 0] = links.first_child[node] + branch
            frames[branch, 3] = depth - 1
            frames[branch, 1] = frames[branch, 2] = end
            end += length
        if end > len(rows):
            return -1.0
        for i in range(start, stop):
            if branches[i] >= 0:
                _append_row(frames[uint(branches[i])], rows[i], weights[i], rows, weights)
                continue
            for branch in range(n_children):
                fraction = branch_weights[branch] / known_total if known_total else 1 / n_children
                _append_row(frames[branch], rows[i], weights[i] * fraction, rows, weights)
        stack_size += n_children
    return errors


@jit_inline
def _append_row(frame: Array, row: int, weight: float, rows: Array, weights: Array) -> None:
    index = uint(frame[2])
    rows[index] = row
    weights[index] = weight
    frame[2] += 1


@jit_inline
def _compute_error_bound(n: float, errors: float, confidence: float, z: float) -> float:
    """Return `n` times the error rate's upper confidence limit: exact for 0 `errors`, else by normal approximation."""
    if n <= 0:
        return 0.0
    e = max(errors, 1.0)
    upper = max(n, e)
    if e + 0.5 < n:
        f = (e + 0.5) / n
        upper = n * (f + z * z / (2 * n) + z * math.sqrt(f / n - f * f / n + z * z / (4 * n * n))) / (1 + z * z / n)
    if errors >= 1:
        return upper
    zero_error_bound = n * (1 - confidence ** (1 / n))
    return zero_error_bound + errors * (upper - zero_error_bound)
