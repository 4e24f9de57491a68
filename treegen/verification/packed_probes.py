"""Probes for a large ensemble, packed so that one row covers many trees.

A goal is a leaf to reach, or a trial: a value to try at a split. Each row starts as an unconstrained box in feature
space. It visits the trees in order, and narrows to every pending goal that it still intersects.
"""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from treegen.inference.predictor import Predictions
from treegen.jit.decorators import jit_inline, jit_kernel, jit_subroutine
from treegen.model.ensemble import Ensemble
from treegen.model.schema import UNSEEN, Feature
from treegen.model.structure import Array, compute_offsets
from treegen.model.tree import Tree

# The bit indices of a feature's flags: missing; any number or an unseen category; then one per known category.
_MISSING = 0
_PRESENT = 1
_FIRST_CATEGORY = 2
_MAX_FLAG_COUNT = 2_000_000_000  # Category trials times the categories of the widest column. Each flag is one bit.
_MAX_WITNESS_ATTEMPTS = 6
_BATCH_SIZE = 2_048

_NODE_DTYPE = np.dtype(
    [
        ("low", "f8"),  # The condition on the edge from the parent is low < value <= high.
        ("high", "f8"),
        ("feature", "i4"),  # The input position of the condition's feature. Its flags are in a separate array.
        ("parent", "i4"),
        ("first_child", "i4"),
        ("n_children", "i4"),
        ("first_trial", "i4"),  # The trials of a split are stored as nodes too.
        ("n_trials", "i4"),
        ("pending", "i4"),  # The number of uncovered goals in this subtree.
        ("output", "i4"),  # Leaves of one tree with the same value have the same ID.
        ("needs_witness", "i4"),  # For a trial: whether the wrong branch might give the same value.
    ],
    align=True,
)


class _ProbeBox(NamedTuple):
    bounds: Array  # float64 (n_inputs, 2): each feature's exclusive lower and inclusive upper bound.
    flags: Array  # uint64 (n_inputs, n_words)


class _UndoLog(NamedTuple):
    """The state that each narrowing step replaced."""

    feature: Array  # int64 (n_steps,)
    bounds: Array  # float64 (n_steps, 2)
    flags: Array  # uint64 (n_steps, n_words)


def generate_packed_probes(model: Ensemble, *, leaves_only: bool = False, max_rows: int | None = None) -> Predictions:
    """Return encoded rows that reach every reachable leaf, and try each split's threshold, categories and NaN."""
    if not model.input_indices:
        return Predictions(model, {}, 1)
    inputs = model.inputs
    n_words = (max(len(feature.categories) for feature in inputs) + _FIRST_CATEGORY + 63) // 64
    initial_flags = np.array([_pack_flags(_build_initial_flags(feature), n_words) for feature in inputs])
    stride = compute_category_stride(model)
    rng = np.random.default_rng(0)

    parts = []
    for tree in model.trees:
        trials = [] if leaves_only else _build_split_trials(tree, stride)
        parts.append(_build_search_nodes(tree, np.searchsorted(model.input_indices, tree.feature), n_words, trials))
    roots = compute_offsets(np.array([len(nodes) for nodes, _ in parts]))
    for (nodes, _), root in zip(parts, roots, strict=True):
        for link in ("parent", "first_child", "first_trial"):
            nodes[link] += root
        nodes["parent"][0] = -1
    nodes = np.concatenate([nodes for nodes, _ in parts], dtype=_NODE_DTYPE)
    flags = np.vstack([flags for _, flags in parts])

    n_steps = 3 * max(tree.depth for tree in model.trees) + 4  # The path to a split, and down two branches.
    undo_log = _UndoLog(np.zeros(n_steps, np.int64), np.zeros((n_steps, 2)), np.zeros((n_steps, n_words), np.uint64))
    cursors = np.zeros(n_steps, np.int64)
    rng_state = np.ones(1, np.uint64)
    batches: list[list[Array]] = []
    while nodes["pending"][roots].any() and (max_rows is None or len(batches) * _BATCH_SIZE < max_rows):
        bounds = np.tile([-np.inf, np.inf], (_BATCH_SIZE, len(inputs), 1))
        box_flags = np.tile(initial_flags, (_BATCH_SIZE, 1, 1))
        n_rows = _fill_boxes(nodes, flags, roots, bounds, box_flags, undo_log, cursors, rng_state)
        batches.append(
            [_sample_box_values(f, bounds[:n_rows, i], box_flags[:n_rows, i], rng) for i, f in enumerate(inputs)]
        )
    columns = [np.concatenate(pieces) for pieces in zip(*batches, strict=True)]
    if not leaves_only:
        columns = _append_infinity_rows(inputs, columns)
    return Predictions(model, dict(zip(model.input_indices, columns, strict=True)), len(columns[0]))


