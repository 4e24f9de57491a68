"""Finding the best split of a categorical feature at each node: one branch per category, or two subsets."""

from typing import Any

import numpy as np

from treegen.jit.decorators import jit_inline, jit_inline_always, jit_kernel, jit_subroutine
from treegen.model.structure import Array
from treegen.training.tree.kernels import records
from treegen.training.tree.kernels.criteria import compute_entropy_term, compute_purity, compute_split_purity
from treegen.training.tree.kernels.entries import MISSING_RANK, find_run_end, get_class, get_rank, get_row
from treegen.training.tree.kernels.records import CategoryTotals, NodeLevel, RowWeights, SortedColumns, SplitSettings

MAX_EXHAUSTIVE_GROUPS = 12  # Trying every subset of this many groups takes 2,047 steps.
_MIN_GROUPS_TO_SORT = 5  # With fewer groups, exhaustive search is as fast.
_MAX_ORDERINGS = 8
_MAX_REFINE_ROUNDS = 4


@jit_kernel
def find_categorical_splits(
    columns: SortedColumns,
    level: NodeLevel,
    settings: SplitSettings,
    groups: CategoryTotals,
    buffer: Array,
    candidates: Array,
) -> None:
    """Fill `candidates[feature, node]` and `columns.category_branches` for the categorical features."""
    for feature in range(len(columns.slots)):
        if not columns.is_category[feature]:
            continue
        for index in range(len(level.nodes)):
            node = level.nodes[index]
            candidate = candidates[feature, index]
            entries = columns.entries[columns.slots[feature], node.start : node.stop]
            candidate.branches = 0
            if get_rank(entries[0]) != get_rank(entries[-1]):
                _find_best_split(entries, node, level.totals[index], level.rows, settings, groups, buffer, candidate)
                for group in range(candidate.cut):
                    columns.category_branches[feature, node.start + group] = groups.branch[group]


@jit_inline_always
def _find_best_split(
    entries: Array,
    node: Any,
    totals: Array,
    rows: RowWeights,
    settings: SplitSettings,
    groups: CategoryTotals,
    buffer: Array,
    candidate: Any,
) -> None:
    """Fill `candidate`, and store the branch of each category that is present in `groups.branch`."""
    n_groups, n_known = _sum_by_category(entries, rows, settings, groups)
    candidate.n_known = n_known
    candidate.cut = n_groups - 1 if n_known < len(entries) else n_groups
    if settings.multiway:
        _find_multiway_split(n_groups, node, totals, settings, groups, buffer, candidate)
    else:
        _find_binary_split(n_groups, node, totals, settings, groups, buffer, candidate)


@jit_inline
def _sum_by_category(
    entries: Array, rows: RowWeights, settings: SplitSettings, groups: CategoryTotals
) -> tuple[int, int]:
    """Sum `entries` into `groups`. Return the number of groups and the number of non-missing entries."""
    n_groups = 0
    n_known = len(entries)
    start = 0
    while start < len(entries):
        group = groups.totals[n_groups]
        for k in range(len(group)):
            group[k] = 0.0
        n_samples = split_weight = 0.0
        stop, n_positives = find_run_end(entries, start)
        if settings.unweighted and len(group) == 2:
            group[0] = stop - start - n_positives
            group[1] = n_positives
        elif settings.unweighted and not settings.regression:
            for entry in entries[start:stop]:
                group[get_class(entry)] += 1.0
        else:
            for entry in entries[start:stop]:
                group[get_class(entry)] += rows.contribution[get_row(entry)]
                n_samples += rows.sample_weight[get_row(entry)]
                split_weight += rows.split_weight[get_row(entry)]
        groups.n_samples[n_groups] = stop - start if settings.unweighted else n_samples
        groups.split_weight[n_groups] = stop - start if settings.unweighted else split_weight
        if get_rank(entries[start]) == MISSING_RANK:
            n_known = start
        n_groups += 1
        start = stop
    return n_groups, n_known


