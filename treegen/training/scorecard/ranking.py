"""Ranking candidate rules by their gain when all the points of a scorecard are refitted."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treegen.model.structure import Array
from treegen.training.binned.kernels import IDENTITY
from treegen.training.binned.rules import BinnedRule, BinnedSample, find_slope
from treegen.training.scorecard import kernels
from treegen.training.scorecard.penalties import compute_net_gain
from treegen.training.scorecard.solver import ScorecardFit, ScorecardObjective

MAX_CORRELATION = 0.9  # Between any two rules.
MAX_OPPOSED_CORRELATION = 0.75  # Between two rules whose points offset each other.
MAX_SLOPE_CORRELATION = 0.99  # Between two slopes, whose difference can matter: gross and net weight, say.
_MIN_GAIN = 0.05


class RuleCandidate(NamedTuple):
    rule: BinnedRule
    points: Array  # float64 (n_rules + 1, n_scores): the scorecard's points with `rule` appended.
    design: Array  # float32 (1, n_rows), for `rule` alone.


@dataclass(frozen=True, eq=False)
class RuleRanker:
    objective: ScorecardObjective
    sample: BinnedSample
    n_columns: int
    min_rows: float

    def choose_rule(self, fit: ScorecardFit, rules: list[BinnedRule]) -> tuple[RuleCandidate | None, list[BinnedRule]]:
        """Return the admissible rule with the largest net gain, if any, and the runners-up in descending net gain."""
        rules = [rule for rule in dict.fromkeys(rules) if rule not in fit.rules]
        sums = np.zeros((len(rules), len(fit.rules) + 2, self.sample.n_scores))

        def sum_chunk(chunk: slice, worker: int) -> None:
            table = self.sample.encode_rules(rules[chunk])
            values, products = np.empty((2, kernels.BLOCK_ROWS), np.float32)
            kernels.sum_overlaps(table, fit.design, fit.derivatives, values, products, sums[chunk])

        self.sample.run_in_chunks(sum_chunk, len(rules))
        overlap = sums[:, :-2]
        explained = np.einsum("kij,cjk->cik", fit.inverse_hessian, overlap)
        gradient = sums[:, -1] + (overlap * fit.newton_step).sum(axis=1)
        curvature = np.maximum(sums[:, -2] - (overlap * explained).sum(axis=1), 0) + fit.ridge
        points = self.objective.clip_points(rules, -gradient / curvature)
        gains = ((points**2 * curvature).sum(axis=1) / (2 * fit.dispersion)).tolist()
        net_gains = {
            index: compute_net_gain(rules[index], gain, self.n_columns)
            for index, gain in enumerate(gains)
            if gain > _MIN_GAIN
        }
        order = sorted(net_gains, key=net_gains.__getitem__, reverse=True)
        for position, index in enumerate(order):
            refitted = np.concatenate([fit.points - explained[index] * points[index], points[index : index + 1]])
            candidate = RuleCandidate(rules[index], refitted, self.sample.build_design([rules[index]]))
            if self._is_admissible(candidate, fit):
                return candidate, [rules[other] for other in order[position + 1 :]]
        return None, []

    def _is_admissible(self, candidate: RuleCandidate, fit: ScorecardFit) -> bool:
        """Return whether `candidate` has enough rows on each side, and is not too correlated with a rule of `fit`."""
        counts = self.sample.count
        correlations = np.zeros(len(fit.rules))
        support = kernels.compute_correlations(
            candidate.design[0], fit.design, counts, np.empty(len(counts)), correlations
        )
        has_slope = find_slope(candidate.rule) is not None  # A slope may span all the rows.
        if support < self.min_rows or (self.sample.total_count - support < self.min_rows and not has_slope):
            return False
        for index in np.flatnonzero(np.abs(correlations) > MAX_OPPOSED_CORRELATION).tolist():
            if self.objective.link == IDENTITY and has_slope and find_slope(fit.rules[index]):
                limit = MAX_SLOPE_CORRELATION
            elif correlations[index] * (candidate.points[index] @ candidate.points[-1]) < 0:
                limit = MAX_OPPOSED_CORRELATION
            else:
                limit = MAX_CORRELATION
            if abs(correlations[index]) > limit:
                return False
        return True
