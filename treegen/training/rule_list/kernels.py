"""Compiled loops that find the best condition to add to a rule, and the best index at which to insert that rule.

A rule inserted at index j takes rows from the rules at j and after. A histogram by bin and current rule therefore
gives the exact gain for every index in one scan.

A `totals` vector is float64 (2 + n_classes,): the weight, the row count, and then the weight of each class.
"""

import math
from typing import NamedTuple

from treegen.jit.decorators import jit_inline, jit_kernel, jit_subroutine, uint
from treegen.model.structure import Array
from treegen.training.binned.binning import MISSING_BIN
from treegen.training.tree.kernels.criteria import compute_n_log_n

WEIGHT, COUNT, FIRST_CLASS = range(3)
_ERROR_PENALTY_BITS = 0.5  # For each row that is not of its rule's most frequent class.
_BITS_PER_EVENT = 3.0  # Makes the margin comparable with the penalties of the search.
_EMPTY_COUNT = 1e-6  # A smaller row count is rounding error.
_MAX_CLASS_ORDERS = 4  # Categories are sorted by at most this many classes.


class RowValues(NamedTuple):
    """What each row adds to `totals`. Arrays are (n_rows,)."""

    weight: Array
    count_weight: Array
    class_index: Array  # int32: the index of the row's class in `totals`.


class ListObjective(NamedTuple):
    prior: Array  # float64 `totals`: the pseudo-rows that each rule starts with.
    min_rows: float
    min_event_rate: float = 0.0  # A rule needs this fraction of its weight in the first class.
    # Whether a rule's score is its events above `min_event_rate`, and not its log likelihood.
    use_margin: bool = False


class ColumnLayout(NamedTuple):
    codes: Array  # uint8 (n_columns, n_rows)
    n_bins: Array  # int64 (n_columns,)
    is_ordered: Array  # bool (n_columns,)
    cut_cost: Array  # float64 (n_columns, MAX_BINS): the cost of a cut just above each bin.
    category_cost: float  # Multiplies the log of the number of category sets of a size.
    bits_per_cost: float


class BestConditions(NamedTuple):
    """The best condition on each side of each column, as arrays (n_columns, 2, ...)."""

    net_gain: Array
    cost: Array
    insert_index: Array
    bin_mask: Array  # bool (n_columns, 2, MAX_BINS)


class Workspace(NamedTuple):
    histogram: Array  # float64 (MAX_BINS, n_rules, width), which is all zeros between calls.
    bin_count: Array  # float64 (MAX_BINS,), which is all zeros between calls.
    taken: Array  # float64 (n_rules, width): the totals that the new rule would take from each rule.
    change: Array  # float64 (n_rules,): the change in each rule's score, or -inf if too few rows would remain.
    vectors: Array  # float64 (2, width)
    order: Array  # int64 (MAX_BINS,)
    keys: Array  # float64 (MAX_BINS,)
    spread: Array  # float64 (width,)


@jit_inline
def _compute_score(totals: Array, objective: ListObjective) -> float:
    """Return the penalized log likelihood of the rows of one rule, in bits, plus a constant."""
    prior = objective.prior
    weight = totals[WEIGHT] + prior[WEIGHT]
    if objective.use_margin:
        return _BITS_PER_EVENT * max(totals[FIRST_CLASS] - objective.min_event_rate * totals[WEIGHT], 0.0)
    score = -compute_n_log_n(weight)
    majority = 0.0
    for k in range(FIRST_CLASS, len(totals)):
        score += compute_n_log_n(totals[k] + prior[k])
        majority = max(majority, totals[k])
    return score + _ERROR_PENALTY_BITS * (majority - totals[WEIGHT])


@jit_kernel
def compute_scores(totals: Array, objective: ListObjective, scores: Array) -> None:
    for rule in range(len(totals)):
        scores[rule] = _compute_score(totals[rule], objective)


@jit_kernel
def sum_by_rule(rows: Array, rule_indices: Array, values: RowValues, totals: Array) -> None:
    """Add each of `rows` to the `totals` of its rule."""
    for signed_row in rows:
        row = uint(signed_row)
        rule = rule_indices[row]
        totals[rule, WEIGHT] += values.weight[row]
        totals[rule, COUNT] += values.count_weight[row]
        totals[rule, uint(values.class_index[row])] += values.weight[row]