@jit_inline_always
def _find_multiway_split(
    n_groups: int,
    node: Any,
    totals: Array,
    settings: SplitSettings,
    groups: CategoryTotals,
    buffer: Array,
    candidate: Any,
) -> None:
    n_branches = candidate.cut
    missing_group = n_groups - 1
    split_purity = 0.0
    n_large = 0
    for g in range(n_branches):
        groups.branch[g] = g
        groups.sort_key[g] = compute_purity(groups.totals[g], groups.split_weight[g], settings)
        split_purity += groups.sort_key[g]
        n_large += groups.n_samples[g] >= settings.min_leaf - records.WEIGHT_TOLERANCE
    if n_branches < 2 or n_large < (2 if settings.two_large_branches else n_branches):
        return
    node_purity = compute_purity(totals, node.split_weight, settings)
    candidate.missing = records.NO_MISSING
    if n_branches < n_groups and settings.fractional_rows:
        for k in range(len(totals)):
            buffer[k] = totals[k] - groups.totals[missing_group, k]
        node_purity = compute_purity(buffer, node.split_weight - groups.split_weight[missing_group], settings)
        candidate.missing = records.ALL_BRANCHES
    elif n_branches < n_groups:  # Missing values join the branch that maximizes purity.
        best = -np.inf
        for g in range(n_branches):
            for k in range(len(totals)):
                buffer[k] = groups.totals[g, k] + groups.totals[missing_group, k]
            merged_weight = groups.split_weight[g] + groups.split_weight[missing_group]
            change = compute_purity(buffer, merged_weight, settings) - groups.sort_key[g]
            if change > best + node.tolerance:
                best = change
                candidate.missing = g
        split_purity += best
        groups.split_weight[candidate.missing] += groups.split_weight[missing_group]
        n_groups -= 1
    candidate.gain = split_purity - node_purity
    candidate.branches = n_branches
    candidate.split_information = 0.0
    for g in range(n_groups):
        candidate.split_information += compute_entropy_term(groups.split_weight[g] / node.split_weight)


@jit_inline_always
def _find_binary_split(
    n_groups: int,
    node: Any,
    totals: Array,
    settings: SplitSettings,
    groups: CategoryTotals,
    left: Array,
    candidate: Any,
) -> None:
    node_purity = compute_purity(totals, node.split_weight, settings)
    # Partitioning many categories overfits by about one bit per category, so the gain must exceed that.
    penalty = settings.category_penalty * node.gain_per_bit * max(candidate.cut - records.UNPENALIZED_CATEGORIES, 0)
    if penalty > 0 and _compute_multiway_purity(n_groups, groups, settings) - node_purity <= penalty:
        return
    n_present = 0
    for total in totals:
        n_present += total > 0
    # For two classes or regression, the best subset is a prefix of the groups sorted by mean (Breiman 1984).
    # The theorem does not apply if `min_leaf` excludes that prefix.
    is_sortable = settings.regression or n_present <= 2
    has_small_group = False
    for g in range(n_groups):
        has_small_group |= groups.n_samples[g] < settings.min_leaf - records.WEIGHT_TOLERANCE
    if n_groups <= (3 if is_sortable and not has_small_group else MAX_EXHAUSTIVE_GROUPS):
        best = -np.inf
        if is_sortable and n_groups >= _MIN_GROUPS_TO_SORT:
            best = _find_unique_best_prefix(n_groups, node, totals, settings, groups, left)
        if best == -np.inf:
            best = _search_all_subsets(n_groups, node, totals, settings, groups, left)
    else:
        best = -np.inf
        previous_total = np.inf
        previous = -1
        for _ in range(1 if is_sortable else min(n_present, _MAX_ORDERINGS)):  # One-vs-rest, largest classes first.
            k = int(np.int64(-1))  # For a literal -1, numba would compile the callees a second time.
            for j in range(len(totals)):
                is_untried = totals[j] < previous_total or (totals[j] == previous_total and j > previous)
                if is_untried and (k < 0 or totals[j] > totals[k]):
                    k = j
            previous_total = totals[k]
            previous = k
            best = _search_prefixes(n_groups, k, best, node, totals, settings, groups, left)
        if best > -np.inf and (has_small_group or not is_sortable):
            best = _refine_subset(n_groups, best, node, totals, settings, groups, left)
    if best == -np.inf or (penalty > 0 and best - node_purity <= penalty):
        return
    flip = groups.branch[0]
    left_weight = 0.0  # The first category always takes branch 0.
    for g in range(n_groups):
        groups.branch[g] ^= flip
        if groups.branch[g] == 0:
            left_weight += groups.split_weight[g]
    candidate.gain = best - node_purity - penalty
    candidate.branches = 2
    if settings.cut_penalty > 0:
        n_free = n_groups - max(candidate.cut - records.UNPENALIZED_CATEGORIES, 0)
        candidate.gain -= settings.cut_penalty * node.gain_per_bit * np.log2(2.0 ** (n_free - 1) - 1)
    candidate.missing = groups.branch[n_groups - 1] if candidate.cut < n_groups else records.NO_MISSING
    left_fraction = left_weight / node.split_weight
    candidate.split_information = compute_entropy_term(left_fraction) + compute_entropy_term(1 - left_fraction)