def compute_category_stride(model: Ensemble) -> int:
    """Return n, where the probes try every n-th category that the splits list. It exceeds 1 only to limit memory."""
    n_split_categories = sum(len(tree.category_codes) for tree in model.trees)
    max_categories = max((len(feature.categories) for feature in model.inputs), default=0)
    return n_split_categories * max_categories // _MAX_FLAG_COUNT + 1


def _build_initial_flags(feature: Feature) -> Array:
    flags = np.ones(_FIRST_CATEGORY + len(feature.categories), bool)
    flags[_PRESENT] = feature.kind != "boolean" or len(feature.categories) < 2
    return flags


def _pack_flags(flags: Array, n_words: int) -> Array:
    padded = np.zeros((*flags.shape[:-1], 64 * n_words), bool)
    padded[..., : flags.shape[-1]] = flags
    return np.packbits(padded, axis=-1, bitorder="little").view("<u8")


class _SplitTrials(NamedTuple):
    splits: Array
    flag: Array | int
    low: Array | float = -np.inf
    high: Array | float = np.inf


def _build_split_trials(tree: Tree, stride: int) -> list[_SplitTrials]:
    """Return the trials for the splits of `tree`, with every `stride`-th category that the splits list."""
    features = tree.schema.features
    splits = np.flatnonzero(~tree.is_leaf)
    numeric = np.flatnonzero(np.isfinite(tree.threshold))
    thresholds = tree.threshold[numeric]
    is_time = np.isin(tree.feature[numeric], [index for index in tree.input_indices if features[index].time_scale])

    def compute_adjacent(values: Array, direction: int) -> Array:
        return np.where(is_time, values + direction, np.nextafter(values, direction * np.inf))

    below = compute_adjacent(thresholds, -1)
    trials = [
        _SplitTrials(splits, _MISSING),
        _SplitTrials(numeric, _PRESENT, below, thresholds),
        _SplitTrials(numeric, _PRESENT, thresholds, compute_adjacent(thresholds, 1)),
        _SplitTrials(numeric, _PRESENT, compute_adjacent(below, -1), below),
    ]
    category_nodes = np.arange(tree.n_nodes).repeat(tree.n_categories)
    trials.append(_SplitTrials(category_nodes[::stride], _FIRST_CATEGORY + tree.category_codes[::stride]))
    for node in np.flatnonzero(~tree.is_leaf & np.isnan(tree.threshold)).tolist():
        branches = tree.get_split_categories(node)
        other_codes = (code for code in range(len(features[tree.feature[node]].categories)) if code not in branches)
        flags = [_PRESENT, *(_FIRST_CATEGORY + code for code in islice(other_codes, 1))]
        trials.append(_SplitTrials(np.full(len(flags), node), np.array(flags)))
    return trials


