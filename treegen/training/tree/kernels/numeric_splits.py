"""Finding the best threshold of a numeric feature at each node, and the branch for its missing values."""

from typing import Any

import numpy as np

from treegen.jit.decorators import jit_inline, jit_inline_always, jit_kernel, uint
from treegen.model.structure import Array
from treegen.training.tree.kernels import records, scans
from treegen.training.tree.kernels.criteria import compute_entropy_term
from treegen.training.tree.kernels.entries import MISSING_RANK, get_class, get_rank, get_row, sum_weights
from treegen.training.tree.kernels.records import NodeLevel, RowWeights, ScanBuffers, SortedColumns, SplitSettings


@jit_kernel
def find_numeric_splits(
    columns: SortedColumns, level: NodeLevel, settings: SplitSettings, buffers: ScanBuffers, candidates: Array
) -> None:
    """Fill `candidates[feature, node]` for the numeric features."""
    for feature in range(len(columns.slots)):
        if columns.is_category[feature]:
            continue
        column = columns.entries[columns.slots[feature]]
        out = candidates[feature]
        # The case is passed as a constant, so that the compiler specializes the loop for each.
        if not settings.unweighted or level.totals.shape[1] > 2 or settings.poisson or settings.gamma:
            _find_column_splits(scans.GENERAL, column, level, settings, buffers, out)
        elif settings.regression:
            _find_column_splits(scans.REGRESSION, column, level, settings, buffers, out)
        elif settings.entropy:
            _find_column_splits(scans.BINARY_ENTROPY, column, level, settings, buffers, out)
        else:
            _find_column_splits(scans.BINARY_GINI, column, level, settings, buffers, out)


@jit_inline
def _find_column_splits(
    case: int, column: Array, level: NodeLevel, settings: SplitSettings, buffers: ScanBuffers, candidates: Array
) -> None:
    for index in range(len(level.nodes)):
        node = level.nodes[index]
        candidate = candidates[index]
        entries = column[uint(node.start) : uint(node.stop)]
        candidate.branches = 0
        if get_rank(entries[0]) != get_rank(entries[-1]):
            _find_best_threshold(case, entries, node, level.totals[index], level.rows, settings, buffers, candidate)


@jit_inline_always
def _find_best_threshold(
    case: int,
    entries: Array,
    node: Any,
    totals: Array,
    rows: RowWeights,
    settings: SplitSettings,
    buffers: ScanBuffers,
    candidate: Any,
) -> None:
    """Fill `candidate`. Missing entries sort last, and are tried on the right and then on the left."""
    n_known, missing_samples, missing_weight = _sum_missing(entries, rows, buffers.missing)
    min_leaf = settings.min_leaf
    if settings.scaled_min_leaf:
        min_leaf = max(min_leaf, min(0.1 * (node.n_samples - missing_samples) / len(totals), 25.0))
    min_leaf -= records.WEIGHT_TOLERANCE
    weight = node.split_weight
    if settings.fractional_rows:  # Only non-missing rows are scored.
        entries = entries[:n_known]
        weight -= missing_weight
        for k in range(len(totals)):  # With no missing rows, buffers.missing holds stale totals.
            buffers.non_missing[k] = totals[k] - (buffers.missing[k] if missing_weight else 0.0)
        totals = buffers.non_missing

    best_gain = -np.inf
    best_cut = 0
    missing_branch = 1
    n_cuts = 0
    for attempt in range(2 if n_known < len(entries) else 1):
        missing_left = attempt == 1  # With missing values on the right, the last cut is the split "is missing".
        scanned = entries[:n_known] if missing_left else entries
        left_samples = missing_samples if missing_left else 0.0
        first, last = _find_split_range(scanned, n_known, left_samples, min_leaf, rows, settings.unweighted)
        if first > last:
            continue
        scanned = scanned[: last + 1]
        left = buffers.missing if missing_left else buffers.zeros
        scan = scans.ScanInput(first, left, missing_weight if missing_left else 0.0, totals, weight, node.tolerance)
        gain, cut = scans.scan_thresholds(case, scanned, scan, rows, settings, buffers)
        if cut and gain > best_gain + node.tolerance:
            best_gain = gain
            best_cut = cut
            missing_branch = 0 if missing_left else 1
        if settings.mdl_correction or settings.cut_penalty > 0:
            n_cuts += _count_thresholds(scanned[first - 1 :])
    if not best_cut:
        return
    if settings.cut_penalty > 0:
        best_gain -= settings.cut_penalty * node.gain_per_bit * np.log2(n_cuts)
    elif settings.mdl_correction and settings.entropy:
        best_gain -= np.log2(n_cuts)
        if best_gain <= node.tolerance:
            return

    candidate.gain = best_gain
    candidate.branches = 2
    candidate.n_known = n_known
    candidate.cut = best_cut
    if missing_samples == 0:
        candidate.missing = records.NO_MISSING
    else:
        candidate.missing = records.ALL_BRANCHES if settings.fractional_rows else missing_branch
    if settings.gain_ratio:
        left_weight = missing_weight if missing_branch == 0 else 0.0
        left_weight += sum_weights(entries[:best_cut], rows.split_weight, settings.unweighted)
        node_weight = node.split_weight
        candidate.split_information = (
            compute_entropy_term(left_weight / node_weight)
            + compute_entropy_term((weight - left_weight) / node_weight)
            + compute_entropy_term((node_weight - weight) / node_weight)
        )


@jit_inline
def _sum_missing(entries: Array, rows: RowWeights, totals: Array) -> tuple[int, float, float]:
    """Sum missing entries into `totals`. Return the non-missing count, and the missing sample and split weights."""
    n_known = len(entries)
    n_samples = 0.0
    split_weight = 0.0
    if get_rank(entries[-1]) != MISSING_RANK:
        return n_known, n_samples, split_weight
    for k in range(len(totals)):
        totals[k] = 0.0
    while get_rank(entries[n_known - 1]) == MISSING_RANK:
        n_known -= 1
        row = get_row(entries[n_known])
        totals[get_class(entries[n_known])] += rows.contribution[row]
        n_samples += rows.sample_weight[row]
        split_weight += rows.split_weight[row]
    return n_known, n_samples, split_weight


@jit_inline
def _find_split_range(
    entries: Array, n_known: int, left_samples: float, min_leaf: float, rows: RowWeights, unweighted: bool
) -> tuple[int, int]:
    """Return the minimum and maximum number of entries on the left that give each side `min_leaf` samples."""
    if min_leaf <= 0:
        return 1, min(len(entries) - 1, n_known)
    if unweighted:
        min_count = int(np.ceil(min(min_leaf, len(entries) + left_samples)))
        return max(min_count - int(left_samples), 1), min(len(entries) - min_count, n_known)
    first = 0
    while first < n_known and (first == 0 or left_samples < min_leaf):
        left_samples += rows.sample_weight[get_row(entries[first])]
        first += 1
    if left_samples < min_leaf:
        return 1, 0
    last = len(entries)
    right_samples = 0.0
    while last > 0 and right_samples < min_leaf:
        last -= 1
        right_samples += rows.sample_weight[get_row(entries[last])]
    return first, min(last, n_known)


@jit_inline
def _count_thresholds(entries: Array) -> int:
    count = 0
    for i in range(len(entries) - 1):
        count += get_rank(entries[i]) != get_rank(entries[uint(i + 1)])
    return count