@jit_inline
def _compute_multiway_purity(n_groups: int, groups: CategoryTotals, settings: SplitSettings) -> float:
    """Return the purity with one branch per group, an upper bound for any binary split."""
    total = 0.0
    for g in range(n_groups):
        total += compute_purity(groups.totals[g], groups.split_weight[g], settings)
    return total


@jit_subroutine
def _move_group(groups: CategoryTotals, g: int, sign: float, left: Array) -> tuple[float, float]:
    """Add group `g` to `left` (`sign` 1) or remove it (-1). Return the changes in samples and in split weight."""
    for k in range(len(left)):
        left[k] += sign * groups.totals[g, k]
    return sign * groups.n_samples[g], sign * groups.split_weight[g]


@jit_inline
def _is_below_min_leaf(n_samples: float, node: Any, settings: SplitSettings) -> bool:
    return bool(min(n_samples, node.n_samples - n_samples) < settings.min_leaf - records.WEIGHT_TOLERANCE)


@jit_subroutine
def _score_split(
    left: Array, n_samples: float, split_weight: float, node: Any, totals: Array, settings: SplitSettings
) -> float:
    if _is_below_min_leaf(n_samples, node, settings):
        return -np.inf
    return compute_split_purity(left, split_weight, totals, node.split_weight, settings)


@jit_subroutine
def _clear_totals(totals: Array) -> tuple[float, float]:
    for k in range(len(totals)):
        totals[k] = 0.0
    return 0.0, 0.0


@jit_subroutine
def _search_all_subsets(
    n_groups: int, node: Any, totals: Array, settings: SplitSettings, groups: CategoryTotals, left: Array
) -> float:
    n_samples, split_weight = _clear_totals(left)
    best = -np.inf
    best_mask = 0
    mask = 0
    for step in range(1, 1 << (n_groups - 1)):  # A Gray code: each step moves one group.
        g = 0
        while not (step >> g) & 1:
            g += 1
        mask ^= 1 << g
        added_samples, added_weight = _move_group(groups, g, 1.0 if (mask >> g) & 1 else -1.0, left)
        n_samples += added_samples
        split_weight += added_weight
        score = _score_split(left, n_samples, split_weight, node, totals, settings)
        if score > best + node.tolerance:
            best = score
            best_mask = mask
    for g in range(n_groups):
        groups.branch[g] = (best_mask >> g) & 1
    return best