def _build_search_nodes(
    tree: Tree, input_positions: Array, n_words: int, trials: list[_SplitTrials]
) -> tuple[Array, Array]:
    """Return the nodes of `tree` followed by its trials, as _NODE_DTYPE (n,), and their flags, uint64 (n, n_words).

    `input_positions` is int (n_nodes,): the index of each split's feature among the model's inputs.
    """
    n_nodes = tree.n_nodes
    trial_arrays = [np.broadcast_arrays(*group) for group in [_SplitTrials(np.arange(0), 0), *trials]]
    splits, flag, low, high = (np.concatenate(parts) for parts in zip(*trial_arrays, strict=True))
    order = np.argsort(splits, kind="stable")
    nodes = np.zeros(n_nodes + len(order), _NODE_DTYPE)
    tree_nodes = nodes[:n_nodes]
    trial_nodes = nodes[n_nodes:]

    nodes["parent"] = np.concatenate([np.maximum(tree.parent, 0), splits[order]])
    nodes["feature"] = input_positions[nodes["parent"]]
    branch = np.arange(n_nodes) - tree.first_child[tree_nodes["parent"]]
    threshold = tree.threshold[tree_nodes["parent"]]
    is_numeric = ~np.isnan(threshold)
    tree_nodes["low"] = np.where(is_numeric & (branch == 1), threshold, -np.inf)
    tree_nodes["high"] = np.where(is_numeric & (branch == 0), threshold, np.inf)
    tree_nodes["first_child"] = tree.first_child
    tree_nodes["n_children"] = tree.n_children
    tree_nodes["n_trials"] = np.bincount(splits, minlength=n_nodes)
    tree_nodes["first_trial"] = n_nodes + compute_offsets(tree_nodes["n_trials"])
    tree_nodes["pending"] = tree.sum_subtrees(tree_nodes["n_trials"] + tree.is_leaf)
    outputs = tree.value if tree.class_indices is None else tree.class_indices[:, None]
    tree_nodes["output"] = np.unique(outputs @ np.sqrt(np.arange(2, 2 + outputs.shape[1])), return_inverse=True)[1]
    trial_nodes["low"] = low[order]
    trial_nodes["high"] = high[order]
    trial_nodes["pending"] = 1
    trial_nodes["needs_witness"] = len(np.unique(tree_nodes["output"][tree.is_leaf])) < tree.n_leaves

    flags = np.zeros((len(nodes), 64 * n_words), bool)
    flags[:n_nodes] = (is_numeric | (tree.unseen_branch[tree_nodes["parent"]] == branch))[:, None]
    flags[:n_nodes, _MISSING] = tree.missing_branch[tree_nodes["parent"]] == branch
    owners = np.arange(n_nodes).repeat(tree.n_categories)
    flags[tree.first_child[owners] + tree.unseen_branch[owners], _FIRST_CATEGORY + tree.category_codes] = False
    flags[tree.first_child[owners] + tree.category_branches, _FIRST_CATEGORY + tree.category_codes] = True
    flags[np.arange(n_nodes, len(nodes)), flag[order]] = True
    return nodes, _pack_flags(flags, n_words)


def _sample_box_values(feature: Feature, bounds: Array, words: Array, rng: np.random.Generator) -> Array:
    """Return an encoded value of `feature` in each box, float64 (n_boxes,), away from the bounds where possible."""
    flags = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little").astype(bool)
    if feature.is_categorical:
        is_allowed = flags[:, _FIRST_CATEGORY:]
        priorities = is_allowed * rng.integers(1, 256, is_allowed.shape, np.uint8)
        return np.where(priorities.any(axis=1), priorities.argmax(axis=1), np.where(flags[:, _PRESENT], UNSEEN, np.nan))
    low, high = bounds.T
    if feature.time_scale:
        values = np.where(low > -np.inf, low + 1, np.minimum(high, feature.time_scale.example_value))
    else:
        with np.errstate(invalid="ignore", over="ignore"):
            middle = low / 2 + high / 2
            values = np.where(low < middle, middle, high)
            values = np.where(np.isinf(high), low + np.maximum(1, np.abs(low) / 1024), values)
            values = np.where(np.isinf(low), high - np.maximum(1, np.abs(high) / 1024), values)
        values[np.isinf(low) & np.isinf(high)] = 0
    return np.where(flags[:, _PRESENT], values, np.nan)


def _append_infinity_rows(inputs: list[Feature], columns: list[Array]) -> list[Array]:
    """Append copies of the first row, with -inf and with inf in each numeric column."""
    numeric_positions = [position for position, feature in enumerate(inputs) if feature.kind == "number"]
    extra_rows = [np.full(2 * len(numeric_positions), column[0]) for column in columns]
    for index, position in enumerate(numeric_positions):
        extra_rows[position][2 * index : 2 * index + 2] = -np.inf, np.inf
    return [np.concatenate(parts) for parts in zip(columns, extra_rows, strict=True)]


@jit_kernel
def _fill_boxes(
    nodes: Array,
    flags: Array,
    roots: Array,
    bounds: Array,
    box_flags: Array,
    undo_log: _UndoLog,
    cursors: Array,
    rng_state: Array,
) -> int:
    """Narrow one box after another until no box or no pending goal is left. Return the number of boxes used."""
    for row in range(len(bounds)):
        box = _ProbeBox(bounds[row], box_flags[row])
        is_initial = True
        for root in roots:
            while nodes[root].pending and _cover_next_goal(
                nodes, flags, root, box, undo_log, cursors, rng_state, is_initial
            ):
                is_initial = False
        if is_initial:
            return row
    return len(bounds)


