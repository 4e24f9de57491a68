"""Fitting integer points to fixed rules: the last stage of training, and all of `refresh`.

During the fit, a locked rule is held at the nearest points that the data supports, and its own points are restored
afterwards. If it were held at points that the data contradicts, the other rules would move to cancel it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from treegen.data.outliers import clip_group_counts, is_outlier_pattern
from treegen.errors import DataError
from treegen.metrics.deviance import compute_unit_variance
from treegen.model.counts import MEAN, SQUARED_ERROR, WEIGHT, merge_counts
from treegen.model.ensemble import Ensemble
from treegen.model.monotone import find_rule_edges
from treegen.model.overrides import find_override_rules
from treegen.model.rule_trees import with_points
from treegen.model.statistics import LeafCounts
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.training.binned.dataset import compute_step_unit
from treegen.training.binned.kernels import IDENTITY, LINK_BY_DEVIANCE, LOGISTIC, SOFTMAX
from treegen.training.binned.rules import INTERCEPT_RULE, BinnedCondition, BinnedRule, BinnedSample
from treegen.training.presets import normalize_class_weights
from treegen.training.scorecard.solver import PRIORS, ScorecardFit, ScorecardObjective, fit_points

_LINK_CODES = {"identity": IDENTITY, "logistic": LOGISTIC, "softmax": SOFTMAX}
_TOLERANCE = 1e-4
_MAX_STEPS = 200
_ROUNDING_ERROR = 1e-7  # In a standardized mean that a database computed.
_MINOR_FRACTION = 0.3  # A class is minor for a rule below this fraction of the rule's largest points.
_SIGNIFICANT_Z_SCORE = 2.0
_MIN_OUTLIER_LIFT = 5  # Outliers are a pattern if they are this many times as frequent under a rule as overall.


@dataclass(frozen=True)
class PointsFit:
    """Unrounded points, in log odds or in standard deviations of the target."""

    objective: ScorecardObjective
    sample: BinnedSample
    scorecard: ScorecardFit
    tree_indices: list[int]  # The tree of each of `scorecard.rules[1:]`. Rules that match no row are omitted.
    center: float
    spread: float
    step_units: Array  # float64 (n_rules, 1): the steps that the points of each rule are for. It is 1 without a slope.

    def compute_points(self, scale: float) -> Array:
        """Return float64 (n_rules, n_scores): each rule's points, or those of one step, at `scale` points per unit."""
        return self.scorecard.points[1:] * self.spread * scale / self.step_units

    def fix_points(self, points: Mapping[int, Array], scale: float) -> PointsFit:
        """Return the fit in which the rules at some indices have `points`, in the unit of `compute_points`."""
        rules = self.scorecard.rules
        fixed = {rules[row + 1]: item * self.step_units[row] / (self.spread * scale) for row, item in points.items()}
        objective = replace(self.objective, fixed_points={**self.objective.fixed_points, **fixed})
        scorecard = fit_points(
            objective, self.sample, rules, self.scorecard.points, _TOLERANCE, _MAX_STEPS, self.scorecard.design
        )
        return replace(self, objective=objective, scorecard=scorecard)

    @property
    def residual_deviation(self) -> float:
        return math.sqrt(self.scorecard.dispersion) * self.spread


def fit_unrounded_points(model: Ensemble, groups: LeafCounts) -> PointsFit:
    steps = np.zeros(groups.leaves.shape, np.uint16)
    for index, tree in enumerate(model.trees):
        steps[:, index] = tree.rule.multipliers[groups.leaves[:, index]]
    tree_indices = np.flatnonzero(groups.row_counts @ steps).tolist()
    trees = [model.trees[index] for index in tree_indices]
    steps = steps[:, tree_indices]
    counts = groups.counts
    if bounds := model.settings.clip_bounds:
        counts = _clip_isolated_outliers(groups, steps > 0, bounds)
    steps, counts = _pool_equal_patterns(steps, counts, regression=model.schema.is_regression)
    sample, center, spread = _build_sample(model, steps > 0, counts)

    link = _LINK_CODES.get(model.transform.link, LINK_BY_DEVIANCE[model.settings.deviance or "poisson"])
    signs = [_find_required_sign(model, model.trees[index]) for index in tree_indices]
    conditions = [BinnedCondition(column, bytes([0, 1]), sign=sign) for column, sign in enumerate(signs)]
    rules = (INTERCEPT_RULE, *((condition,) for condition in conditions))
    step_units = np.ones((len(trees), 1))
    multipliers = {}
    for column, tree in enumerate(trees):
        if tree.slope:
            step_units[column] = compute_step_unit(steps[:, column], sample.count)
            multipliers[rules[column + 1]] = steps[:, column] / step_units[column]
    sample = replace(sample, given_multipliers=multipliers)
    objective = ScorecardObjective(link, PRIORS[link], (model.schema.event or 0) if link == SOFTMAX else 0)
    scorecard = solve_points(objective, sample, rules)

    locked = [row for row, tree in enumerate(trees, 1) if tree.rule.number in model.settings.locked_rules]
    if locked:
        unit = spread * model.transform.scale
        locked_rules = [rules[row] for row in locked]
        written = np.array([trees[row - 1].rule.value * step_units[row - 1] for row in locked]) / unit
        # A rule's effect lies between its fit beside the locked rules only, and its fit beside all the rules.
        marginal = solve_points(objective, sample, (INTERCEPT_RULE, *locked_rules)).points[1:]
        joint = scorecard.points[locked]
        if link == SOFTMAX:  # Only differences between classes count.
            written, marginal, joint = (p - p.mean(axis=1, keepdims=True) for p in (written, marginal, joint))
        supported = written.clip(np.minimum(marginal, joint), np.maximum(marginal, joint))
        if np.abs(supported - joint).max() * unit > model.settings.point_step:
            objective = replace(objective, fixed_points=dict(zip(locked_rules, supported, strict=True)))
            scorecard = solve_points(objective, sample, rules)
    return PointsFit(objective, sample, scorecard, tree_indices, center, spread, step_units)


