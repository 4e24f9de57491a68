"""Selecting the number of rules by validation loss."""

import math
from dataclasses import replace
from itertools import chain, islice, product
from typing import NamedTuple

import numpy as np

from treegen.jit.threads import map_parallel
from treegen.model.metadata import PruningPathEntry
from treegen.model.structure import Array
from treegen.training.binned.dataset import N_FOLDS, SampleSplit, describe_splits
from treegen.training.binned.kernels import GAMMA, IDENTITY, LOGISTIC, POISSON
from treegen.training.scorecard.search import RuleSearch
from treegen.training.scorecard.slopes import ColumnSlopes
from treegen.training.scorecard.solver import ScorecardFit, compute_loss, fit_points

RULE_PENALTY = 0.0005  # Each rule must contribute this fraction of the best scorecard's loss reduction.
MAX_STEPS_WITHOUT_GAIN = 8  # After these, the search on a fold stops.
MIN_LOSS_REDUCTION = 2.0  # In log likelihood. A smaller reduction on held-out rows may be noise.
MAX_REDUCTION_RATIO = 3.0  # For that penalty, a regression's reduction counts as at most this times the remaining loss.
TOLERANCE_PER_RULE = 2.0  # In log likelihood, for each rule of the best regression beyond _FEW_RULES.
MIN_Z_SCORES = {LOGISTIC: 2.0, POISSON: 3.0, GAMMA: 3.0}  # Of the points of each rule.
MAX_NOISE_Z_SCORE = 4.0  # The best of many rules that only fit noise rarely reaches this.
MIN_SLOPE_GAIN = 0.002  # Without slopes, as a fraction of the lesser of the loss and its reduction.
SLOPE_NOISE_FACTOR = 1.5  # The noise of that gain is about this times the loss, over the root of the row count.
_FEW_RULES = 3
_COMPARED_FOLDS = 2
_MIN_ROWS_FOR_SHORTCUTS = 1500  # From this total weight, only the compared folds are searched, and they may stop early.
_MIN_ROWS_PER_RULE = 8  # Without validation, more rules would underestimate the noise.


class SizeSelection(NamedTuple):
    scorecard: ScorecardFit
    method: str
    sizes: tuple[PruningPathEntry, ...] = ()
    measure: str = ""  # The name of the metric in `sizes`.


class FoldLossCurve(NamedTuple):
    scorecard: ScorecardFit  # Where the search stopped. Its rules are in the order in which they were added.
    points: list[Array]  # The points after each step, indexed by number of rules.
    training_loss: Array  # float64 (max_rules + 1,), indexed by number of rules.
    validation_loss: Array  # float64 (max_rules + 1,)


def select_scorecard_size(
    search: RuleSearch, splits: list[SampleSplit], max_rules: int, slopes: dict[int, ColumnSlopes]
) -> SizeSelection:
    """`slopes` are used only if the validation loss supports them."""
    if not splits:
        rule_limit = math.ceil(search.sample.weight.sum() / _MIN_ROWS_PER_RULE)
        fit = search.grow_rules(min(max_rules, rule_limit), search.fit_initial_scorecard())
        fit = search.prune_insignificant_rules(fit)
        return SizeSelection(fit, "sized by an information criterion, as the rows are too few to validate")
    if search.sample.total_weight >= _MIN_ROWS_FOR_SHORTCUTS:
        splits = splits[:_COMPARED_FOLDS]
    sloped = replace(search, space=replace(search.space, slopes=slopes))
    search, curves = _select_search(search, sloped, splits, max_rules)
    n_rules = _choose_rule_count(curves, search.objective.link)
    empty = search.fit_initial_scorecard()
    if len(curves) == 1:  # Adding the holdout changes little, so the search continues from the fold's rules.
        points = curves[0].points[n_rules]
        start = fit_points(search.objective, search.sample, curves[0].scorecard.rules[: len(points)], points)
    else:
        start = empty
    fit = search.grow_rules(n_rules, start)
    min_z_score = MIN_Z_SCORES.get(search.objective.link, 0.0)
    min_gain = RULE_PENALTY * (empty.loss - fit.loss) / fit.dispersion
    if search.objective.link == IDENTITY and min_gain > MIN_LOSS_REDUCTION:
        # On a strong signal, the final search may need fewer rules than the folds did, and fill the rest with noise.
        min_z_score = min(math.sqrt(2 * min_gain), MAX_NOISE_Z_SCORE)
    fit = search.drop_uncertain_rules(fit, min_z_score)
    measure = "R²" if search.objective.link == IDENTITY else "pseudo-R²"
    sizes = _build_size_table(curves, n_rules, len(search.objective.fixed_points))
    return SizeSelection(fit, f"sized by {describe_splits(splits)}", sizes, measure)


