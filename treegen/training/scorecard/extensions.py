"""Screening the rules that add one condition to a parent rule, by the histograms of the parent's rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from treegen.model.structure import Array
from treegen.training.binned.binning import MAX_BINS, MISSING_BIN, ColumnBins
from treegen.training.binned.rules import (
    BinnedCondition,
    BinnedRule,
    BinnedSample,
    add_condition,
    compute_rule_sign,
)
from treegen.training.scorecard import scan_kernels
from treegen.training.scorecard.penalties import (
    ABSOLUTE_PENALTY,
    CATEGORY_COST,
    LENGTH_DISCOUNT,
    RELATIVE_PENALTY,
    compute_column_cost,
    compute_net_gain,
)
from treegen.training.scorecard.scan_kernels import (
    LOWER,
    NO_RANK,
    SLOPE,
    UPPER,
    VECTOR_SIZE,
    BestConditions,
    BinLayout,
    GainParameters,
    ParentRules,
    SampleRows,
    ScanBuffers,
    SlopeLayout,
)
from treegen.training.scorecard.slopes import ColumnSlopes, build_slope_layout
from treegen.training.scorecard.solver import ScorecardFit

MAX_CUT_CANDIDATES = 20
MAX_SLOPE_CANDIDATES = 6
MAX_INTERACTING_COLUMNS = 48  # In a wider table, only the columns that gain most on their own extend a rule.


@dataclass(frozen=True, eq=False)
class ConditionSpace:
    """The conditions that the search may use."""

    bins: list[ColumnBins]
    directions: Array  # int64 (n_columns,): 1 or -1 for a monotone column, or 0.
    slopes: dict[int, ColumnSlopes]  # By column.

    @cached_property
    def layout(self) -> BinLayout:
        first_bin = np.cumsum([0, *(len(bins.is_occupied) for bins in self.bins)])
        cut_cost = np.zeros(first_bin[-1])
        for start, bins in zip(first_bin, self.bins, strict=False):
            if bins.cut_costs is not None:
                cut_cost[start + 1 : start + 1 + len(bins.cut_costs)] = bins.cut_costs
        return BinLayout(first_bin, np.array([bins.is_ordered for bins in self.bins], bool), self.directions, cut_cost)

    @cached_property
    def slope_layout(self) -> SlopeLayout:
        return build_slope_layout(self.slopes, self.layout.first_bin)

    def build_condition(self, best: BestConditions, parent: int, column: int, kind: int) -> BinnedCondition:
        position = best.position.item(parent, column, kind)
        direction = self.directions.item(column)
        if kind == SLOPE:
            return self.slopes[column].build_condition(position, direction)
        cost = best.cost.item(parent, column, kind)
        bins = self.bins[column]
        if not bins.is_ordered:
            start = self.layout.first_bin[column]
            rank = best.rank[parent, start : start + len(bins.is_occupied)]
            mask = (rank <= position) & (rank != NO_RANK) if kind == LOWER else rank > position
            return BinnedCondition(column, mask.tobytes(), cost)
        missing = bytes([best.includes_missing.item(parent, column, kind)])
        lower = bytes([kind == LOWER]) * position
        upper = bytes([kind == UPPER]) * (len(bins.is_occupied) - position - 1)
        sign = direction * (1 if kind == UPPER else -1) if position > MISSING_BIN else 0
        return BinnedCondition(column, missing + lower + upper, cost, sign)


class Extensions(NamedTuple):
    rules: list[BinnedRule]
    parent_gains: list[float]  # The estimated net gain of each parent's best extension.


@dataclass(frozen=True, eq=False)
class ExtensionScanner:
    space: ConditionSpace
    sample: BinnedSample
    min_rows: float
    event: int
    _buffers: dict[int, ScanBuffers] = field(default_factory=dict, init=False)  # By worker.

    def find_extensions(self, fit: ScorecardFit, parents: list[BinnedRule]) -> Extensions:
        """Return the most promising extensions of `parents`, whose first is `INTERCEPT_RULE`."""
        best = self._scan_parents(fit, parents)
        net_gains = best.net_gain
        n_columns = len(self.space.bins)
        net_gains[0, :, UPPER] = -np.inf  # Both sides of a single condition are the same rule.
        for index, parent in enumerate(parents[1:], 1):
            net_gains[index] *= LENGTH_DISCOUNT ** len(parent)
            net_gains[index] += compute_net_gain(parent, 0.0, n_columns) - compute_column_cost(n_columns)
            for condition in parent:  # A slope is the only condition on its column.
                net_gains[index, condition.column, slice(None) if condition.slope_bounds else SLOPE] = -np.inf
        entries = _find_top_entries(net_gains[:, :, :SLOPE], MAX_CUT_CANDIDATES)
        if self.space.slopes:
            slope_entries = _find_top_entries(net_gains[:, :, SLOPE], MAX_SLOPE_CANDIDATES)
            entries += [(*entry, SLOPE) for entry in slope_entries]
        rules = [add_condition(parents[entry[0]], self.space.build_condition(best, *entry)) for entry in entries]
        return Extensions(rules, net_gains.max(axis=(1, 2)).tolist())

    def _scan_parents(self, fit: ScorecardFit, parents: list[BinnedRule]) -> BestConditions:
        n_columns = len(self.space.bins)
        shape = (len(parents), n_columns, 3)
        best = BestConditions(
            net_gain=np.full(shape, -np.inf),
            cost=np.empty(shape),
            position=np.empty(shape, np.int16),
            includes_missing=np.empty(shape, bool),
            rank=np.empty((len(parents), self.space.layout.first_bin[-1]), np.int16),
        )
        columns = np.arange(n_columns, dtype=np.uint32)
        if n_columns <= MAX_INTERACTING_COLUMNS:
            self._scan_columns(fit, parents, columns, best)
            return best
        self._scan_columns(fit, parents[:1], columns, best)
        strongest = np.argsort(-best.net_gain[0].max(axis=1), kind="stable")[:MAX_INTERACTING_COLUMNS]
        used = np.array([condition.column for rule in fit.rules for condition in rule], int)
        columns = np.union1d(strongest, used[used < n_columns]).astype(np.uint32)
        self._scan_columns(fit, parents[1:], columns, BestConditions(*(array[1:] for array in best)))
        return best

    def _scan_columns(
        self, fit: ScorecardFit, parents: Sequence[BinnedRule], columns: Array, best: BestConditions
    ) -> None:
        params = GainParameters(
            ridge=fit.ridge,
            dispersion=fit.dispersion,
            absolute_penalty=ABSOLUTE_PENALTY,
            relative_penalty=RELATIVE_PENALTY,
            category_cost=CATEGORY_COST,
            min_rows=self.min_rows,
            max_rows=self.sample.total_count - self.min_rows,
            event=self.event,
        )
        rows = SampleRows(self.sample.codes, fit.derivatives, self.sample.count)
        layouts = self.space.layout, self.space.slope_layout

        def scan_chunk(chunk: slice, worker: int) -> None:
            parent_rules = ParentRules(
                table=self.sample.encode_rules(parents[chunk]),
                signs=np.array([compute_rule_sign(parent) for parent in parents[chunk]], np.int64),
                is_fitted=np.array([parent in fit.rules for parent in parents[chunk]], bool),
                intercept_sums=fit.intercept_sums,
            )
            if worker not in self._buffers:
                self._buffers[worker] = self._allocate_buffers()
            chunk_best = BestConditions(*(array[chunk] for array in best))
            scan_kernels.find_best_conditions(
                rows, parent_rules, columns, *layouts, params, self._buffers[worker], chunk_best
            )

        self.sample.run_in_chunks(scan_chunk, len(parents))

    def _allocate_buffers(self) -> ScanBuffers:
        n_scores = self.sample.n_scores
        width = math.ceil((2 * n_scores + 1) / VECTOR_SIZE) * VECTOR_SIZE
        size = self.space.layout.first_bin[-1] * width
        memory = np.empty(size + VECTOR_SIZE)
        start = -memory.ctypes.data // 8 % VECTOR_SIZE  # An aligned vector never spans two cache lines.
        return ScanBuffers(
            multipliers=np.empty(len(self.sample.count), np.float32),
            matches=np.empty(len(self.sample.count), np.uint32),
            histogram=memory[start : start + size].reshape(-1, width),
            offsets=np.empty(len(self.space.bins), np.int64),
            totals=np.empty(width),
            refitted=np.empty((2, n_scores)),
            sides=np.zeros((2, width)),
            order=np.empty(MAX_BINS, np.uint8),
            keys=np.empty(MAX_BINS),
            hinges=np.empty((MAX_BINS + 2, n_scores, 3)),
        )


def _find_top_entries(values: Array, count: int) -> list[tuple[int, ...]]:
    """Return the indices of the `count` largest `values` above -inf, in descending order."""
    flat = values.ravel()
    top = np.argsort(-flat, kind="stable")[:count]
    return list(zip(*(axis.tolist() for axis in np.unravel_index(top[flat[top] > -np.inf], values.shape)), strict=True))