def solve_points(objective: ScorecardObjective, sample: BinnedSample, rules: tuple[BinnedRule, ...]) -> ScorecardFit:
    """Fit the points of `rules`, whose first is `INTERCEPT_RULE`, from zero to convergence."""
    # The penalty depends on the points. Starting from zero at its full strength could hold them there.
    weak_objective = replace(objective, prior=objective.prior._replace(strength=0.05))
    fit = fit_points(weak_objective, sample, rules, np.zeros((len(rules), sample.n_scores)), max_steps=20)
    fit = fit_points(objective, sample, rules, fit.points, _TOLERANCE, _MAX_STEPS, fit.design)
    if objective.link != SOFTMAX:
        return fit
    sparse_objective = replace(objective, class_masks=dict(zip(rules[1:], _select_scored_classes(fit), strict=True)))
    return fit_points(sparse_objective, sample, rules, fit.points, _TOLERANCE, _MAX_STEPS, fit.design)


def round_to_integer_points(model: Ensemble, fit: PointsFit) -> Ensemble:
    """Return `model` with the points of `fit` as multiples of its point step. The base points absorb the rounding."""
    step = model.settings.point_step
    scale = model.transform.scale
    trees = list(model.trees)
    points = np.round(fit.compute_points(scale) / step) * step + 0.0
    # The rounding error of a slope grows with each step, so the other rules are fitted again to offset it.
    if slope_points := {row: points[row] for row, index in enumerate(fit.tree_indices) if trees[index].slope}:
        fit = fit.fix_points(slope_points, scale)
        points = np.where(points == 0, 0, np.round(fit.compute_points(scale) / step) * step) + 0.0
    for index, rule_points in zip(fit.tree_indices, points, strict=True):
        if trees[index].rule.number not in model.settings.locked_rules:
            trees[index] = with_points(trees[index], rule_points)
    return _fit_base_points(replace(model, trees=tuple(trees)), fit, points)


def fit_intercept(model: Ensemble, groups: LeafCounts) -> Ensemble:
    """Return `model` with only its base points fitted again. An override counts as the points that the rows support."""
    overrides = find_override_rules(model)
    fit = fit_unrounded_points(model.with_settings(locked_rules=()), groups)
    points = fit.compute_points(model.transform.scale)
    for row, index in enumerate(fit.tree_indices):
        if model.trees[index].rule.number not in overrides:
            points[row] = model.trees[index].rule.value
    return _fit_base_points(model, fit, points)


def _fit_base_points(model: Ensemble, fit: PointsFit, points: Array) -> Ensemble:
    """Return `model` with the best base points, given `points`, float64 (n_rules, n_scores), for the rules of `fit`."""
    transform = model.transform
    step = model.settings.point_step
    fit = fit.fix_points(dict(enumerate(points)), transform.scale)
    base = fit.scorecard.points[0]
    if fit.objective.link == SOFTMAX:
        base = base - base.max()
    if transform.non_negative:
        zero = -fit.center / fit.spread
        transform = replace(transform, non_negative=bool(fit.sample.target.min() >= zero - _ROUNDING_ERROR))
        base = base + _compute_balancing_shift(fit, zero) if transform.non_negative else base
    base = np.round(((base * fit.spread + fit.center) * transform.scale + transform.offset) / step) * step + 0.0
    return replace(model, transform=replace(transform, base=tuple(base.tolist())))


def _compute_balancing_shift(fit: PointsFit, zero: float) -> float:
    """Return the change of the base points after which the predictions, raised to `zero`, have the target's mean."""
    sample = fit.sample
    scores = sample.target[:, 0] + fit.scorecard.derivatives[0] / sample.weight - zero
    expected = sample.weight @ (sample.target[:, 0] - zero)
    shift = 0.0
    for _ in range(_MAX_STEPS):  # Newton's method, which converges from above on a convex function.
        is_positive = scores + shift > 0
        excess = sample.weight @ np.maximum(scores + shift, 0) - expected
        if excess <= _TOLERANCE * expected or not is_positive.any():
            break
        shift -= excess / sample.weight[is_positive].sum()
    return shift