def _select_search(
    plain: RuleSearch, sloped: RuleSearch, splits: list[SampleSplit], max_rules: int
) -> tuple[RuleSearch, list[FoldLossCurve]]:
    """Return the search that is better on the first folds, with its curves for all the folds."""

    def evaluate_folds(search: RuleSearch, selected: list[SampleSplit]) -> list[FoldLossCurve]:
        return map_parallel(lambda split: _evaluate_fold(search, split, max_rules), selected)

    if not sloped.space.slopes:
        return plain, evaluate_folds(plain, splits)
    tasks = product((sloped, plain), splits[:_COMPARED_FOLDS])
    compared = map_parallel(lambda task: _evaluate_fold(*task, max_rules), tasks)
    sloped_curves, plain_curves = compared[: len(compared) // 2], compared[len(compared) // 2 :]
    plain_loss, sloped_loss = (
        np.sum([curve.validation_loss for curve in curves], axis=0) for curves in (plain_curves, sloped_curves)
    )
    reduction = plain_loss[0] - plain_loss.min()
    penalty = RULE_PENALTY * reduction * np.arange(max_rules + 1)
    gain = (plain_loss + penalty).min() - (sloped_loss + penalty).min()
    min_gain = MIN_SLOPE_GAIN * min(reduction, plain_loss.min())
    if plain.objective.link == IDENTITY:  # Slopes usually help a regression, so sampling noise must not exclude them.
        n_rows = sum(split.test.count.sum() for split in splits[:_COMPARED_FOLDS])
        min_gain -= SLOPE_NOISE_FACTOR * plain_loss.min() / math.sqrt(n_rows)
    if gain > min_gain:
        return sloped, sloped_curves + evaluate_folds(sloped, splits[_COMPARED_FOLDS:])
    return plain, plain_curves + evaluate_folds(plain, splits[_COMPARED_FOLDS:])


def _evaluate_fold(search: RuleSearch, split: SampleSplit, max_rules: int) -> FoldLossCurve:
    may_stop_early = search.sample.total_weight >= _MIN_ROWS_FOR_SHORTCUTS
    fraction = split.train.count.sum() / search.sample.count.sum()
    search = replace(search, sample=split.train, min_rows=search.min_rows * fraction)
    initial = search.fit_initial_scorecard()
    training_loss = np.empty(max_rules + 1)
    validation_loss = np.empty(max_rules + 1)
    points = []
    for n_rules, fit in enumerate(chain([initial], islice(search.iter_growth(initial), max_rules))):
        points.append(fit.points)
        training_loss[n_rules:] = fit.loss
        design = split.test.build_design(fit.rules)
        validation_loss[n_rules:], _ = compute_loss(search.objective, split.test, design, fit.points)
        if may_stop_early and n_rules - validation_loss.argmin() >= MAX_STEPS_WITHOUT_GAIN:
            break
    return FoldLossCurve(fit, points, training_loss, validation_loss)


def _choose_rule_count(curves: list[FoldLossCurve], link: int) -> int:
    loss = np.sum([curve.validation_loss for curve in curves], axis=0)
    dispersion = float(np.mean([curve.scorecard.dispersion for curve in curves]))
    reduction = loss[0] - loss.min()
    if reduction < MIN_LOSS_REDUCTION * dispersion:
        return 0
    if link == IDENTITY:
        reduction = min(reduction, MAX_REDUCTION_RATIO * loss.min())
    penalized = loss + RULE_PENALTY * reduction * np.arange(len(loss))
    best = int(np.argmin(penalized))
    if link != IDENTITY:
        return best
    # Where many rules help, further weak ones usually do too, though the folds cannot confirm them.
    tolerance = TOLERANCE_PER_RULE * max(best - _FEW_RULES, 0) * dispersion * len(curves) / N_FOLDS
    n_searched = max(len(curve.points) for curve in curves)
    return int(np.flatnonzero(penalized[:n_searched] <= penalized[best] + tolerance)[-1])


def _build_size_table(curves: list[FoldLossCurve], selected: int, n_locked: int) -> tuple[PruningPathEntry, ...]:
    """Return the fractional loss reduction for each number of rules, or nothing if there are locked rules."""
    training = np.sum([curve.training_loss for curve in curves], axis=0)
    held_out = np.array([curve.validation_loss for curve in curves])
    if n_locked or not (training[0] > 0 and held_out[:, 0].all()):
        return ()
    training = 1 - training / training[0]
    validation = 1 - held_out.sum(axis=0) / held_out[:, 0].sum()
    errors = (held_out / held_out[:, :1]).std(axis=0) / np.sqrt(max(len(curves) - 1, 1))
    return tuple(
        PruningPathEntry(
            leaves=n_rules,
            complexity=round(max(float(training[n_rules] - training[n_rules - 1]), 0.0), 6),
            training_score=round(float(training[n_rules]), 6),
            validation_score=round(float(validation[n_rules]), 6),
            standard_error=round(float(errors[n_rules]), 6) if len(curves) > 1 else None,
            chosen=n_rules == selected,
        )
        for n_rules in range(1, max(len(curve.points) for curve in curves))
    )
