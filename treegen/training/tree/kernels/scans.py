"""Threshold scans over a node's sorted entries, one per criterion. Each is O(1) per row for any number of classes."""

from typing import Any, NamedTuple, cast

import numpy as np

from treegen.jit.decorators import jit_inline, jit_inline_always, uint
from treegen.jit.intrinsics import SCAN_BLOCK_SIZE, select_branchless
from treegen.model.structure import Array
from treegen.training.tree.kernels.criteria import (
    compute_deviance_purity,
    compute_deviance_split_purity,
    compute_n_log_n,
)
from treegen.training.tree.kernels.entries import count_block_positives, find_run_end, get_class, get_rank, get_row
from treegen.training.tree.kernels.records import RowWeights, ScanBuffers, SplitSettings

_MIN_RUN_LENGTH = 4  # With this many rows per distinct value, a scan advances by runs.


class ScanInput(NamedTuple):
    min_left_count: int  # The minimum number of entries on the left.
    left_totals: Array  # float64 (width,): the initial totals on the left.
    left_weight: float
    totals: Array  # float64 (width,): the totals of both sides.
    weight: float
    tolerance: float


ScanResult = tuple[float, int]  # The gain, and the number of entries on the left (0 if there is no cut).

# The first three cases are unweighted: regression, and two classes under each criterion.
# They are NumPy integers because numba would compile a specialization for each Python literal.
REGRESSION, BINARY_GINI, BINARY_ENTROPY, GENERAL = cast(list[int], np.arange(4))
_FALSE = np.False_
_TRUE = np.True_


@jit_inline_always
def scan_thresholds(
    case: int, entries: Array, scan: ScanInput, rows: RowWeights, settings: SplitSettings, buffers: ScanBuffers
) -> ScanResult:
    """Run the fastest scan for `case`. A node of at most one block has no blocks to skip."""
    if case == REGRESSION or (case == BINARY_GINI and len(entries) <= SCAN_BLOCK_SIZE):
        return _scan_variance(entries, scan, rows, regression=case == REGRESSION, unweighted=_TRUE)
    if case != GENERAL:
        if (get_rank(entries[-2]) - get_rank(entries[0])) * _MIN_RUN_LENGTH < len(entries):
            return _scan_runs(entries, scan, buffers.n_log_n_table, case == BINARY_ENTROPY)
        return _scan_two_classes(entries, scan, buffers.n_log_n_table, case == BINARY_ENTROPY)
    if settings.entropy and settings.unweighted:
        return _scan_unweighted_entropy(entries, scan, buffers)
    if settings.entropy:
        return _scan_weighted_entropy(entries, scan, rows, buffers)
    if settings.poisson or settings.gamma:
        return _scan_deviance(entries, scan, rows, settings.poisson)
    if settings.regression:
        return _scan_variance(entries, scan, rows, regression=_TRUE, unweighted=_FALSE)
    if len(scan.totals) == 2:
        return _scan_variance(entries, scan, rows, regression=_FALSE, unweighted=_FALSE)
    return _scan_gini(entries, scan, rows, settings, buffers)


@jit_inline
def _can_split_after(entries: Array, i: int, min_left: int) -> bool:
    return (i + 1 >= min_left) & (get_rank(entries[uint(i)]) != get_rank(entries[uint(i + 1)]))


@jit_inline
def _scan_variance(entries: Array, scan: ScanInput, rows: RowWeights, regression: Any, unweighted: Any) -> ScanResult:
    """Scan by squared error, or by Gini for two classes.

    The gain is d²·W / (WL·WR), doubled for two classes, where d is the left total minus its expected value. In a small
    node, a branch at each new best is often mispredicted, so the unweighted loop is branchless. It compares scores by
    their bit patterns, which is faster and gives the same order. With weights, branching is faster.
    """
    total = scan.left_totals[-1]
    left_weight = scan.left_weight
    mean = scan.totals[-1] / scan.weight
    scale = scan.weight * len(scan.totals)
    tolerance = scan.tolerance / scale
    bound = _to_bits(-1.0)
    cut = 0
    for i in range(len(entries) - 1):
        entry = entries[i]
        weight = 1.0 if unweighted else rows.split_weight[get_row(entry)]
        total += rows.contribution[get_row(entry)] if regression else weight * get_class(entry)
        left_weight += weight
        deviation = total - mean * left_weight
        denominator = left_weight * (scan.weight - left_weight)
        if unweighted:
            score = deviation * deviation / denominator
            can_split = _can_split_after(entries, i, scan.min_left_count)
            is_better = select_branchless(can_split, _to_bits(score), _to_bits(-1.0)) > bound
            bound = select_branchless(is_better, _to_bits(score + tolerance), bound)
            cut = select_branchless(is_better, i + 1, cut)
        elif (
            deviation * deviation > _from_bits(bound) * denominator
            and _can_split_after(entries, i, scan.min_left_count)
            and denominator > 0
        ):
            bound = _to_bits(deviation * deviation / denominator + tolerance)
            cut = i + 1
    return (_from_bits(bound) - tolerance) * scale, cut