@jit_inline
def _update_change(rule: int, totals: Array, scores: Array, objective: ListObjective, work: Workspace) -> None:
    remainder = work.vectors[0]
    for k in range(len(remainder)):
        remainder[k] = totals[rule, k] - work.taken[rule, k]
    is_removed = remainder[COUNT] < _EMPTY_COUNT and rule < len(totals) - 1
    if remainder[COUNT] < objective.min_rows and not is_removed:
        work.change[rule] = -math.inf
    else:
        work.change[rule] = _compute_score(remainder, objective) - scores[rule]


@jit_inline
def _find_insert_index(empty_score: float, objective: ListObjective, work: Workspace) -> tuple[float, int]:
    """Return the best gain of the rule that `work.taken` describes, and the last index that has this gain."""
    new_totals = work.vectors[1]
    for k in range(len(new_totals)):
        new_totals[k] = 0.0
    change = -empty_score
    best_gain = -math.inf
    best_index = 0
    for rule in range(len(work.taken) - 1, -1, -1):
        if work.taken[rule, COUNT] == 0:
            continue
        change += work.change[rule]
        if change == -math.inf:
            break
        for k in range(len(new_totals)):
            new_totals[k] += work.taken[rule, k]
        if new_totals[COUNT] < objective.min_rows:
            continue
        if objective.min_event_rate > 0 and new_totals[FIRST_CLASS] < objective.min_event_rate * new_totals[WEIGHT]:
            continue
        gain = change + _compute_score(new_totals, objective)
        if gain > best_gain:
            best_gain = gain
            best_index = rule
    return best_gain, best_index


@jit_kernel
def find_insertion(totals: Array, scores: Array, objective: ListObjective, work: Workspace) -> tuple[float, int]:
    """Return the gain and the index of the rule whose rows `work.taken` sums. `scores[-1]` is that of no rows."""
    for rule in range(len(totals)):
        _update_change(rule, totals, scores, objective, work)
    return _find_insert_index(scores[-1], objective, work)


@jit_subroutine
def _scan_prefixes(
    column: int,
    side: int,
    n_ordered: int,
    layout: ColumnLayout,
    totals: Array,
    scores: Array,
    objective: ListObjective,
    work: Workspace,
    best: BestConditions,
) -> None:
    """Try each proper prefix of `work.order[:n_ordered]` as the bins of a condition."""
    for rule in range(len(totals)):
        for k in range(totals.shape[1]):
            work.taken[rule, k] = 0.0
    cost = 0.0
    best_length = 0
    for position in range(n_ordered - 1):
        index = work.order[position]
        if not layout.is_ordered[column]:
            cost += layout.category_cost * math.log((n_ordered - position) / (position + 1))
        elif index == MISSING_BIN or work.order[position + 1] == MISSING_BIN:
            cost = 0.0
        else:
            cost = layout.cut_cost[column, index - side]
        if work.bin_count[index] > 0:
            for rule in range(len(totals)):
                if work.histogram[index, rule, COUNT] > 0:
                    for k in range(totals.shape[1]):
                        work.taken[rule, k] += work.histogram[index, rule, k]
                    _update_change(rule, totals, scores, objective, work)
            gain, insert_index = _find_insert_index(scores[-1], objective, work)
        elif position == 0:
            gain, insert_index = -math.inf, 0
        net_gain = gain - layout.bits_per_cost * cost
        if net_gain > best.net_gain[column, side]:
            best.net_gain[column, side] = net_gain
            best.cost[column, side] = cost
            best.insert_index[column, side] = insert_index
            best_length = position + 1
    if best_length:
        # A set of most of the categories is the complement of the others, so it also has those without rows.
        is_complement = not layout.is_ordered[column] and 2 * best_length > n_ordered
        for index in range(layout.n_bins[column]):
            best.bin_mask[column, side, index] = is_complement and index != MISSING_BIN
        for position in range(n_ordered):
            best.bin_mask[column, side, work.order[position]] = position < best_length


