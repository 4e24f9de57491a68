"""Vectorized scoring of a tree ensemble.

Each input is first encoded as small integers in lanes, which are arrays with one entry per row. Every split then
becomes a predicate of the form `lane & mask > limit`:

- A numeric input has two lanes with its bin among the thresholds. Missing is the lowest bin in one, the highest in
  the other.
- A category sets one bit in one of its feature's lanes, so a mask holds the categories that take one branch.

In a small tree, each predicate is applied to a whole block of rows, which compiles to branchless vector instructions.
In a large tree only the first predicates are, and each row then traverses the rest.

A symmetric tree, as CatBoost grows, has one split per level. Each predicate then toggles a bit of the leaf index.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from treegen.jit.decorators import jit_inline, jit_kernel, jit_subroutine, uint
from treegen.jit.intrinsics import load_double
from treegen.jit.threads import get_thread_count, run_parallel
from treegen.model.ensemble import Ensemble
from treegen.model.structure import Array, compute_offsets
from treegen.model.tree import Tree

_BLOCK_SIZE = 512  # The number of rows in each vectorized pass.
_ROWS_PER_TASK = 8 * _BLOCK_SIZE
_MAX_VECTORIZED_PREDICATES = 400  # In a tree with more predicates than this, per-row traversal is faster.
_VECTORIZED_PREFIX_LENGTH = 127  # The number of predicates that are still vectorized in such a tree.
_MAX_ROWWISE_ROWS = 16  # Up to this many rows are scored one at a time.
_LANE_BITS = 16  # The number of categories per lane.
_MISSING_BIT = 0
_FIRST_CATEGORY_BIT = 2  # Bit 1 is for an unseen category, whose code is -1.

_INPUT_DTYPE = np.dtype([(name, "i8") for name in ("lane", "n_lanes", "first_edge", "n_edges")])
_TREE_FIELDS = "first_predicate", "n_predicates", "first_value", "n_leaves", "first_score", "n_scores", "initial_node"
_TREE_DTYPE = np.dtype([(name, "i8") for name in _TREE_FIELDS])
_NOT_SYMMETRIC = -1  # As `initial_node`. In a symmetric tree, that is the leaf for which no predicate is true.
_PREDICATE_DTYPE = np.dtype([(name, "u4") for name in ("lane", "mask", "limit", "if_false", "if_true")])


class PackedEnsemble(NamedTuple):
    """Within a tree, node indices count the predicates and then the leaves. A predicate leads only to higher ones."""

    inputs: Array  # _INPUT_DTYPE (n_inputs,). A categorical input has no edges.
    edges: Array  # float64: each numeric input's thresholds in ascending order, followed by infinity.
    trees: Array  # _TREE_DTYPE (n_trees,)
    predicates: Array  # _PREDICATE_DTYPE, concatenated over trees.
    leaf_values: Array  # float64, ordered by tree, then score, then leaf.
    base_scores: Array  # float64 (n_scores,)


class _BlockBuffers(NamedTuple):
    lanes: Array  # uint16 or uint32 (n_lanes, _BLOCK_SIZE). Every buffer has one column per row of the block.
    node_indices: Array  # The node of each row in the current tree.
    input_values: Array
    positions: Array
    scores: Array


class EnsembleScorer:
    def __init__(self, model: Ensemble) -> None:
        self._input_indices = model.input_indices
        self.packed = _pack_ensemble(model)
        self.input_names = [feature.name for feature in model.inputs]
        self.has_only_numeric_inputs = all(feature.kind == "number" for feature in model.inputs)
        self.n_lanes = int(self.packed.inputs["n_lanes"].sum())
        n_nodes = self.packed.trees["n_predicates"] + self.packed.trees["n_leaves"]
        max_index = max(self.packed.inputs["n_edges"].max(initial=0) + 1, n_nodes.max(initial=0))
        self._lane_dtype = np.uint16 if max_index < 2**16 else np.uint32  # Narrow lanes put more rows in a vector.

    def score_rows(self, columns: Mapping[int, Array], n_rows: int) -> Array:
        """Return float64 (n_rows, n_scores) scores. `columns` holds float64 (n_rows,) inputs by feature index."""
        scores = np.empty((n_rows, len(self.packed.base_scores)))
        if n_rows <= _MAX_ROWWISE_ROWS:
            for row in range(n_rows):
                scores[row] = self.score_row([columns[index][row] for index in self._input_indices])
            return scores
        assert all(columns[index].dtype == np.float64 for index in self._input_indices)
        addresses = [(columns[index].ctypes.data, columns[index].strides[0]) for index in self._input_indices]
        pointers = np.array(addresses, np.int64).reshape(-1, 2)

        def score_chunk(first: int, worker: int) -> None:
            buffers = _BlockBuffers(
                lanes=np.empty((self.n_lanes, _BLOCK_SIZE), self._lane_dtype),
                node_indices=np.empty(_BLOCK_SIZE, self._lane_dtype),
                input_values=np.empty(_BLOCK_SIZE),
                positions=np.empty(_BLOCK_SIZE, np.uint64),
                scores=np.empty((scores.shape[1], _BLOCK_SIZE)),
            )
            _score_blocks(self.packed, pointers, first, scores[first : first + _ROWS_PER_TASK], buffers)

        run_parallel(score_chunk, range(0, n_rows, _ROWS_PER_TASK), get_thread_count())
        return scores

    def score_row(self, encoded: list[Any]) -> Array:
        """Return the scores of one row, whose `encoded` inputs are in the order of `model.inputs`."""
        scores = self.packed.base_scores.copy()
        inputs, edges, trees, predicates, values, _ = self.packed  # numba unboxes separate arrays faster than a tuple.
        scratch = np.zeros(2 * len(trees) + self.n_lanes, np.uint32)
        _score_row(inputs, edges, trees, predicates, values, np.array(encoded, float), scratch, scores)
        return scores


_scorer_cache: WeakKeyDictionary[Ensemble, EnsembleScorer] = WeakKeyDictionary()


def get_scorer(model: Ensemble) -> EnsembleScorer:
    if (scorer := _scorer_cache.get(model)) is None:
        scorer = _scorer_cache[model] = EnsembleScorer(model)
    return scorer


def _pack_ensemble(model: Ensemble) -> PackedEnsemble:
    feature = np.concatenate([np.arange(0), *(tree.feature for tree in model.trees)])
    threshold = np.concatenate([np.zeros(0), *(tree.threshold for tree in model.trees)])
    inputs = np.zeros(len(model.input_indices), _INPUT_DTYPE)
    edges = [np.zeros(0)]
    limit = np.zeros(len(feature), np.int64)  # The last bin that goes left. Bins count from 1.
    for slot, index in enumerate(model.input_indices):
        if model.schema.features[index].is_categorical:
            last_bit = _FIRST_CATEGORY_BIT + len(model.schema.features[index].categories) - 1
            inputs["n_lanes"][slot] = last_bit // _LANE_BITS + 1
        else:
            nodes = np.flatnonzero(feature == index)
            edges.append(np.union1d(threshold[nodes], [np.inf]))
            limit[nodes] = np.searchsorted(edges[-1], threshold[nodes]) + 1
            inputs["n_lanes"][slot] = 2
            inputs["n_edges"][slot] = len(edges[-1])
    inputs["lane"] = compute_offsets(inputs["n_lanes"])
    inputs["first_edge"] = compute_offsets(inputs["n_edges"])
    first_lane = np.zeros(len(model.schema.features) + 1, np.int64)
    first_lane[model.input_indices] = inputs["lane"]

    trees = np.zeros(len(model.trees), _TREE_DTYPE)
    predicates = [np.zeros(0, _PREDICATE_DTYPE)]
    values = [np.zeros(0)]
    first_node = 0
    for index, tree in enumerate(model.trees):
        limits = limit[first_node : first_node + tree.n_nodes]
        packed = _pack_symmetric_tree(tree, first_lane[tree.feature], limits)
        if packed is None:
            packed = _pack_predicates(tree, first_lane[tree.feature], limits), _NOT_SYMMETRIC
        predicates.append(packed[0])
        trees["initial_node"][index] = packed[1]
        values.append(tree.value[tree.is_leaf].T.ravel())
        first_node += tree.n_nodes
    trees["n_predicates"] = [len(part) for part in predicates[1:]]
    trees["n_leaves"] = [tree.n_leaves for tree in model.trees]
    trees["first_score"] = [tree.first_score for tree in model.trees]
    trees["n_scores"] = [tree.value.shape[1] for tree in model.trees]
    trees["first_predicate"] = compute_offsets(trees["n_predicates"])
    trees["first_value"] = compute_offsets(trees["n_leaves"] * trees["n_scores"])
    base_scores = np.array(model.transform.base, float)
    return PackedEnsemble(
        inputs, np.concatenate(edges), trees, np.concatenate(predicates), np.concatenate(values), base_scores
    )


def _pack_predicates(tree: Tree, first_lane: Array, limit: Array) -> Array:
    """Return one predicate per numeric split, and per categorical split a chain that ends at the unseen branch."""
    is_numeric = ~np.isnan(tree.threshold)
    chains = {node: _build_category_masks(tree, node) for node in np.flatnonzero(~tree.is_leaf & ~is_numeric).tolist()}
    counts = is_numeric.astype(np.int64)
    counts[list(chains)] = [len(masks) for masks in chains.values()]
    nodes = np.where(tree.is_leaf, counts.sum() + tree.is_leaf.cumsum() - 1, compute_offsets(counts))

    predicates = np.zeros(counts.sum(), _PREDICATE_DTYPE)
    indices = nodes[is_numeric]
    left = tree.first_child[is_numeric]
    predicates["lane"][indices] = first_lane[is_numeric] + tree.missing_branch[is_numeric]
    predicates["mask"][indices] = 2**32 - 1
    predicates["limit"][indices] = limit[is_numeric]
    predicates["if_false"][indices] = nodes[left]
    predicates["if_true"][indices] = nodes[left + 1]
    for node, masks in chains.items():
        children = nodes[tree.get_children(node)]
        for i, ((lane, branch), mask) in enumerate(masks.items(), nodes[node]):
            predicates[i] = first_lane[node] + lane, mask, 0, i + 1, children[branch]
        predicates["if_false"][i] = children[tree.unseen_branch[node]]
    return predicates


def _pack_symmetric_tree(tree: Tree, first_lane: Array, limit: Array) -> tuple[Array, int] | None:
    """Return predicates whose `if_true` is the bit that they toggle, and the initial leaf, if `tree` is symmetric."""
    depth = tree.n_leaves.bit_length() - 1
    n_splits = 2**depth - 1
    if depth < 2 or tree.n_nodes != 2 * n_splits + 1 or (tree.n_children[:n_splits] != 2).any():
        return None
    level_starts = 2 ** np.arange(depth) - 1
    first_nodes = level_starts.repeat(level_starts + 1)
    for field in (tree.feature, limit, tree.missing_branch, tree.unseen_branch, tree.n_categories):
        if (field[:n_splits] != field[first_nodes]).any():
            return None
    predicates = []
    initial_leaf = 0
    for level, node in enumerate(level_starts.tolist()):
        bit = 1 << (depth - 1 - level)
        if not np.isnan(tree.threshold[node]):
            predicates.append((first_lane[node] + tree.missing_branch[node], 2**32 - 1, limit[node], 0, bit))
            continue
        start = tree.category_offsets[node]
        for field in (tree.category_codes, tree.category_branches):
            by_node = field[start : start + (node + 1) * tree.n_categories[node]].reshape(node + 1, -1)
            if (by_node != by_node[0]).any():
                return None
        initial_leaf += bit * int(tree.unseen_branch[node])
        masks = _build_category_masks(tree, node)
        predicates += [(first_lane[node] + lane, mask, 0, 0, bit) for (lane, _), mask in masks.items()]
    return np.array(predicates, _PREDICATE_DTYPE), initial_leaf


def _build_category_masks(tree: Tree, node: int) -> dict[tuple[int, int], int]:
    """Return masks by (lane, branch) for the bits that do not take the unseen branch. There is always at least one."""
    branches = {_FIRST_CATEGORY_BIT + code: branch for code, branch in tree.get_split_categories(node).items()}
    branches[_MISSING_BIT] = int(tree.missing_branch[node])
    masks: dict[tuple[int, int], int] = {}
    for bit, branch in branches.items():
        if branch != tree.unseen_branch[node]:
            masks[bit // _LANE_BITS, branch] = masks.get((bit // _LANE_BITS, branch), 0) | 1 << bit % _LANE_BITS
    return masks or {(0, 0): 0}


@jit_inline
def _get_category_bit(code: float) -> int:
    return _MISSING_BIT if code != code else int(code) + _FIRST_CATEGORY_BIT


@jit_inline
def _select_next_node(predicate: Any, lane_value: Any) -> Any:
    is_true = uint(lane_value & predicate.mask > predicate.limit)
    # Multiplying avoids a branch that could be mispredicted.
    return np.uint32(predicate.if_false + is_true * (predicate.if_true - predicate.if_false))


@jit_kernel
def _score_row(
    inputs: Array, edges: Array, trees: Array, predicates: Array, values: Array, row: Array, scratch: Array, out: Array
) -> None:
    """Add one row's leaf values to `out`. All trees advance one node per pass, so that memory latencies overlap."""
    nodes = scratch[: len(trees)]
    active = scratch[len(trees) : 2 * len(trees)]
    lanes = scratch[2 * len(trees) :]
    for slot in range(len(inputs)):
        spec = inputs[slot]
        value = row[slot]
        if spec.n_edges == 0:
            lanes[spec.lane + _get_category_bit(value) // _LANE_BITS] = 1 << _get_category_bit(value) % _LANE_BITS
        elif value != value:
            lanes[spec.lane + 1] = spec.n_edges + 1
        else:
            i = spec.first_edge
            remaining = spec.n_edges
            while remaining > 1:
                half = remaining >> 1
                i += half * (edges[uint(i + half - 1)] < value)
                remaining -= half
            lanes[spec.lane] = lanes[spec.lane + 1] = i - spec.first_edge + 1

    n_active: Any = 0
    for index in range(len(trees)):
        tree = trees[index]
        if tree.initial_node == _NOT_SYMMETRIC:
            active[uint(n_active)] = index
            n_active += tree.n_predicates > 0
            continue
        leaf = tree.initial_node
        for position in range(tree.first_predicate, tree.first_predicate + tree.n_predicates):
            predicate = predicates[uint(position)]
            leaf ^= np.int64(_select_next_node(predicate, lanes[predicate.lane]))
        nodes[index] = leaf + tree.n_predicates
    while n_active:
        n_remaining: Any = 0
        for i in range(n_active):
            index = active[i]
            predicate = predicates[uint(trees[index].first_predicate + nodes[index])]
            next_node = _select_next_node(predicate, lanes[predicate.lane])
            nodes[index] = next_node
            active[uint(n_remaining)] = index
            n_remaining += next_node < trees[index].n_predicates
        n_active = n_remaining
    for index in range(len(trees)):
        tree = trees[index]
        for offset in range(tree.n_scores):
            leaf = tree.first_value + offset * tree.n_leaves + nodes[index] - tree.n_predicates
            out[uint(tree.first_score + offset)] += values[uint(leaf)]


@jit_kernel
def _score_blocks(packed: PackedEnsemble, pointers: Array, start: int, scores: Array, buffers: _BlockBuffers) -> None:
    """Fill `scores` from row `start` on. `pointers` is int64 (n_inputs, 2): each column's address and stride."""
    for first in range(0, len(scores), _BLOCK_SIZE):
        n_rows = min(_BLOCK_SIZE, len(scores) - first)
        for slot in range(len(packed.inputs)):
            for row in range(_BLOCK_SIZE):  # A short block repeats its last row, so all loops have a fixed length.
                source = start + first + min(row, n_rows - 1)
                buffers.input_values[row] = load_double(pointers[slot, 0] + source * pointers[slot, 1])
            _fill_lanes(packed.inputs[slot], packed.edges, buffers)
        for score in range(len(packed.base_scores)):
            for row in range(_BLOCK_SIZE):
                buffers.scores[score, row] = packed.base_scores[score]
        for index in range(len(packed.trees)):
            tree = packed.trees[index]
            predicates = packed.predicates[tree.first_predicate : tree.first_predicate + tree.n_predicates]
            first_leaf = 0
            if tree.initial_node == _NOT_SYMMETRIC:
                first_leaf = tree.n_predicates
                _find_leaves(predicates, buffers)
            else:
                _find_symmetric_leaves(predicates, tree.initial_node, buffers)
            for offset in range(tree.n_scores):
                value_offset = tree.first_value + offset * tree.n_leaves - first_leaf
                sums = buffers.scores[tree.first_score + offset]
                for row in range(_BLOCK_SIZE):
                    sums[row] += packed.leaf_values[uint(value_offset + np.int64(buffers.node_indices[row]))]
        for row in range(n_rows):
            for score in range(len(packed.base_scores)):
                scores[first + row, score] = buffers.scores[score, row]


@jit_subroutine
def _fill_lanes(spec: Any, edges: Array, buffers: _BlockBuffers) -> None:
    values = buffers.input_values
    positions = buffers.positions
    if spec.n_edges == 0:
        for lane in range(spec.n_lanes):
            bits = buffers.lanes[spec.lane + lane]
            for row in range(_BLOCK_SIZE):
                bit = _get_category_bit(values[row]) - lane * _LANE_BITS
                bits[row] = 1 << bit if 0 <= bit < _LANE_BITS else 0
        return
    for row in range(_BLOCK_SIZE):
        positions[row] = 0
    remaining = spec.n_edges
    while remaining > 1:  # Binary search, one step at a time for all rows.
        half = remaining >> 1
        pivots = edges[spec.first_edge + half - 1 :]
        for row in range(_BLOCK_SIZE):
            positions[row] += uint(half) * uint(pivots[positions[row]] < values[row])  # Branchless.
        remaining -= half
    missing_low = buffers.lanes[spec.lane]
    missing_high = buffers.lanes[spec.lane + 1]
    missing_bin = uint(spec.n_edges + 1)
    for row in range(_BLOCK_SIZE):
        is_missing = values[row] != values[row]
        bin_index = positions[row] + uint(1)
        missing_low[row] = uint(0) if is_missing else bin_index
        missing_high[row] = missing_bin if is_missing else bin_index


@jit_subroutine
def _find_symmetric_leaves(predicates: Array, initial_leaf: int, buffers: _BlockBuffers) -> None:
    leaves = buffers.node_indices
    to_lane_type = leaves.dtype.type
    for row in range(_BLOCK_SIZE):
        leaves[row] = initial_leaf
    for index in range(len(predicates)):
        predicate = predicates[index]
        lane = buffers.lanes[predicate.lane]
        mask = to_lane_type(predicate.mask)
        limit = to_lane_type(predicate.limit)
        bit = to_lane_type(predicate.if_true)
        for row in range(_BLOCK_SIZE):
            leaves[row] = to_lane_type(leaves[row] ^ bit) if to_lane_type(lane[row] & mask) > limit else leaves[row]


@jit_subroutine
def _find_leaves(predicates: Array, buffers: _BlockBuffers) -> None:
    lanes = buffers.lanes
    nodes = buffers.node_indices
    active = buffers.positions
    to_lane_type = nodes.dtype.type
    for row in range(_BLOCK_SIZE):
        nodes[row] = 0
    n_vectorized = len(predicates) if len(predicates) <= _MAX_VECTORIZED_PREDICATES else _VECTORIZED_PREFIX_LENGTH
    for index in range(n_vectorized):
        predicate = predicates[index]
        lane = lanes[predicate.lane]
        node = to_lane_type(index)
        mask = to_lane_type(predicate.mask)
        limit = to_lane_type(predicate.limit)
        if_false = to_lane_type(predicate.if_false)
        if_true = to_lane_type(predicate.if_true)
        for row in range(_BLOCK_SIZE):
            next_node = if_true if to_lane_type(lane[row] & mask) > limit else if_false
            nodes[row] = next_node if nodes[row] == node else nodes[row]
    if n_vectorized == len(predicates):
        return

    n_active: Any = 0
    for row in range(_BLOCK_SIZE):
        active[uint(n_active)] = row
        n_active += nodes[row] < len(predicates)  # Branchless, to avoid mispredictions.
    while n_active:
        n_remaining: Any = 0
        for i in range(n_active):
            row = active[i]
            predicate = predicates[nodes[row]]
            next_node = _select_next_node(predicate, lanes[predicate.lane, row])
            nodes[row] = next_node
            active[uint(n_remaining)] = row
            n_remaining += next_node < len(predicates)
        n_active = n_remaining
