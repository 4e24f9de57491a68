"""Compiled traversal of one tree for encoded rows."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from treegen.data.dataset import Dataset
from treegen.inference.rule_kernel import find_rule_leaves
from treegen.jit.decorators import jit_inline, jit_kernel, uint
from treegen.jit.intrinsics import load_double, prefetch
from treegen.jit.threads import get_thread_count, run_parallel
from treegen.model.counts import aggregate_subtrees, aggregate_targets
from treegen.model.rule_list import RuleList
from treegen.model.structure import LEAF, Array, TreeStructure

EncodedColumns = Sequence[Array] | Mapping[int, Array]

_BLOCK_SIZE = 256  # The number of rows that descend together, so that their memory latencies overlap.
_ROWS_PER_TASK = 1 << 16

_INDEX_FIELDS = ("column", "child", "missing", "unseen", "category_offset", "n_categories")
PACKED_NODE_DTYPE = np.dtype([("threshold", "f8"), *((name, "u4") for name in _INDEX_FIELDS)])
_packed_node_cache: WeakKeyDictionary[TreeStructure, Array] = WeakKeyDictionary()


def pack_nodes(tree: TreeStructure) -> Array:
    """Return PACKED_NODE_DTYPE (n_nodes,). A leaf is its own child, so traversal needs no special case for it."""
    if (packed := _packed_node_cache.get(tree)) is None:
        is_leaf = tree.feature == LEAF
        packed = np.zeros(tree.n_nodes, PACKED_NODE_DTYPE)
        packed["threshold"] = np.where(is_leaf, np.inf, tree.threshold)
        packed["column"] = np.where(is_leaf, max(tree.feature[0], 0), tree.feature)
        packed["child"] = np.where(is_leaf, np.arange(tree.n_nodes), tree.first_child)
        packed["missing"] = tree.missing_branch
        packed["unseen"] = tree.unseen_branch
        packed["category_offset"] = tree.category_offsets
        packed["n_categories"] = tree.n_categories
        _packed_node_cache[tree] = packed
    return packed


def get_column_pointers(tree: TreeStructure, columns: EncodedColumns) -> Array:
    """Return int64 (n_features, 2): the address and stride of each column used, so that kernels need no copy."""
    pointers = np.zeros((max(len(tree.schema.features), 1), 2), np.int64)
    for index in tree.input_indices:
        column = columns[index]
        assert column.dtype == np.float64
        pointers[index] = column.__array_interface__["data"][0], column.strides[0]
    return pointers


def find_leaf_indices(
    tree: TreeStructure, columns: EncodedColumns, rows: int | Array, start: Array | None = None
) -> Array:
    """Return int64 leaf indices. `rows` is a row count or row indices; `start` holds each row's initial node."""
    if isinstance(tree, RuleList):
        return find_rule_leaves(tree, columns, rows)
    n_rows = rows if isinstance(rows, int) else len(rows)
    nodes = np.zeros(n_rows, np.int64) if start is None else start.astype(np.int64)
    if tree.n_nodes == 1:
        return nodes
    packed = pack_nodes(tree)
    pointers = get_column_pointers(tree, columns)

    def route_chunk(first: int, worker: int) -> None:
        last = min(first + _ROWS_PER_TASK, n_rows)
        chunk = np.arange(first, last) if isinstance(rows, int) else rows[first:last]
        scratch = np.empty((2, _BLOCK_SIZE), np.int64)
        _traverse_rows(packed, tree.category_codes, tree.category_branches, pointers, chunk, nodes[first:last], scratch)

    run_parallel(route_chunk, range(0, n_rows, _ROWS_PER_TASK), get_thread_count())
    return nodes


def aggregate_node_targets(tree: TreeStructure, data: Dataset, rows: Array | None = None) -> Array:
    """Return the counts (see model/counts.py) of every node for `rows`, or for all rows."""
    leaves = find_leaf_indices(tree, data.columns, data.n_rows if rows is None else rows)
    selection = slice(None) if rows is None else rows
    weight = None if data.weight is None else data.weight[selection]
    leaf_counts = aggregate_targets(leaves, tree.n_nodes, data.y[selection], weight, len(tree.schema.classes))
    return aggregate_subtrees(tree, leaf_counts)


@jit_inline
def _compute_address(node: Any, pointers: Array, row: int) -> int:
    return pointers[node.column, 0] + row * pointers[node.column, 1]


@jit_inline
def load_feature_value(node: Any, pointers: Array, row: int) -> float:
    return load_double(_compute_address(node, pointers, row))


@jit_inline
def select_branch(node: Any, value: float, codes: Array, branches: Array) -> int:
    if node.threshold == node.threshold:
        return uint(node.missing) if value != value else uint(value > node.threshold)
    if value != value:
        return uint(node.missing)
    position = uint(node.category_offset)
    remaining = uint(node.n_categories)
    while remaining > 1:
        half = remaining >> uint(1)
        position = position + half if codes[position + half] <= value else position
        remaining -= half
    return uint(branches[position]) if remaining and codes[position] == value else uint(node.unseen)


@jit_kernel
def _traverse_rows(
    packed: Array, codes: Array, branches: Array, pointers: Array, rows: Array, nodes: Array, scratch: Array
) -> None:
    """Advance `nodes` to the leaves, one level per pass over a block, prefetching each row's next value."""
    active = scratch[0]
    addresses = scratch[1]
    for first in range(0, len(rows), _BLOCK_SIZE):
        n_active = min(_BLOCK_SIZE, len(rows) - first)
        for position in range(n_active):
            i = uint(first + position)
            active[position] = i
            addresses[position] = _compute_address(packed[uint(nodes[i])], pointers, rows[i])
        while n_active:
            n_remaining: Any = 0
            for position in range(n_active):
                i = uint(active[position])
                node = packed[uint(nodes[i])]
                branch = select_branch(node, load_double(addresses[position]), codes, branches)
                child = uint(node.child) + branch
                address = _compute_address(packed[child], pointers, rows[i])
                prefetch(address)
                nodes[i] = child
                active[uint(n_remaining)] = i
                addresses[uint(n_remaining)] = address
                n_remaining += packed[child].child != child  # Branchless, to avoid mispredictions.
            n_active = n_remaining