@jit_inline
def _compute_residual(index: int, k: int, totals: Array, work: Workspace) -> tuple[float, float]:
    """Return the weight of class `k` in bin `index` minus what the current rules predict, and the bin's weight."""
    residual = weight = 0.0
    for rule in range(len(totals)):
        if work.histogram[index, rule, COUNT] > 0:
            bin_weight = work.histogram[index, rule, WEIGHT]
            residual += work.histogram[index, rule, k] - bin_weight * totals[rule, k] / totals[rule, WEIGHT]
            weight += bin_weight
    return residual, weight


@jit_subroutine
def _sort_categories(n_bins: int, k: int, sign: int, totals: Array, work: Workspace) -> int:
    """Write the nonempty bins to `work.order` by their mean residual in class `k`, and return their count."""
    count = 0
    for index in range(n_bins):
        if work.bin_count[index] > 0:
            residual, weight = _compute_residual(index, k, totals, work)
            key = sign * residual / (weight + 1)
            position = count
            while position > 0 and work.keys[position - 1] > key:
                work.keys[position] = work.keys[position - 1]
                work.order[position] = work.order[position - 1]
                position -= 1
            work.keys[position] = key
            work.order[position] = index
            count += 1
    return count


@jit_subroutine
def _order_numeric_bins(n_bins: int, side: int, starts_with_missing: bool, work: Workspace) -> int:
    """Write the bins to `work.order`, ascending for side 0 and else descending, and return their count."""
    count = 0
    if starts_with_missing:
        work.order[0] = MISSING_BIN
        count = 1
    for step in range(1, n_bins):
        work.order[count] = n_bins - step if side else step
        count += 1
    if work.bin_count[MISSING_BIN] > 0 and not starts_with_missing:
        work.order[count] = MISSING_BIN
        count += 1
    return count


@jit_kernel
def find_best_conditions(
    rows: Array,
    rule_indices: Array,
    values: RowValues,
    layout: ColumnLayout,
    totals: Array,
    scores: Array,
    objective: ListObjective,
    work: Workspace,
    best: BestConditions,
) -> None:
    """Write to `best` the best conditions to add to the rule that matches `rows`."""
    width = totals.shape[1]
    for column in range(len(layout.n_bins)):
        codes = layout.codes[column]
        n_bins = layout.n_bins[column]
        for signed_row in rows:
            row = uint(signed_row)
            index = codes[row]
            rule = rule_indices[row]
            work.histogram[index, rule, WEIGHT] += values.weight[row]
            work.histogram[index, rule, COUNT] += values.count_weight[row]
            work.histogram[index, rule, uint(values.class_index[row])] += values.weight[row]
        for index in range(n_bins):
            for rule in range(len(totals)):
                work.bin_count[index] += work.histogram[index, rule, COUNT]

        if layout.is_ordered[column]:
            for scan in range(4 if work.bin_count[MISSING_BIN] > 0 else 2):
                count = _order_numeric_bins(n_bins, scan % 2, scan >= 2, work)
                _scan_prefixes(column, scan % 2, count, layout, totals, scores, objective, work, best)
        else:
            for k in range(FIRST_CLASS, width):
                work.spread[k] = 0.0
                for index in range(n_bins):
                    residual, weight = _compute_residual(index, k, totals, work)
                    work.spread[k] += residual * residual / (weight + 1)
            n_classes = width - FIRST_CLASS
            for _ in range(1 if n_classes <= 2 else min(n_classes, _MAX_CLASS_ORDERS)):
                widest = FIRST_CLASS
                for k in range(FIRST_CLASS, width):
                    if work.spread[k] > work.spread[widest]:
                        widest = k
                work.spread[widest] = -1.0
                for side in range(2):
                    count = _sort_categories(n_bins, widest, 1 - 2 * side, totals, work)
                    _scan_prefixes(column, side, count, layout, totals, scores, objective, work, best)

        for index in range(n_bins):
            if work.bin_count[index] > 0:
                work.bin_count[index] = 0.0
                for rule in range(len(totals)):
                    for k in range(width):
                        work.histogram[index, rule, k] = 0.0
