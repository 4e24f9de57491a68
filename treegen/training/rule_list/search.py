"""Local search for a rule list: inserting the best new rule at its best index, and revising the existing rules."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from treegen.model.structure import Array
from treegen.training.binned.binning import MAX_BINS, ColumnBins
from treegen.training.binned.rules import BinnedCondition, BinnedRule, BinnedSample, add_condition, remove_condition
from treegen.training.rule_list import kernels
from treegen.training.rule_list.kernels import COUNT, FIRST_CLASS, WEIGHT, ColumnLayout, ListObjective, RowValues

# A rule's net gain is its gain in bits, less a fraction for its length and a penalty for selection bias.
BITS_PER_COST = 0.5  # A condition's cost is the log of the number of equally simple conditions on its column.
BITS_PER_COLUMN_COST = 0.7  # Multiplies the log of the number of columns, for each condition.
CATEGORY_COST = 1.5
LENGTH_DISCOUNT = 0.65  # The gain is multiplied by this for each new condition after the first.
SHARED_DISCOUNT = 0.95  # The same for each condition that another rule has.
SHARED_COST = 0.1  # The fraction of the column cost that such a condition pays.
BEAM_WIDTH = 3
N_STALE_PARENTS = 3  # Of the rules that were extended before, this many of the best are extended again at each step.
MIN_PENALTY_SCALE = 0.3  # Multiplies the penalties on a table without noise.
MIN_SMOOTHING = 0.5  # The pseudo-rows of each rule grow from this with the square of the noise.
SMOOTHING_PER_NOISE = 10.0
_MIN_IMPROVEMENT = 1e-6


class ListFit(NamedTuple):
    """Ordered rules. The default rule, which takes the other rows, has the index `len(rules)`."""

    rules: tuple[BinnedRule, ...]
    conditions: frozenset[BinnedCondition]
    rule_indices: Array  # uint8 (n_rows,): the first rule that matches each row.
    totals: Array  # float64 (n_rules + 1, width), as in kernels.py.
    scores: Array  # float64 (n_rules + 2,): the score of each rule, and then that of a rule with no rows.


class Insertion(NamedTuple):
    net_gain: float
    rule: BinnedRule
    insert_index: int


def build_search(
    sample: BinnedSample, bins: list[ColumnBins], max_conditions: int, min_rows: float, noise: float
) -> ListSearch:
    """Return a search that is more cautious with more `noise`, the fraction of the loss that no rule explains."""
    values = build_row_values(sample)
    prior = np.bincount(values.class_index, values.weight, FIRST_CLASS + max(sample.n_scores, 2))
    prior[WEIGHT] = prior.sum()
    prior *= (MIN_SMOOTHING + SMOOTHING_PER_NOISE * noise**2) / prior[WEIGHT]
    objective = ListObjective(prior, min_rows - 1e-6)  # The margin is for rounding in sums of weights.
    return ListSearch(objective, sample, bins, max_conditions, MIN_PENALTY_SCALE + (1 - MIN_PENALTY_SCALE) * noise)


def build_row_values(sample: BinnedSample) -> RowValues:
    # With one indicator, the event is the first class and all the other rows are the second.
    classes = sample.target.argmax(axis=1) if sample.n_scores > 1 else 1 - sample.target[:, 0]
    return RowValues(sample.weight, sample.count, (FIRST_CLASS + classes).astype(np.int32))


def assign_rows(
    sample: BinnedSample, values: RowValues, rules: tuple[BinnedRule, ...], width: int
) -> tuple[Array, Array]:
    """Return the index of the first rule that matches each row, and the totals of each rule."""
    rule_indices = np.full(len(sample.weight), len(rules), np.uint8)
    for index in reversed(range(len(rules))):
        rule_indices[sample.find_matching_rows(rules[index])] = index
    totals = np.zeros((len(rules) + 1, width))
    kernels.sum_by_rule(sample.find_matching_rows(()), rule_indices, values, totals)
    return rule_indices, totals


@dataclass(frozen=True, eq=False)
class ListSearch:
    objective: ListObjective
    sample: BinnedSample
    bins: list[ColumnBins]
    max_conditions: int
    penalty_scale: float

    def grow_rules(self, max_rules: int, rules: tuple[BinnedRule, ...] = ()) -> ListFit:
        """Insert the best rule into `rules` until the list has `max_rules` or no rule gains."""
        fit = self.build_fit(rules)
        parent_gains: dict[BinnedRule, float] = {}
        for _ in range(max_rules - len(rules) if self.bins and self.max_conditions else 0):
            insertion = self._find_new_rule(fit, parent_gains)
            if insertion is None or insertion.net_gain <= 0:
                break
            fit = self._insert_rule(fit, insertion)
            self.sample.prune_cache({(), *fit.rules})
        return fit

    def revise_rules(self, fit: ListFit, margin: float) -> ListFit:
        """Replace each rule by the best that differs in one condition or in its index, or drop it if none gains."""
        for rule in fit.rules:
            if rule not in fit.rules:
                continue
            reduced = self.build_fit(tuple(other for other in fit.rules if other != rule))
            shorter = [remove_condition(rule, condition) for condition in rule]
            best = self._find_insertion(reduced, rule)
            candidates = [self._find_insertion(reduced, other) for other in shorter if other]
            for parent in shorter:  # Another search could fit noise, so its result must be `margin` bits better.
                for item in self._extend_rule(reduced, parent, 1):
                    candidates.append(item._replace(net_gain=item.net_gain - margin))
            for candidate in candidates:
                if candidate.net_gain > best.net_gain + _MIN_IMPROVEMENT:
                    best = candidate
            fit = self._insert_rule(reduced, best) if best.net_gain > 0 else reduced
            self.sample.prune_cache({(), *fit.rules})
        return fit

    def build_fit(self, rules: tuple[BinnedRule, ...]) -> ListFit:
        """Return the fit of those of `rules` that any row reaches."""
        rule_indices, totals = assign_rows(self.sample, self.row_values, rules, len(self.objective.prior))
        if not totals[:-1, COUNT].all():
            return self.build_fit(tuple(rule for rule, count in zip(rules, totals[:, COUNT], strict=False) if count))
        scores = np.empty(len(totals) + 1)
        kernels.compute_scores(np.vstack([totals, np.zeros_like(totals[0])]), self.objective, scores)
        return ListFit(rules, frozenset().union(*rules), rule_indices, totals, scores)

    @cached_property
    def row_values(self) -> RowValues:
        return build_row_values(self.sample)

    def _insert_rule(self, fit: ListFit, insertion: Insertion) -> ListFit:
        index = insertion.insert_index
        return self.build_fit((*fit.rules[:index], insertion.rule, *fit.rules[index:]))

    def _find_new_rule(self, fit: ListFit, parent_gains: dict[BinnedRule, float]) -> Insertion | None:
        """Return the best rule from a beam search, or from extending a rule of `fit`. Updates `parent_gains`."""
        parents = [rule for rule in fit.rules if len(rule) < self.max_conditions]
        for rule in parent_gains.keys() - set(parents):
            del parent_gains[rule]
        stale = sorted(parent_gains, key=lambda rule: -parent_gains[rule])[:N_STALE_PARENTS]
        candidates = []
        for parent in [*stale, *(rule for rule in parents if rule not in parent_gains)]:
            extensions = self._extend_rule(fit, parent, 1)
            parent_gains[parent] = extensions[0].net_gain if extensions else -math.inf
            candidates += extensions

        beam = self._extend_rule(fit, (), BEAM_WIDTH)
        best_gain = -math.inf
        for _ in range(self.max_conditions - 1):
            if not beam or beam[0].net_gain <= best_gain:
                break
            best_gain = beam[0].net_gain
            candidates.append(beam[0])
            beam = _select_best(item for parent in beam for item in self._extend_rule(fit, parent.rule, BEAM_WIDTH))
        return next(iter(_select_best([*candidates, *beam])), None)

    def _compute_net_gain(self, fit: ListFit, rule: BinnedRule, gain: float) -> float:
        """Return `gain` less the penalties. A condition that another rule has was already selected, and costs less."""
        costs = [condition.cost for condition in rule if condition not in fit.conditions]
        n_shared = len(rule) - len(costs)
        column_cost = BITS_PER_COLUMN_COST * math.log(len(self.bins) + 1)
        penalty = BITS_PER_COST * sum(costs) + column_cost * (max(len(costs), 1) + SHARED_COST * n_shared)
        discount = LENGTH_DISCOUNT ** max(len(costs) - 1, 0) * SHARED_DISCOUNT**n_shared
        return gain * discount - penalty * self.penalty_scale

    def _find_insertion(self, fit: ListFit, rule: BinnedRule) -> Insertion:
        work = self._allocate_workspace(fit)
        kernels.sum_by_rule(self.sample.find_matching_rows(rule), fit.rule_indices, self.row_values, work.taken)
        gain, index = kernels.find_insertion(fit.totals, fit.scores, self.objective, work)
        return Insertion(self._compute_net_gain(fit, rule, gain), rule, index)

    def _extend_rule(self, fit: ListFit, parent: BinnedRule, n_best: int) -> list[Insertion]:
        """Return the `n_best` rules that add one condition to `parent`, best first."""
        shape = (len(self.bins), 2)
        best = kernels.BestConditions(
            np.full(shape, -np.inf), np.empty(shape), np.empty(shape, np.int64), np.empty((*shape, MAX_BINS), bool)
        )
        rows = self.sample.find_matching_rows(parent)
        work = self._allocate_workspace(fit)
        kernels.find_best_conditions(
            rows, fit.rule_indices, self.row_values, self._layout, fit.totals, fit.scores, self.objective, work, best
        )
        insertions = []
        for flat_index in np.argsort(-best.net_gain, axis=None, kind="stable")[:n_best].tolist():
            column, side = divmod(flat_index, 2)
            if best.net_gain[column, side] == -np.inf:
                break
            mask = best.bin_mask[column, side, : self._layout.n_bins[column]]
            if not self.bins[column].is_ordered:
                for other in parent:
                    mask = mask & other.bin_mask if other.column == column else mask
            cost = float(best.cost[column, side])
            rule = add_condition(parent, BinnedCondition(column, mask.tobytes(), cost))
            net_gain = self._compute_net_gain(
                fit, rule, best.net_gain[column, side] + self._layout.bits_per_cost * cost
            )
            insertions.append(Insertion(net_gain, rule, int(best.insert_index[column, side])))
        return insertions

    def _allocate_workspace(self, fit: ListFit) -> kernels.Workspace:
        n_rules, width = fit.totals.shape
        if n_rules not in self._workspaces:
            self._workspaces.clear()
            self._workspaces[n_rules] = kernels.Workspace(
                histogram=np.zeros((self._layout.n_bins.max(), n_rules, width)),
                bin_count=np.zeros(MAX_BINS),
                taken=np.empty((n_rules, width)),
                change=np.empty(n_rules),
                vectors=np.empty((2, width)),
                order=np.empty(MAX_BINS, np.int64),
                keys=np.empty(MAX_BINS),
                spread=np.empty(width),
            )
        self._workspaces[n_rules].taken[:] = 0
        return self._workspaces[n_rules]

    @cached_property
    def _workspaces(self) -> dict[int, kernels.Workspace]:
        return {}

    @cached_property
    def _layout(self) -> ColumnLayout:
        cut_cost = np.zeros((len(self.bins), MAX_BINS))
        for column, bins in enumerate(self.bins):
            if bins.cut_costs is not None:
                cut_cost[column, 1 : 1 + len(bins.cut_costs)] = bins.cut_costs
        n_bins = np.array([len(bins.is_occupied) for bins in self.bins])
        is_ordered = np.array([bins.is_ordered for bins in self.bins])
        return ColumnLayout(
            self.sample.codes_by_column, n_bins, is_ordered, cut_cost, CATEGORY_COST, BITS_PER_COST * self.penalty_scale
        )


def _select_best(insertions: Iterable[Insertion]) -> list[Insertion]:
    """Return the BEAM_WIDTH best insertions of distinct rules, best first."""
    best_by_rule: dict[BinnedRule, Insertion] = {}
    for insertion in sorted(insertions, key=lambda item: -item.net_gain):
        best_by_rule.setdefault(insertion.rule, insertion)
    return list(best_by_rule.values())[:BEAM_WIDTH]
