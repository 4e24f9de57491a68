"""Rules over binned columns, and the sample that they are learned from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from treegen.jit.threads import count_free_threads, run_parallel
from treegen.model.structure import Array
from treegen.training.binned.binning import MAX_BINS, MISSING_BIN, ColumnBins
from treegen.training.binned.kernels import (
    BY_ROW,
    NO_SLOPE,
    RuleTable,
    fill_design,
    select_rows,
)

_MIN_PARALLEL_CELLS = 150_000


class BinnedCondition(NamedTuple):
    column: int
    mask_bytes: bytes  # bool (n_bins,): the bins of `column` that match.
    cost: float = 0.0  # The log of the number of equally simple conditions on `column`.
    sign: int = 0  # The sign of points that keeps a monotone column monotone, or 0.
    slope_bounds: tuple[float, ...] = ()  # The lower and upper bound, if the condition is a slope.
    multiplier_bytes: bytes = b""  # For a slope, float64 (n_bins,): the multiplier of the points in each bin.

    @property
    def bin_mask(self) -> Array:
        return np.frombuffer(self.mask_bytes, bool)

    def negate(self, bins: ColumnBins) -> BinnedCondition:
        mask = ~self.bin_mask
        if bins.is_ordered:
            mask[MISSING_BIN] &= bins.is_occupied[MISSING_BIN]
        else:
            mask &= bins.is_occupied
        return BinnedCondition(self.column, mask.tobytes(), self.cost, -self.sign)


BinnedRule = tuple[BinnedCondition, ...]  # In sorted order, so that equal rules compare equal.
INTERCEPT_RULE: BinnedRule = ()


def add_condition(rule: BinnedRule, condition: BinnedCondition) -> BinnedRule:
    """Return `rule` with `condition` added, and without the conditions that it makes redundant."""
    retained = [
        other for other in rule if other.column != condition.column or (condition.bin_mask & ~other.bin_mask).any()
    ]
    return tuple(sorted([*retained, condition]))


def remove_condition(rule: BinnedRule, condition: BinnedCondition) -> BinnedRule:
    index = rule.index(condition)
    return rule[:index] + rule[index + 1 :]


def find_slope(rule: BinnedRule) -> BinnedCondition | None:
    for condition in rule:
        if condition.slope_bounds:
            return condition
    return None


def compute_rule_sign(rule: BinnedRule) -> int | None:
    """Return the required sign of the points of `rule`: 0 for any, or None if its conditions conflict."""
    signs = {condition.sign for condition in rule if condition.sign}
    return None if len(signs) > 1 else sum(signs)


@dataclass(frozen=True, eq=False)
class BinnedSample:
    codes: Array  # uint8 (n_rows, n_columns): bin indices.
    target: Array  # float64 (n_rows, n_scores): class indicators, or the standardized numeric target.
    weight: Array  # float64 (n_rows,): weights in the loss. An independent observation has weight 1.
    count: Array  # float64 (n_rows,): the number of dataset rows that each row represents.
    loss_within_rows: float = 0.0  # Where a row pools several numeric targets, their loss about its mean.
    # float64 (n_rows,), for each rule that has a slope which its conditions do not describe.
    given_multipliers: Mapping[BinnedRule, Array] = field(default_factory=dict)
    _row_cache: dict[BinnedRule, Array] = field(default_factory=dict, init=False)

    @property
    def n_scores(self) -> int:
        return int(self.target.shape[1])

    @cached_property
    def total_weight(self) -> float:
        return float(self.weight.sum())

    @cached_property
    def total_count(self) -> float:
        return float(self.count.sum())

    @cached_property
    def codes_by_column(self) -> Array:
        return np.ascontiguousarray(self.codes.T)

    def find_matching_rows(self, rule: BinnedRule) -> Array:
        """Return the int32 indices of the rows that match `rule`. They are cached until `prune_cache`."""
        if (rows := self._row_cache.get(rule)) is not None:
            return rows
        if rule:
            last = next((item for item in rule if remove_condition(rule, item) in self._row_cache), rule[-1])
            parent_rows = self.find_matching_rows(remove_condition(rule, last))
            rows = np.empty_like(parent_rows)
            rows = rows[: select_rows(self.codes_by_column[last.column], last.bin_mask, parent_rows, rows)].copy()
        else:
            rows = np.arange(len(self.weight), dtype=np.int32)
        self._row_cache[rule] = rows
        return rows

    def prune_cache(self, rules: set[BinnedRule]) -> None:
        for rule in self._row_cache.keys() - rules:
            del self._row_cache[rule]

    def run_in_chunks(self, function: Callable[[slice, int], None], n_rules: int) -> None:
        """Call `function(chunk, worker)` on slices of `n_rules` rules. They run in parallel if the sample is large."""
        n_threads = count_free_threads() if self.codes.size * self.n_scores >= _MIN_PARALLEL_CELLS else 1
        size = max(n_rules // (2 * n_threads) if n_threads > 1 else n_rules, 1)
        run_parallel(function, [slice(start, start + size) for start in range(0, n_rules, size)], n_threads)

    def encode_rules(self, rules: Sequence[BinnedRule]) -> RuleTable:
        conditions = [condition for rule in rules for condition in rule]
        slope_columns = []
        multipliers = []
        for rule in rules:
            if slope := find_slope(rule):
                slope_columns.append(slope.column)
                multipliers.append(slope.multiplier_bytes)
            elif self.given_multipliers and rule in self.given_multipliers:
                slope_columns.append(BY_ROW)
                multipliers.append(self.given_multipliers[rule].tobytes())
            else:
                slope_columns.append(NO_SLOPE)
                multipliers.append(b"")
        masks = b"".join([condition.mask_bytes.ljust(MAX_BINS, b"\0") for condition in conditions])
        return RuleTable(
            codes_by_column=self.codes_by_column,
            first_condition=np.array([0, *accumulate(map(len, rules))], np.int64),
            columns=np.array([condition.column for condition in conditions], np.int64),
            bin_masks=np.frombuffer(masks, bool).reshape(-1, MAX_BINS),
            slope_columns=np.array(slope_columns, np.int64),
            first_multiplier=np.array([0, *accumulate(map(len, multipliers))], np.int64) // 8,
            multipliers=np.frombuffer(b"".join(multipliers)),
        )

    def build_design(self, rules: Sequence[BinnedRule]) -> Array:
        """Return float32 (n_rules, n_rows): each rule's multiplier where it matches the row, and otherwise 0."""
        design = np.empty((len(rules), len(self.weight)), np.float32)
        fill_design(self.encode_rules(rules), design)
        return design
