"""Ridge-penalized Newton fit of the points of fixed rules, in log odds or standard deviations of the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from treegen.model.structure import Array
from treegen.training.binned.kernels import GAMMA, IDENTITY, LOG_LINKS, LOGISTIC, POISSON, SOFTMAX
from treegen.training.binned.rules import BinnedRule, BinnedSample, compute_rule_sign
from treegen.training.scorecard import kernels


class RidgePrior(NamedTuple):
    """The ridge penalty is `strength` over the variance of the points, so strong rules are shrunk less."""

    strength: float  # A value above 1 compensates for the selection bias of the search.
    points_std: float  # The prior standard deviation of the points.
    min_ridge: float  # Keeps the points finite under perfect separation.
    max_ridge_per_row: float  # Keeps the penalty from outweighing a small table.

    def compute_ridges(
        self, points: Array, fitted: list[int], dispersion: float, n_samples: float
    ) -> tuple[float, Array]:
        """Return the ridge for a new rule, and float64 (n_rules,) for `points`. `fitted` has the free rows."""
        squares = (points * points).sum(axis=1) / points.shape[1]
        total = squares[fitted].sum() + _PRIOR_PSEUDOCOUNT * self.points_std**2
        variance = total / (len(fitted) + _PRIOR_PSEUDOCOUNT)
        ridge = max(min(dispersion * self.strength / variance, self.max_ridge_per_row * n_samples), self.min_ridge)
        return float(ridge), ridge / (1 - _OWN_VARIANCE_FRACTION + _OWN_VARIANCE_FRACTION * squares / variance)


PRIORS = {
    IDENTITY: RidgePrior(strength=5.0, points_std=0.3, min_ridge=0.0, max_ridge_per_row=0.06),
    LOGISTIC: RidgePrior(strength=2.0, points_std=0.7, min_ridge=0.1, max_ridge_per_row=0.02),
    SOFTMAX: RidgePrior(strength=0.7, points_std=0.7, min_ridge=0.05, max_ridge_per_row=0.02),
    POISSON: RidgePrior(strength=1.3, points_std=0.4, min_ridge=0.01, max_ridge_per_row=0.06),
    GAMMA: RidgePrior(strength=1.3, points_std=0.4, min_ridge=0.0, max_ridge_per_row=0.06),
}

_OWN_VARIANCE_FRACTION = 0.35  # Of a rule's prior variance, this much is from its own points, and the rest from all.
_PRIOR_PSEUDOCOUNT = 2
_MIN_DISPERSION = 1e-6
_SOFTMAX_DAMPING = 0.7  # Each class's Newton step ignores the other classes, so together they overshoot.
_MAX_STEP_SIZE = 4.0  # In log odds.


@dataclass(frozen=True)
class ScorecardObjective:
    link: int
    prior: RidgePrior
    event: int  # The score that monotone constraints apply to.
    fixed_points: Mapping[BinnedRule, Array] = field(default_factory=dict)  # float64 (n_scores,), held constant.
    class_masks: Mapping[BinnedRule, Array] = field(default_factory=dict)  # bool (n_scores,): the scored classes.

    def clip_points(self, rules: Sequence[BinnedRule], points: Array) -> Array:
        bounds = self.compute_bounds(rules, points.shape[1])
        return points if bounds is None else points.clip(*bounds)

    def compute_bounds(self, rules: Sequence[BinnedRule], n_scores: int) -> tuple[Array, Array] | None:
        """Return any bounds on the points. A rule on a monotone column scores only the event, and with one sign."""
        if not (self.fixed_points or self.class_masks or any(item.sign for rule in rules for item in rule)):
            return None
        low = np.full((len(rules), n_scores), -np.inf)
        high = np.full((len(rules), n_scores), np.inf)
        for index, rule in enumerate(rules):
            if rule in self.fixed_points:
                low[index] = high[index] = self.fixed_points[rule]
            elif sign := compute_rule_sign(rule):
                low[index] = high[index] = 0
                (high if sign > 0 else low)[index, self.event] = sign * np.inf
            elif rule in self.class_masks:
                excluded = ~self.class_masks[rule]
                low[index, excluded] = high[index, excluded] = 0
        return low, high


@dataclass(frozen=True, eq=False)
class ScorecardFit:
    """Rules with their points, and the derivatives of the loss there. The first rule is `INTERCEPT_RULE`."""

    rules: tuple[BinnedRule, ...]
    points: Array  # float64 (n_rules, n_scores)
    design: Array  # float32 (n_rules, n_rows)
    derivatives: Array  # float64 (2 * n_scores, n_rows), as in kernels.py.
    intercept_sums: Array  # float64 (2 * n_scores,): the gradients and second derivatives of all the rows.
    loss: float
    dispersion: float
    ridge: float
    gradient: Array  # float64 (n_scores, n_rules), including the penalty. It is 0 for points at a bound.
    inverse_hessian: Array  # float64 (n_scores, n_rules, n_rules), restricted to the points not at a bound.

    @cached_property
    def newton_step(self) -> Array:
        return -np.einsum("kij,kj->ik", self.inverse_hessian, self.gradient)

    @property
    def variance(self) -> Array:
        """The variance of `points`, in units of the dispersion. It is 0 for points at a bound."""
        return np.einsum("kii->ik", self.inverse_hessian)

    @cached_property
    def removal_loss(self) -> Array:
        """The estimated increase in loss from removing each rule and refitting the others."""
        variance = self.variance
        increases = np.divide(self.points**2, variance, out=np.zeros_like(variance), where=variance > 0)
        return increases.sum(axis=1) / (2 * self.dispersion)

    def estimate_points_without(self, index: int) -> Array:
        """Return the points of the other rules, adjusted for the removal of rule `index`."""
        covariance = self.inverse_hessian[:, index].T
        variance = covariance[index]
        shift = np.divide(self.points[index], variance, out=np.zeros_like(variance), where=variance > 0)
        return np.delete(self.points - covariance * shift, index, axis=0)


def compute_loss(
    objective: ScorecardObjective, sample: BinnedSample, design: Array, points: Array
) -> tuple[float, Array]:
    """Return the loss and its derivatives, as in kernels.py."""
    derivatives = np.empty((2 * points.shape[1], len(sample.weight)))
    points = np.ascontiguousarray(points)
    loss = kernels.compute_derivatives(design, points, objective.link, sample.target, sample.weight, derivatives)
    return loss + sample.loss_within_rows, derivatives


def fit_points(
    objective: ScorecardObjective,
    sample: BinnedSample,
    rules: tuple[BinnedRule, ...],
    points: Array,
    tolerance: float = 1.0,
    max_steps: int = 6,
    design: Array | None = None,
) -> ScorecardFit:
    """Take Newton steps from `points` until the next would reduce the loss by less than `tolerance`."""
    design = sample.build_design(rules) if design is None else design
    (n_rules, n_scores) = points.shape
    bounds = objective.compute_bounds(rules, n_scores)
    points = points.clip(*bounds) if bounds else points
    loss, derivatives = compute_loss(objective, sample, design, points)
    fixed = objective.fixed_points
    fitted = [index for index in range(1, n_rules) if not (fixed and rules[index] in fixed)]
    block = np.empty(kernels.BLOCK_ROWS)
    for steps_left in reversed(range(max_steps + 1)):
        dispersion = _estimate_dispersion(objective.link, sample, loss, derivatives)
        ridge, penalty = objective.prior.compute_ridges(points, fitted, dispersion, sample.total_weight)
        penalty[0] = 1e-6  # The intercept is almost unpenalized.

        gradient = np.zeros((n_scores, n_rules))
        hessian = np.zeros((n_scores, n_rules, n_rules))
        kernels.build_normal_equations(design, derivatives, block, gradient, hessian)
        diagonal = hessian.reshape(n_scores, -1)[:, :: n_rules + 1]  # A view.
        totals = np.concatenate([gradient[:, 0], diagonal[:, 0]])
        diagonal += diagonal * 1e-10 + penalty
        gradient += penalty * points.T
        if bounds:
            is_free = ~(((points <= bounds[0]).T & (gradient >= 0)) | ((points >= bounds[1]).T & (gradient <= 0)))
            both_free = is_free[:, :, None] & is_free[:, None, :]
            inverse_hessian = np.linalg.inv(np.where(both_free, hessian, np.eye(n_rules))) * both_free
            gradient *= is_free
        else:
            inverse_hessian = np.linalg.inv(hessian)
        fit = ScorecardFit(
            rules, points, design, derivatives, totals, loss, dispersion, ridge, gradient, inverse_hessian
        )
        if not steps_left or -(fit.newton_step.T * fit.gradient).sum() / 2 < tolerance * dispersion:
            break

        step = _clip_newton_step(objective, fit.newton_step)
        for _ in range(8):
            points = (fit.points + step).clip(*bounds) if bounds else fit.points + step
            loss, derivatives = compute_loss(objective, sample, design, points)
            if loss + (penalty @ (points**2 - fit.points**2)).sum() / 2 <= fit.loss:
                break
            step = step / 2
        else:
            break
    return fit


def _estimate_dispersion(link: int, sample: BinnedSample, loss: float, derivatives: Array) -> float:
    if link in LOG_LINKS:  # Pearson's estimate, since the deviance of small counts is biased.
        loss = float((derivatives[0] ** 2 / derivatives[1].clip(1e-300)).sum()) / 2 + sample.loss_within_rows
    elif link != IDENTITY:
        return 1.0
    return max(2 * loss / sample.total_weight, _MIN_DISPERSION)


def _clip_newton_step(objective: ScorecardObjective, step: Array) -> Array:
    if objective.link == IDENTITY:
        return step
    if objective.link == SOFTMAX:
        step = step * _SOFTMAX_DAMPING
    return step * _MAX_STEP_SIZE / max(np.abs(step).max(), _MAX_STEP_SIZE)
