"""Greedy rule search: add the best rule at each step, prune the weakest, and try a replacement for each."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from treegen.training.binned.kernels import IDENTITY, LOG_LINKS, LOGISTIC
from treegen.training.binned.rules import (
    INTERCEPT_RULE,
    BinnedRule,
    BinnedSample,
    add_condition,
    compute_rule_sign,
    find_slope,
    remove_condition,
)
from treegen.training.scorecard.extensions import ConditionSpace, ExtensionScanner
from treegen.training.scorecard.penalties import compute_net_gain
from treegen.training.scorecard.ranking import RuleCandidate, RuleRanker
from treegen.training.scorecard.solver import ScorecardFit, ScorecardObjective, fit_points

OVERGROWTH_FACTOR = 1.3  # This multiple of the requested rules is grown before pruning.
MIN_SURPLUS_RULES = 4
N_COMPETITORS = 3  # Runners-up are extended once, since a condition may gain only in an interaction.
# Each step scans the new parents, and at least this many of those that gained most at their last scan.
MIN_RESCANNED_PARENTS = 5
_RESCANNED_CELLS = 150_000  # A small table has more rescanned, up to this many cells in all.
ROW_TOLERANCE = 1e-6  # For rounding in sums of weights.
_MAX_RESIDUAL_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class RuleSearch:
    objective: ScorecardObjective
    sample: BinnedSample
    space: ConditionSpace
    max_conditions: int
    min_rows: float

    def grow_rules(self, n_rules: int, fit: ScorecardFit) -> ScorecardFit:
        """Return a scorecard with at most `n_rules` learned rules, starting from a `fit` with no more than that."""
        n_grown = max(math.ceil(n_rules * OVERGROWTH_FACTOR), n_rules + MIN_SURPLUS_RULES) if n_rules else 0
        fit = self.add_rules(fit, n_grown - len(self._get_learned_indices(fit)))
        fit = self.prune_rules(self._rewrite_exceptions(fit), n_rules)
        fit = self._refine_rules(fit, self.get_learned_rules(fit))
        rewritten = self._merge_halves(self._rewrite_exceptions(fit))
        return self._refine_rules(rewritten, [rule for rule in rewritten.rules if rule not in fit.rules])

    def add_rules(self, fit: ScorecardFit, count: int) -> ScorecardFit:
        for grown in islice(self.iter_growth(fit), count):
            fit = grown
        return fit

    def iter_growth(self, fit: ScorecardFit) -> Iterator[ScorecardFit]:
        """Add the best rule to `fit` and yield the result, until no rule is admissible."""
        runners_up = list[BinnedRule]()
        last_gains = dict[BinnedRule, float]()
        neighbors = list(self._iter_neighbors(self.get_learned_rules(fit)))
        while self.max_conditions and self.space.bins:
            parents = self._select_parents([*neighbors, *runners_up])
            scanned = sorted((rule for rule in parents[1:] if rule in last_gains), key=last_gains.__getitem__)
            skipped = set(scanned[: -max(MIN_RESCANNED_PARENTS, _RESCANNED_CELLS // self.sample.codes.size)])
            parents = [rule for rule in parents if rule not in skipped]
            extensions = self._scanner.find_extensions(fit, parents)
            last_gains.update(zip(parents, extensions.parent_gains, strict=True))
            best, others = self._ranker.choose_rule(fit, extensions.rules)
            if best:
                fit = self._add_rule(fit, best)
                neighbors += self._iter_neighbors([best.rule])
                runners_up = others[:N_COMPETITORS]
                # A single condition is scanned on one side only, but may interact on the other.
                singles = [rule[0] for rule in runners_up if len(rule) == 1 and not find_slope(rule)]
                runners_up += [(condition.negate(self.space.bins[condition.column]),) for condition in singles]
                yield fit
            elif skipped:  # A skipped parent may still have an admissible extension.
                last_gains.clear()
            else:
                return

    def prune_rules(self, fit: ScorecardFit, n_rules: int) -> ScorecardFit:
        while len(self._get_learned_indices(fit)) > n_rules:
            fit = self._remove_rule(fit, self._get_learned_indices(fit)[int(np.argmin(self._compute_net_gains(fit)))])
        return fit

    def _refine_rules(self, fit: ScorecardFit, rules: Iterable[BinnedRule]) -> ScorecardFit:
        """Replace each of `rules` in turn by the best rule that differs in at most one condition."""
        for rule in rules:
            reduced = self._remove_rule(fit, fit.rules.index(rule))
            parents = self._select_parents([rule, *(remove_condition(rule, condition) for condition in rule)])
            extensions = self._scanner.find_extensions(reduced, parents)
            best, _ = self._ranker.choose_rule(reduced, [rule, *parents[1:], *extensions.rules])
            if best is None:
                fit = reduced
            elif best.rule != rule:
                fit = self._add_rule(reduced, best)
        return fit

    def _merge_halves(self, fit: ScorecardFit) -> ScorecardFit:
        """Replace "A and B" and "A and not B" by "A", unless the difference of their points is worth a rule."""
        for half in self.get_learned_rules(fit):
            for condition in half:
                general = remove_condition(half, condition)
                other = add_condition(general, condition.negate(self.space.bins[condition.column]))
                if condition.slope_bounds or not general or half not in fit.rules or other not in fit.rules:
                    continue
                reduced = self._remove_rule(fit, fit.rules.index(half))
                reduced = self._remove_rule(reduced, reduced.rules.index(other))
                candidate, _ = self._ranker.choose_rule(reduced, [general])
                merged = self._add_rule(reduced, candidate) if candidate else reduced
                if compute_net_gain(half, (merged.loss - fit.loss) / fit.dispersion, len(self.space.bins)) < 0:
                    fit = merged
        return fit

    def _rewrite_exceptions(self, fit: ScorecardFit) -> ScorecardFit:
        """Rewrite "A" as "A and not B" wherever "A and B" mostly cancels its points."""
        for exception in self.get_learned_rules(fit):
            for condition in () if find_slope(exception) else exception:
                general = remove_condition(exception, condition)
                index = self._find_cancelled_rule(fit, exception, general)
                narrower = add_condition(general, condition.negate(self.space.bins[condition.column]))
                if index is None or narrower in fit.rules or compute_rule_sign(narrower) is None:
                    continue
                reduced = self._remove_rule(fit, index)
                candidate, _ = self._ranker.choose_rule(reduced, [narrower])
                if candidate:
                    fit = self._add_rule(reduced, candidate)
        return fit

    def _find_cancelled_rule(self, fit: ScorecardFit, exception: BinnedRule, general: BinnedRule) -> int | None:
        """Return the index of `general` in `fit.rules` if `exception` mostly cancels it, and otherwise None."""
        if not general or exception not in fit.rules:
            return None
        signs = {general: 1}
        if len(general) == 1:  # A single condition may be stored as its negation.
            signs[(general[0].negate(self.space.bins[general[0].column]),)] = -1
        for variant, sign in signs.items():
            if variant in fit.rules:
                points = sign * fit.points[fit.rules.index(variant)]
                remainder = points + fit.points[fit.rules.index(exception)]
                if np.linalg.norm(remainder) < _MAX_RESIDUAL_FRACTION * np.linalg.norm(points):
                    return fit.rules.index(variant)
        return None

    def prune_insignificant_rules(self, fit: ScorecardFit) -> ScorecardFit:
        """Remove the weakest rule until no rule has a negative net gain."""
        while self._get_learned_indices(fit) and min(self._compute_net_gains(fit)) < 0:
            fit = self.prune_rules(fit, len(self._get_learned_indices(fit)) - 1)
        return fit

    def drop_uncertain_rules(self, fit: ScorecardFit, min_z_score: float) -> ScorecardFit:
        """Remove the weakest rule until the points of each are `min_z_score` standard errors from zero."""
        while indices := self._get_learned_indices(fit):
            weakest = min(indices, key=fit.removal_loss.item)
            if fit.removal_loss[weakest] >= min_z_score**2 / 2:
                break
            fit = self._remove_rule(fit, weakest)
        return fit

    def _compute_net_gains(self, fit: ScorecardFit) -> list[float]:
        return [
            compute_net_gain(fit.rules[index], fit.removal_loss.item(index), len(self.space.bins))
            for index in self._get_learned_indices(fit)
        ]

    def _get_learned_indices(self, fit: ScorecardFit) -> range:
        """Return the indices in `fit.rules` after the intercept and the locked rules."""
        return range(1 + len(self.objective.fixed_points), len(fit.rules))

    def get_learned_rules(self, fit: ScorecardFit) -> tuple[BinnedRule, ...]:
        return fit.rules[self._get_learned_indices(fit).start :]

    def fit_initial_scorecard(self) -> ScorecardFit:
        sample = self.sample
        locked = self.objective.fixed_points
        base = np.average(sample.target, axis=0, weights=sample.weight)
        if self.objective.link in LOG_LINKS:
            base = np.log(base.clip(1e-9))
        elif self.objective.link != IDENTITY:
            priors = base.clip(1e-9, 1 - 1e-9)
            base = np.log(priors / (1 - priors) if self.objective.link == LOGISTIC else priors)
        points = np.array([base, *locked.values()])
        return fit_points(self.objective, sample, (INTERCEPT_RULE, *locked), points, max_steps=30)

    def _add_rule(self, fit: ScorecardFit, candidate: RuleCandidate) -> ScorecardFit:
        rules = (*fit.rules, candidate.rule)
        points = candidate.points
        if self.objective.link != IDENTITY:  # Limit the step, which may overshoot where the loss is not quadratic.
            previous = np.vstack([fit.points, np.zeros_like(points[0])])
            points = previous + (points - previous) / max(1.0, np.abs(points - previous).max() / 3)
        design = np.concatenate([fit.design, candidate.design])
        return fit_points(self.objective, self.sample, rules, points, design=design)

    def _remove_rule(self, fit: ScorecardFit, index: int) -> ScorecardFit:
        rules = fit.rules[:index] + fit.rules[index + 1 :]
        design = np.concatenate([fit.design[:index], fit.design[index + 1 :]])
        return fit_points(self.objective, self.sample, rules, fit.estimate_points_without(index), design=design)

    def _iter_neighbors(self, rules: Iterable[BinnedRule]) -> Iterator[BinnedRule]:
        """Yield each rule, and its variants with one condition removed or negated."""
        for rule in rules:
            yield rule
            for condition in rule:
                yield remove_condition(rule, condition)
                yield add_condition(
                    remove_condition(rule, condition), condition.negate(self.space.bins[condition.column])
                )

    def _select_parents(self, rules: Iterable[BinnedRule]) -> list[BinnedRule]:
        """Return the intercept and the distinct `rules` that can take one more condition."""
        distinct = dict.fromkeys([INTERCEPT_RULE, *rules])
        return [rule for rule in distinct if len(rule) < self.max_conditions and compute_rule_sign(rule) is not None]

    @cached_property
    def _ranker(self) -> RuleRanker:
        return RuleRanker(self.objective, self.sample, len(self.space.bins), self.min_rows - ROW_TOLERANCE)

    @cached_property
    def _scanner(self) -> ExtensionScanner:
        min_rows = self.min_rows - ROW_TOLERANCE
        return ExtensionScanner(self.space, self.sample, min_rows, self.objective.event)