@jit_inline
def _scan_deviance(entries: Array, scan: ScanInput, rows: RowWeights, poisson: bool) -> ScanResult:
    left = scan.left_totals[0]
    left_weight = scan.left_weight
    best = -np.inf
    cut = 0
    for i in range(len(entries) - 1):
        row = get_row(entries[i])
        left += rows.contribution[row]
        left_weight += rows.split_weight[row]
        if _can_split_after(entries, i, scan.min_left_count):
            purity = compute_deviance_split_purity(left, left_weight, scan.totals[0], scan.weight, poisson)
            if purity > best + scan.tolerance:
                best = purity
                cut = i + 1
    return best - compute_deviance_purity(scan.totals[0], scan.weight, poisson), cut


@jit_inline
def _to_bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))


@jit_inline
def _from_bits(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))


@jit_inline
def _scan_two_classes(entries: Array, scan: ScanInput, table: Array, entropy: Any) -> ScanResult:
    """Scan two unweighted classes, the most common case, skipping most rows a block at a time.

    The first pass scores the cuts between blocks. The second enters a block only if some order of its rows could beat
    the best of those. Purity is convex, so the most favorable order has all of one class first.
    """
    totals = (int(scan.totals[0]), int(scan.totals[1]))
    n_cuts = len(entries) - 1
    bound = -1e200
    zeros = int(scan.left_totals[0])
    ones = int(scan.left_totals[1])
    for stop in range(SCAN_BLOCK_SIZE, n_cuts + 1, SCAN_BLOCK_SIZE):
        new_ones = count_block_positives(entries, stop - SCAN_BLOCK_SIZE)
        zeros = zeros + SCAN_BLOCK_SIZE - new_ones
        ones += new_ones
        numerator, denominator = _compute_binary_purity(zeros, ones, totals, table, entropy)
        if _can_split_after(entries, stop - 1, scan.min_left_count):
            bound = max(bound, numerator / denominator - 4 * scan.tolerance)
    best = 0.0
    cut = 0
    zeros = int(scan.left_totals[0])
    ones = int(scan.left_totals[1])
    for start in range(0, n_cuts, SCAN_BLOCK_SIZE):
        stop = min(start + SCAN_BLOCK_SIZE, n_cuts)
        if stop - start == SCAN_BLOCK_SIZE:
            new_ones = count_block_positives(entries, start)
            end_zeros = zeros + SCAN_BLOCK_SIZE - new_ones
            end_ones = ones + new_ones
            can_improve = False
            if get_rank(entries[start]) != get_rank(entries[stop]):
                for corner in ((zeros, ones), (end_zeros, ones), (zeros, end_ones), (end_zeros, end_ones)):
                    numerator, denominator = _compute_binary_purity(corner[0], corner[1], totals, table, entropy)
                    can_improve |= numerator > bound * denominator
            if not can_improve:
                zeros = end_zeros
                ones = end_ones
                continue
        for i in range(start, stop):
            zeros = zeros + 1 - get_class(entries[uint(i)])
            ones += get_class(entries[uint(i)])
            numerator, denominator = _compute_binary_purity(zeros, ones, totals, table, entropy)
            if (numerator > bound * denominator) & _can_split_after(entries, i, scan.min_left_count):
                best = numerator / denominator
                cut = i + 1
                bound = best + scan.tolerance
    return best - _compute_binary_purity(0, 0, totals, table, entropy)[0], cut


@jit_inline
def _scan_runs(entries: Array, scan: ScanInput, table: Array, entropy: Any) -> ScanResult:
    """Scan two unweighted classes by runs of equal values, for columns with few distinct values."""
    totals = (int(scan.totals[0]), int(scan.totals[1]))
    zeros = int(scan.left_totals[0])
    ones = int(scan.left_totals[1])
    bound = -1e200
    best = 0.0
    cut = 0
    start = 0
    while get_rank(entries[uint(start)]) != get_rank(entries[-1]):
        stop, new_ones = find_run_end(entries, start)
        zeros = zeros + stop - start - new_ones
        ones += new_ones
        start = stop
        numerator, denominator = _compute_binary_purity(zeros, ones, totals, table, entropy)
        if numerator > bound * denominator and stop >= scan.min_left_count:
            best = numerator / denominator
            cut = stop
            bound = best + scan.tolerance
    return best - _compute_binary_purity(0, 0, totals, table, entropy)[0], cut