def _clip_isolated_outliers(groups: LeafCounts, matches: Array, bounds: tuple[float, float]) -> Array:
    """Return `groups.counts` clipped to `bounds`, except under rules where outliers are concentrated.

    `matches` is bool (n_groups, n_rules).
    """
    clipped_counts, is_outlier = clip_group_counts(groups.counts, bounds)
    outlier_counts = (groups.row_counts * is_outlier) @ matches
    outlier_rate = groups.row_counts @ is_outlier / groups.n_rows
    row_counts = groups.row_counts @ matches
    is_pattern = is_outlier_pattern(outlier_counts, row_counts)
    is_pattern &= outlier_counts >= _MIN_OUTLIER_LIFT * outlier_rate * row_counts
    return np.where(matches[:, is_pattern].any(axis=1, keepdims=True), groups.counts, clipped_counts)


def _pool_equal_patterns(steps: Array, counts: Array, *, regression: bool) -> tuple[Array, Array]:
    """Merge the groups with equal rows in `steps`, uint (n_groups, n_rules), and drop those with no weight."""
    has_weight = (counts[:, WEIGHT] if regression else counts.sum(axis=1)) > 0
    steps = steps[has_weight]
    patterns = np.zeros(len(steps), np.int64)
    for column in steps.T:
        if patterns.max(initial=0) >= 2**46:  # Renumbering frees bits for more rules.
            patterns = np.unique(patterns, return_inverse=True)[1]
        patterns = (int(column.max(initial=1)) + 1) * patterns + column
    _, first_groups, patterns = np.unique(patterns, return_index=True, return_inverse=True)
    pooled_counts = merge_counts(counts[has_weight], patterns, len(first_groups), is_regression=regression)
    return steps[first_groups], pooled_counts


def _build_sample(model: Ensemble, matches: Array, counts: Array) -> tuple[BinnedSample, float, float]:
    """Return the solver's input, and the center and spread that standardize a numeric target."""
    codes = np.ascontiguousarray(matches, np.uint8)
    duplicates = model.settings.duplicates_per_row
    if model.schema.classes:
        totals = counts * normalize_class_weights(model.settings.class_weights, counts.sum(axis=0))
        weights = totals.sum(axis=1)
        if model.n_scores == 1 and model.transform.cutoff:
            totals = totals[:, [model.transform.cutoff.positive]]
        return BinnedSample(codes, totals / weights[:, None], weights / duplicates, counts.sum(axis=1)), 0.0, 1.0

    weights = counts[:, WEIGHT].copy()
    means = counts[:, MEAN]
    center = float(means[0] + np.average(means - means[0], weights=weights))
    if model.transform.link == "exp":
        if center <= 0 or means.min() < -_ROUNDING_ERROR * center:
            raise DataError(
                f"The scorecard multiplies rates, so {model.schema.target!r} must not be negative, nor always 0."
            )
        deviance = model.settings.deviance or "poisson"
        ratios = (means / center).clip(0)
        pearson = counts[:, SQUARED_ERROR] / center**2 / compute_unit_variance(deviance, ratios.clip(_ROUNDING_ERROR))
        target = ratios[:, None]
        sample = BinnedSample(codes, target, weights / duplicates, weights, pearson.sum() / (2 * duplicates))
        return sample, math.log(center), 1.0
    # math.hypot neither overflows nor underflows, whatever the magnitude of the target.
    within_groups = math.sqrt(counts[:, SQUARED_ERROR].sum())
    spread = math.hypot(within_groups, *(np.sqrt(weights) * (means - center))) / math.sqrt(weights.sum()) or 1.0
    loss_within_groups = (within_groups / spread) ** 2 / (2 * duplicates)
    target = ((means - center) / spread)[:, None]
    return BinnedSample(codes, target, weights / duplicates, weights, loss_within_groups), center, spread


def _find_required_sign(model: Ensemble, tree: Tree) -> int:
    """Return the sign of points that keeps an unlocked rule monotone, or 0 if there is no single such sign."""
    if not model.settings.monotone or tree.rule.number in model.settings.locked_rules:
        return 0
    signs: set[int] = set()
    for index, feature in zip(tree.input_indices, tree.inputs, strict=True):
        if direction := model.settings.monotone.get(feature.name):
            signs.update(edge * (1 if direction == "up" else -1) for edge in find_rule_edges(tree.rule, index))
    sign = int(signs.pop()) if len(signs) == 1 else 0
    cutoff = model.transform.cutoff
    scores_other_class = model.n_scores == 1 and cutoff is not None and cutoff.positive != model.schema.event
    return -sign if scores_other_class else sign


def _select_scored_classes(fit: ScorecardFit) -> Array:
    """Return bool (n_rules, n_classes). Only differences count, so a rule omits its median class and those near it."""
    points = fit.points[1:]
    distance = np.abs(points - np.sort(points, axis=1)[:, points.shape[1] // 2, None])
    is_significant = distance**2 > _SIGNIFICANT_Z_SCORE**2 * fit.variance[1:]
    return (distance > _MINOR_FRACTION * distance.max(axis=1, keepdims=True)) | is_significant