@jit_subroutine
def _find_unique_best_prefix(
    n_groups: int, node: Any, totals: Array, settings: SplitSettings, groups: CategoryTotals, left: Array
) -> float:
    """Return the purity of the best prefix of the sorted groups, or -inf if it ties or violates `min_leaf`."""
    k = 0
    while not settings.regression and totals[k] == 0:
        k += 1
    _sort_by_class_fraction(n_groups, k, groups)
    order = groups.order
    n_samples, split_weight = _clear_totals(left)
    best = -np.inf
    second = -np.inf
    best_length = 0
    best_samples = 0.0
    for length in range(1, n_groups):
        added_samples, added_weight = _move_group(groups, order[length - 1], 1.0, left)
        n_samples += added_samples
        split_weight += added_weight
        score = compute_split_purity(left, split_weight, totals, node.split_weight, settings)
        second = max(second, min(score, best))
        if score > best:
            best = score
            best_length = length
            best_samples = n_samples
    if best - second <= 2 * node.tolerance or _is_below_min_leaf(best_samples, node, settings):
        return -np.inf
    for rank in range(n_groups):
        groups.branch[order[rank]] = rank < best_length
    return best


@jit_subroutine
def _sort_by_class_fraction(n_groups: int, k: int, groups: CategoryTotals) -> None:
    order = groups.order[:n_groups]
    for g in range(n_groups):
        groups.sort_key[g] = groups.totals[g, k] / groups.split_weight[g]
        order[g] = g
    _sort_by_key(order, groups.sort_key)


@jit_subroutine
def _search_prefixes(
    n_groups: int,
    k: int,
    best: float,
    node: Any,
    totals: Array,
    settings: SplitSettings,
    groups: CategoryTotals,
    left: Array,
) -> float:
    """Try each prefix of the groups sorted by their fraction of class `k`. Store a split only if it beats `best`."""
    _sort_by_class_fraction(n_groups, k, groups)
    order = groups.order
    n_samples, split_weight = _clear_totals(left)
    best_length = 0
    for length in range(1, n_groups):
        added_samples, added_weight = _move_group(groups, order[length - 1], 1.0, left)
        n_samples += added_samples
        split_weight += added_weight
        score = _score_split(left, n_samples, split_weight, node, totals, settings)
        if score > best + node.tolerance:
            best = score
            best_length = length
    if best_length:
        for rank in range(n_groups):
            groups.branch[order[rank]] = rank < best_length
    return best


@jit_subroutine
def _refine_subset(
    n_groups: int, best: float, node: Any, totals: Array, settings: SplitSettings, groups: CategoryTotals, left: Array
) -> float:
    """Move single groups to the other side while that improves on `best`, and return the final purity."""
    n_samples, split_weight = _clear_totals(left)
    n_members = 0
    for g in range(n_groups):
        added_samples, added_weight = _move_group(groups, g, float(groups.branch[g]), left)
        n_samples += added_samples
        split_weight += added_weight
        n_members += groups.branch[g]
    for _ in range(_MAX_REFINE_ROUNDS):
        previous_best = best
        for g in range(n_groups):
            step = 1 - 2 * groups.branch[g]
            added_samples, added_weight = _move_group(groups, g, float(step), left)
            score = _score_split(left, n_samples + added_samples, split_weight + added_weight, node, totals, settings)
            if score > best + node.tolerance and 0 < n_members + step < n_groups:
                best = score
                n_samples += added_samples
                split_weight += added_weight
                n_members += step
                groups.branch[g] ^= 1
            else:
                _move_group(groups, g, float(-step), left)
        if best == previous_best:
            break
    return best


@jit_subroutine
def _sort_by_key(order: Array, key: Array) -> None:
    """Shell-sort `order` by `key`, because numba's sorts allocate. Ties are ordered by group index."""
    stride = 1
    while stride < len(order) // 3:
        stride = 3 * stride + 1
    while stride:
        for i in range(stride, len(order)):
            item = order[i]
            j = i
            while j >= stride:
                other = order[j - stride]
                if key[other] < key[item] or (key[other] == key[item] and other < item):
                    break
                order[j] = other
                j -= stride
            order[j] = item
        stride //= 3