@jit_inline
def _compute_binary_purity(
    zeros: int, ones: int, totals: tuple[int, int], table: Array, entropy: Any
) -> tuple[float, float]:
    """Return the purity of a cut after `zeros` and `ones`, up to a constant, as a fraction because division is slow."""
    n_zeros, n_ones = totals
    n_left = zeros + ones
    n_right = n_zeros + n_ones - zeros - ones
    if entropy:
        terms = table[uint(zeros)] + table[uint(ones)] + table[uint(n_zeros - zeros)] + table[uint(n_ones - ones)]
        return terms - (table[uint(n_left)] + table[uint(n_right)]), 1.0
    deviation = float(ones * n_zeros - zeros * n_ones)
    return deviation * deviation, float(n_left * n_right) * (0.5 * (n_zeros + n_ones))


@jit_inline
def _scan_gini(
    entries: Array, scan: ScanInput, rows: RowWeights, settings: SplitSettings, buffers: ScanBuffers
) -> ScanResult:
    """Scan by Gini for three or more classes."""
    left = buffers.left
    left_weight = scan.left_weight
    totals = scan.totals
    left_terms = right_terms = node_terms = 0.0
    for k in range(len(left)):
        left[k] = scan.left_totals[k]
        left_terms += left[k] * left[k]
        right_terms += (totals[k] - left[k]) * (totals[k] - left[k])
        node_terms += totals[k] * totals[k]
    bound = -1.0
    best = 0.0
    cut = 0
    for i in range(len(entries) - 1):
        k = get_class(entries[i])
        contribution = 1.0 if settings.unweighted else rows.contribution[get_row(entries[i])]
        previous = left[k]
        left[k] = previous + contribution
        left_terms += contribution * (2 * previous + contribution)
        right_terms -= contribution * (2 * (totals[k] - previous) - contribution)
        left_weight += contribution
        right_weight = scan.weight - left_weight
        numerator = left_terms * right_weight + right_terms * left_weight
        denominator = left_weight * right_weight
        if numerator > bound * denominator and _can_split_after(entries, i, scan.min_left_count) and denominator > 0:
            best = numerator / denominator
            cut = i + 1
            bound = best + scan.tolerance
    return best - node_terms / scan.weight, cut


@jit_inline
def _scan_unweighted_entropy(entries: Array, scan: ScanInput, buffers: ScanBuffers) -> ScanResult:
    """Scan by entropy with integer totals, so that table lookups replace logarithms."""
    left = buffers.left_count
    right = buffers.right_count
    table = buffers.n_log_n_table
    terms = node_terms = 0.0
    for k in range(len(left)):
        left[k] = int(scan.left_totals[k])
        right[k] = int(scan.totals[k] - scan.left_totals[k])
        terms += table[left[k]] + table[right[k]]
        node_terms += table[left[k] + right[k]]
    n_left = int(scan.left_weight)
    n = int(scan.weight)
    bound = -np.inf
    best = 0.0
    cut = 0
    for i in range(len(entries) - 1):
        k = get_class(entries[i])
        k_left = left[k]
        k_right = right[k]
        left[k] = k_left + 1
        right[k] = k_right - 1
        terms += (table[uint(k_left + 1)] - table[uint(k_left)]) + (table[uint(k_right - 1)] - table[uint(k_right)])
        n_left += 1
        score = terms - (table[uint(n_left)] + table[uint(n - n_left)])
        if score > bound and _can_split_after(entries, i, scan.min_left_count):
            best = score
            cut = i + 1
            bound = best + scan.tolerance
    return best - (node_terms - table[n]), cut


@jit_inline
def _scan_weighted_entropy(entries: Array, scan: ScanInput, rows: RowWeights, buffers: ScanBuffers) -> ScanResult:
    left = buffers.left
    left_weight = scan.left_weight
    totals = scan.totals
    class_terms = buffers.class_terms
    terms = 0.0
    for k in range(len(left)):
        left[k] = scan.left_totals[k]
        class_terms[k] = compute_n_log_n(left[k]) + compute_n_log_n(totals[k] - left[k])
        terms += class_terms[k]
    bound = -np.inf
    best = 0.0
    cut = 0
    for i in range(len(entries) - 1):
        k = get_class(entries[i])
        contribution = rows.contribution[get_row(entries[i])]
        left[k] += contribution
        left_weight += contribution
        class_term = compute_n_log_n(left[k]) + compute_n_log_n(totals[k] - left[k])
        terms += class_term - class_terms[k]
        class_terms[k] = class_term
        if _can_split_after(entries, i, scan.min_left_count):
            score = terms - compute_n_log_n(left_weight) - compute_n_log_n(scan.weight - left_weight)
            if score > bound:
                best = score
                cut = i + 1
                bound = best + scan.tolerance
    node_terms = 0.0
    for total in totals:
        node_terms += compute_n_log_n(total)
    return best - (node_terms - compute_n_log_n(scan.weight)), cut
