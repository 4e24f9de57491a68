"""Assigning the rows of split nodes to their children, and stably partitioning the sorted columns to match.

Rows are reindexed at each level so that a node's rows are contiguous. Lookups of a row's weight or next index then stay
in the CPU cache, and a fractional row is simply several rows. Unweighted classification with binary splits needs
neither, so its rows keep their indices (see `RowMoves`).
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from treegen.jit.decorators import jit_inline, jit_kernel, uint
from treegen.jit.threads import get_thread_count, run_parallel
from treegen.model.counts import MEAN, SQUARED_ERROR, WEIGHT, aggregate_targets
from treegen.model.structure import Array, compute_offsets
from treegen.training.config import TrainingConfig
from treegen.training.tree.kernels import records
from treegen.training.tree.kernels.criteria import compute_class_purity
from treegen.training.tree.kernels.entries import (
    MIN_PARALLEL_ENTRIES,
    ROW_MASK,
    find_run_end,
    get_class,
    get_rank,
    get_row,
    sum_weights,
)
from treegen.training.tree.kernels.records import NodeLevel, RowMoves, RowWeights, SortedColumns, SplitSettings

_NODE_COST_IN_ROWS = 40  # Splitting a node takes as long as moving this many rows.


class _SplitOffsets(NamedTuple):
    """The number of parents, children, rows and split categories that precede a given parent."""

    parent: int
    child: int
    row: int
    category: int


class _RowTransfer(NamedTuple):
    parent_rows: RowWeights
    dataset_rows: Array
    y: Array  # Indexed by dataset row. Used only for regression.
    split_class_weight: Array
    moves: RowMoves


def build_root_level(config: TrainingConfig, lengths: Array, row_ids: Array, weights: Array, y: Array) -> NodeLevel:
    """Return root nodes with `lengths` rows each. The other arrays are (n_rows,), by row index."""
    nodes = np.zeros(len(lengths), records.NODE_DTYPE)
    n_classes = len(config.schema.classes)
    nodes["start"] = compute_offsets(lengths)
    nodes["stop"] = lengths.cumsum()
    if n_classes:
        counts = aggregate_targets(np.arange(len(lengths)).repeat(lengths), len(lengths), y, weights, n_classes)
        contribution = weights if config.settings.unweighted else weights * config.split_class_weight[y]
    else:
        counts = np.zeros((len(lengths), 3))
        contribution = y.astype(float)
    rows = build_row_weights(config, weights, contribution)
    level = _allocate_level(config, nodes, counts, rows, row_ids.astype(np.int32))
    _summarize_nodes(level, config.split_class_weight, config.settings, 0, len(nodes))
    return level


def build_row_weights(config: TrainingConfig, sample_weight: Array, contribution: Array) -> RowWeights:
    split_weight = sample_weight if config.settings.regression else contribution
    return RowWeights(sample_weight, split_weight, contribution)


def _allocate_level(config: TrainingConfig, nodes: Array, counts: Array, rows: RowWeights, row_ids: Array) -> NodeLevel:
    totals = np.empty((len(nodes), len(config.schema.classes) or 1))
    return NodeLevel(nodes, counts, totals, np.empty(len(nodes), bool), rows, row_ids)


def apply_splits(
    config: TrainingConfig,
    columns: SortedColumns,
    parents: NodeLevel,
    features: Array,
    candidates: Array,
    y: Array,
    moves: RowMoves,
) -> records.AppliedSplits:
    """Split `parents` by `candidates`, and record each row's destination in `moves`.

    `y` is the regression target, by dataset row. Fractional rows are created only while `moves` has capacity for them.
    """
    settings = config.settings
    lengths = parents.nodes["stop"] - parents.nodes["start"]
    if settings.fractional_rows:
        is_fractional = candidates["missing"] == records.ALL_BRANCHES
        extra_rows = np.where(is_fractional, (lengths - candidates["n_known"]) * (candidates["branches"] - 1), 0)
        if lengths.sum() + extra_rows.sum() <= len(moves.new_index):
            lengths += extra_rows
        else:
            candidates["missing"][is_fractional] = records.NO_MISSING  # Missing values take the heaviest branch.
    n_codes = np.where(columns.is_category[features], candidates["cut"], 0)
    # Different nodes share bytes of `moves.left_bits`, so only one thread may write it.
    spans = _compute_thread_spans(lengths, candidates["branches"], n_codes, allow_parallel=not len(moves.left_bits))
    _, end = spans[-1]
    # If all weights are 1, the children can reuse the parents' array.
    sample_weight = parents.rows.sample_weight if settings.unweighted else np.empty(end.row)
    contribution = sample_weight if settings.unweighted and not settings.regression else np.empty(end.row)
    row_ids = parents.dataset_rows if len(moves.left_bits) else np.empty(end.row, np.int32)
    nodes = np.zeros(end.child, records.NODE_DTYPE)
    counts = np.zeros((end.child, parents.counts.shape[1]))
    children = _allocate_level(config, nodes, counts, build_row_weights(config, sample_weight, contribution), row_ids)
    splits = np.zeros(len(candidates), records.SPLIT_DTYPE)
    applied = records.AppliedSplits(splits, np.empty((2, end.category), np.int64), children)
    transfer = _RowTransfer(parents.rows, parents.dataset_rows, y, config.split_class_weight, moves)
    moves.left_bits.fill(0)

    def apply_span(span: tuple[_SplitOffsets, _SplitOffsets], worker: int) -> None:
        start, stop = span
        _assign_rows(columns, parents.nodes, features, candidates, settings, transfer, applied, start, stop.parent)
        _summarize_nodes(children, config.split_class_weight, settings, start.child, stop.child)

    run_parallel(apply_span, spans, len(spans))
    return applied


def _compute_thread_spans(
    n_rows: Array, n_children: Array, n_categories: Array, *, allow_parallel: bool
) -> list[tuple[_SplitOffsets, _SplitOffsets]]:
    """Return each thread's start and stop offsets. The arrays hold the output sizes of each parent."""

    def compute_offsets(parent: int) -> _SplitOffsets:
        totals = (int(np.add.reduce(sizes[:parent])) for sizes in (n_children, n_rows, n_categories))
        return _SplitOffsets(parent, *totals)

    end = compute_offsets(len(n_rows))
    boundaries = []
    if allow_parallel and end.row + _NODE_COST_IN_ROWS * end.parent >= MIN_PARALLEL_ENTRIES:
        cost = np.cumsum(n_rows + _NODE_COST_IN_ROWS)
        n_threads = get_thread_count()
        boundaries = np.searchsorted(cost, np.arange(1, n_threads) * cost[-1] // n_threads, "right").tolist()
    return list(pairwise([_SplitOffsets(0, 0, 0, 0), *map(compute_offsets, boundaries), end]))


@jit_kernel
def _assign_rows(
    columns: SortedColumns,
    parents: Array,
    features: Array,
    candidates: Array,
    settings: SplitSettings,
    transfer: _RowTransfer,
    applied: records.AppliedSplits,
    first: _SplitOffsets,
    stop_parent: int,
) -> None:
    """Make two passes over each node's rows, in runs with the same branch: to size its children, then to fill them."""
    children = applied.children
    sample_weight = transfer.parent_rows.sample_weight
    first_child = first.child
    first_category = first.category
    end = first.row  # The row index at which the next child starts.
    for index in range(first.parent, stop_parent):
        feature = features[index]
        node = parents[index]
        candidate = candidates[index]
        split = applied.splits[index]
        entries = columns.entries[columns.slots[feature], node.start : node.stop]
        missing = entries[candidate.n_known :]
        siblings = children.nodes[first_child : first_child + candidate.branches]
        split.below = split.above = -1
        if columns.is_category[feature]:
            split.n_categories = candidate.cut
        else:
            split.below = transfer.dataset_rows[get_row(entries[candidate.cut - 1])]
            if candidate.cut < candidate.n_known:
                split.above = transfer.dataset_rows[get_row(entries[candidate.cut])]
        is_fractional = candidate.missing == records.ALL_BRANCHES
        tag_rows = is_fractional or len(siblings) > 2

        for is_fill_pass in range(2):
            start = 0
            for run in range(split.n_categories if split.n_categories else 2):
                branch = run
                stop = candidate.n_known if run else candidate.cut
                if split.n_categories:
                    branch = columns.category_branches[feature, node.start + run]
                    stop = find_run_end(entries, start)[0]
                    applied.split_categories[0, first_category + run] = get_rank(entries[start])
                    applied.split_categories[1, first_category + run] = branch
                if is_fill_pass:
                    _append_rows(entries[start:stop], first_child, branch, 1.0, tag_rows, settings, transfer, children)
                else:
                    siblings[branch].stop += stop - start
                    siblings[branch].n_samples += sum_weights(entries[start:stop], sample_weight, settings.unweighted)
                start = stop
            if not is_fill_pass:
                missing_samples = sum_weights(missing, sample_weight, settings.unweighted)
                end = _allocate_children(siblings, len(missing), missing_samples, candidate, split, end)

        if len(missing):
            known_samples = 0.0
            for child in siblings:
                known_samples += child.n_samples
            for branch in range(len(siblings)):
                if is_fractional or branch == split.missing:
                    fraction = siblings[branch].n_samples / known_samples if is_fractional else 1.0
                    _append_rows(missing, first_child, branch, fraction, tag_rows, settings, transfer, children)
        if is_fractional:
            for i in range(len(missing)):
                transfer.moves.new_index[get_row(missing[i])] = i - len(missing)
                transfer.moves.branch[get_row(missing[i])] = records.ALL_BRANCHES
        first_child += len(siblings)
        first_category += split.n_categories


@jit_inline
def _allocate_children(
    siblings: Array, n_missing: int, missing_samples: float, candidate: Any, split: Any, end: int
) -> int:
    """Choose the branches for unseen and missing values, lay the children out from row `end`, and return the new end.

    On entry, a child's `stop` is its number of non-missing rows. On return, it is the index of its next row.
    """
    max_samples = -1.0
    for branch in range(len(siblings)):
        n_samples = siblings[branch].n_samples
        if branch == candidate.missing:
            n_samples += missing_samples
        if siblings[branch].stop and n_samples > max_samples + records.WEIGHT_TOLERANCE:
            split.unseen = branch
            max_samples = n_samples
    split.missing = candidate.missing if candidate.missing >= 0 else split.unseen
    for branch in range(len(siblings)):
        length = siblings[branch].stop
        if candidate.missing == records.ALL_BRANCHES or branch == split.missing:
            length += n_missing
        siblings[branch].start = siblings[branch].stop = end
        end += length
    return end


@jit_inline
def _append_rows(
    run: Array,
    first_child: int,
    branch: int,
    fraction: float,
    tag_rows: bool,
    settings: SplitSettings,
    transfer: _RowTransfer,
    children: NodeLevel,
) -> None:
    """Append `run` to a child, with weights scaled by `fraction`. In regression, `contribution` temporarily holds y."""
    child = children.nodes[first_child + branch]
    counts = children.counts[first_child + branch]
    first = child.stop
    child.stop += len(run)
    dataset_rows = children.dataset_rows[first:]
    sample_weight = children.rows.sample_weight[first:]
    contribution = children.rows.contribution[first:]
    if len(transfer.moves.left_bits):
        if branch == 0:
            for i in range(len(run)):
                transfer.moves.left_bits[uint(get_row(run[i]) >> 3)] |= 1 << (run[i] & 7)
    else:
        for i in range(len(run)):
            transfer.moves.new_index[get_row(run[i])] = first + i
            dataset_rows[i] = transfer.dataset_rows[get_row(run[i])]
    if tag_rows:
        for i in range(len(run)):
            transfer.moves.branch[get_row(run[i])] = branch
    if not settings.unweighted:
        for i in range(len(run)):
            sample_weight[i] = fraction * transfer.parent_rows.sample_weight[get_row(run[i])]
    if settings.regression:
        for i in range(len(run)):
            contribution[i] = transfer.y[uint(dataset_rows[i])]
    elif settings.unweighted and len(counts) == 2:
        n_positives = 0
        for i in range(len(run)):
            n_positives += get_class(run[i])
        counts[0] += len(run) - n_positives
        counts[1] += n_positives
    else:
        for i in range(len(run)):
            counts[get_class(run[i])] += sample_weight[i]
            contribution[i] = sample_weight[i] * transfer.split_class_weight[get_class(run[i])]


@jit_kernel
def _summarize_nodes(level: NodeLevel, class_weight: Array, settings: SplitSettings, start: int, stop: int) -> None:
    for index in range(start, stop):
        node = level.nodes[index]
        counts = level.counts[index]
        totals = level.totals[index]
        if settings.regression:
            is_impure = _summarize_regression_node(node, level.rows, counts) > settings.min_error
            totals[0] = 0.0
            if is_impure and (settings.poisson or settings.gamma):
                totals[0] = _convert_to_deviance(node, level.rows, counts[MEAN], settings.poisson)
        else:
            is_impure = _summarize_classification_node(node, counts, class_weight, settings, totals)
        min_samples = max(settings.min_split, 2 * settings.min_leaf)
        level.is_splittable[index] = is_impure and node.n_samples >= min_samples - records.WEIGHT_TOLERANCE


@jit_inline
def _summarize_regression_node(node: Any, rows: RowWeights, counts: Array) -> float:
    """Replace each row's y by its contribution, and return the node's squared error."""
    sample_weight = rows.sample_weight[node.start : node.stop]
    y = rows.contribution[node.start : node.stop]
    anchor = y[0]  # Centering on one of the values keeps the mean of equal values exact.
    weight = shift = squared_error = 0.0
    for i in range(len(y)):
        weight += sample_weight[i]
        shift += sample_weight[i] * (y[i] - anchor)
    shift /= weight
    for i in range(len(y)):
        residual = y[i] - anchor - shift
        y[i] = sample_weight[i] * residual
        squared_error += y[i] * residual
    counts[WEIGHT] = weight
    counts[MEAN] = anchor + shift
    counts[SQUARED_ERROR] = squared_error
    node.n_samples = node.split_weight = weight
    node.tolerance = records.TIE_TOLERANCE * squared_error
    node.gain_per_bit = records.VARIANCES_PER_BIT * squared_error / weight
    return squared_error


@jit_inline
def _convert_to_deviance(node: Any, rows: RowWeights, mean: float, poisson: bool) -> float:
    """Put a summarized regression node in the units of a deviance, and return the total of its contributions."""
    total = 0.0
    for row in range(node.start, node.stop):
        rows.contribution[row] += rows.sample_weight[row] * mean
        total += rows.contribution[row]
    unit_variance = mean if poisson else mean * mean
    node.tolerance /= unit_variance
    node.gain_per_bit /= unit_variance
    return total


@jit_inline
def _summarize_classification_node(
    node: Any, counts: Array, class_weight: Array, settings: SplitSettings, totals: Array
) -> bool:
    """Fill `totals`, and return whether the node is impure enough to split."""
    node.n_samples = node.split_weight = max_total = squares = 0.0
    n_present = 0
    for k in range(len(counts)):
        totals[k] = counts[k] * class_weight[k]
        node.n_samples += counts[k]
        node.split_weight += totals[k]
        squares += totals[k] * totals[k]
        max_total = max(max_total, totals[k])
        n_present += counts[k] > 0
    node.tolerance = records.TIE_TOLERANCE * node.split_weight
    gini = 1 - squares / node.split_weight / node.split_weight
    node.gain_per_bit = 1.0 if settings.entropy else records.VARIANCES_PER_BIT * gini / max(n_present - 1, 1)
    if settings.min_error and node.split_weight - max_total <= settings.min_error:
        return False
    if settings.min_entropy and -compute_class_purity(totals, node.split_weight, np.bool_(1)) <= settings.min_entropy:
        return False
    return n_present > 1


@jit_kernel
def partition_columns(columns: SortedColumns, plan: records.PartitionPlan, spare_slot: Array, cursors: Array) -> None:
    """Stably partition each column's entries among the children, writing to the row `spare_slot[0]` of `entries`."""
    slots = columns.slots
    for feature in range(len(slots)):
        destination = columns.entries[spare_slot[0]]
        first_child = 0
        for index in range(len(plan.parents)):
            parent = plan.parents[index]
            candidate = plan.candidates[index]
            entries = columns.entries[slots[feature], parent.start : parent.stop]
            siblings = plan.children[first_child : first_child + candidate.branches]
            first_child += len(siblings)
            if len(siblings) == 2 and not (plan.is_splittable[first_child - 1] or plan.is_splittable[first_child - 2]):
                continue  # Leaves are never searched.
            if get_rank(entries[0]) == get_rank(entries[-1]):
                # A constant column cannot split these rows. The search detects that from the first and last entry.
                for child in siblings:
                    destination[child.start] = destination[child.stop - 1] = entries[0]
                continue
            if len(siblings) == 2 and candidate.missing != records.ALL_BRANCHES:
                _partition_binary(entries, plan.moves, siblings[0].start, siblings[1].start, destination)
                continue
            for branch in range(len(siblings)):
                cursors[branch] = siblings[branch].start
            for entry in entries:
                new_index = plan.moves.new_index[get_row(entry)]
                branch = plan.moves.branch[get_row(entry)]
                if branch != records.ALL_BRANCHES:
                    destination[cursors[branch]] = (entry & ~ROW_MASK) | new_index
                    cursors[branch] += 1
                    continue
                for branch in range(len(siblings)):
                    destination[cursors[branch]] = (entry & ~ROW_MASK) | (siblings[branch].stop + new_index)
                    cursors[branch] += 1
        slots[feature], spare_slot[0] = spare_slot[0], slots[feature]  # The column's old row becomes the spare.


@jit_inline
def _partition_binary(entries: Array, moves: RowMoves, left: int, middle: int, destination: Array) -> None:
    """Partition `entries` without branching, since the CPU would mispredict half of the branches."""
    right = middle
    if len(moves.left_bits):
        for i in range(len(entries)):
            entry = entries[i]
            goes_left = (moves.left_bits[get_row(entry) >> 3] >> (entry & 7)) & 1
            destination[uint(right + ((left - right) & -goes_left))] = entry
            left += goes_left
            right += 1 - goes_left
    else:
        for i in range(len(entries)):
            new_index = moves.new_index[get_row(entries[i])]
            goes_left = (new_index - middle) >> 63  # All ones, or zero.
            destination[uint(right + ((left - right) & goes_left))] = (entries[i] & ~ROW_MASK) | new_index
            left -= goes_left
            right += 1 + goes_left


@jit_kernel
def select_entries(sorted_entries: Array, new_indices: Array, entries: Array, start: int, count: int) -> None:
    """Copy the `count` rows with non-negative `new_indices` from `sorted_entries` to `entries`, from `start` on."""
    for feature in range(len(sorted_entries)):
        source = sorted_entries[feature]
        destination = entries[feature, start : start + count]
        n_filled = 0
        for i in range(len(source)):
            if n_filled == count:
                break
            new_index = int(new_indices[get_row(source[i])])
            destination[uint(n_filled)] = (source[i] & ~ROW_MASK) | new_index
            n_filled += new_index >= 0  # An excluded entry is overwritten by the next, which avoids a branch.