@jit_subroutine
def _cover_next_goal(
    nodes: Array,
    flags: Array,
    root: int,
    box: _ProbeBox,
    undo_log: _UndoLog,
    cursors: Array,
    rng_state: Array,
    is_initial: bool,
) -> bool:
    """Search a tree depth-first for a pending goal that `box` intersects. If there is one, `box` stays narrowed."""
    index = root
    depth = 0
    cursors[0] = 0
    while True:
        node = nodes[index]
        if node.n_children == 0 and (
            not node.needs_witness
            or _try_narrow_to_witness(nodes, flags, node.parent, box, undo_log, depth, rng_state)
            or is_initial
        ):
            _mark_covered(nodes, index)
            return True
        next_index = -1
        while next_index < 0 and cursors[depth] < node.n_children + node.n_trials:
            trial_index = cursors[depth] - node.n_children
            candidate = node.first_child + cursors[depth] if trial_index < 0 else node.first_trial + trial_index
            cursors[depth] += 1
            if nodes[candidate].pending and _can_narrow(box, nodes[candidate], flags[candidate]):
                next_index = candidate
        if next_index >= 0:
            _narrow_box(box, nodes[next_index], flags[next_index], undo_log, depth)
            index = next_index
            depth += 1
            cursors[depth] = 0
            continue
        if is_initial:  # A goal that even the unconstrained box misses is unreachable.
            _mark_covered(nodes, index)
        if depth == 0:
            return False
        index = node.parent
        depth -= 1
        _restore_box(box, undo_log, depth)


@jit_inline
def _mark_covered(nodes: Array, index: int) -> None:
    """Mark all goals at and below node `index` as covered."""
    count = nodes[index].pending
    while index >= 0:
        nodes[index].pending -= count
        index = nodes[index].parent


@jit_subroutine
def _try_narrow_to_witness(
    nodes: Array, flags: Array, split: int, box: _ProbeBox, undo_log: _UndoLog, depth: int, rng_state: Array
) -> bool:
    """Try to narrow `box` so that the first and last branches of `split` lead to different outputs."""
    for _ in range(_MAX_WITNESS_ATTEMPTS):
        end = depth
        first_output = 0
        outputs_differ = False
        for side in range(2):
            node = nodes[nodes[split].first_child + side * (nodes[split].n_children - 1)]
            while node.n_children:
                rng_state[0] = rng_state[0] * np.uint64(6364136223846793005) + np.uint64(1)  # Knuth's LCG.
                branch = np.int64(rng_state[0] >> np.uint64(40)) % node.n_children
                while not _can_narrow(box, nodes[node.first_child + branch], flags[node.first_child + branch]):
                    branch = (branch + 1) % node.n_children
                child = node.first_child + branch
                _narrow_box(box, nodes[child], flags[child], undo_log, end)
                node = nodes[child]
                end += 1
            if side == 0:
                first_output = node.output
            else:
                outputs_differ = node.output != first_output
        if outputs_differ:
            return True
        for step in range(end - 1, depth - 1, -1):
            _restore_box(box, undo_log, step)
    return False


@jit_inline
def _intersect_flag_word(box: _ProbeBox, node: Any, flags: Array, word: int) -> Any:
    intersection = box.flags[node.feature, word] & flags[word]
    if word == 0 and max(box.bounds[node.feature, 0], node.low) >= min(box.bounds[node.feature, 1], node.high):
        return intersection & ~np.uint64(1 << _PRESENT)
    return intersection


@jit_inline
def _can_narrow(box: _ProbeBox, node: Any, flags: Array) -> bool:
    intersection = np.uint64(0)
    for word in range(len(flags)):
        intersection |= _intersect_flag_word(box, node, flags, word)
    return intersection != 0


@jit_inline
def _narrow_box(box: _ProbeBox, node: Any, flags: Array, undo_log: _UndoLog, step: int) -> None:
    feature = undo_log.feature[step] = node.feature
    for word in range(len(flags)):
        undo_log.flags[step, word] = box.flags[feature, word]
        box.flags[feature, word] = _intersect_flag_word(box, node, flags, word)
    low = undo_log.bounds[step, 0] = box.bounds[feature, 0]
    high = undo_log.bounds[step, 1] = box.bounds[feature, 1]
    box.bounds[feature, 0] = max(low, node.low)
    box.bounds[feature, 1] = min(high, node.high)


@jit_inline
def _restore_box(box: _ProbeBox, undo_log: _UndoLog, step: int) -> None:
    feature = undo_log.feature[step]
    for word in range(box.flags.shape[1]):
        box.flags[feature, word] = undo_log.flags[step, word]
    box.bounds[feature, 0] = undo_log.bounds[step, 0]
    box.bounds[feature, 1] = undo_log.bounds[step, 1]
