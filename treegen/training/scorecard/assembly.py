"""Building a scorecard from learned rules. Each rule becomes a chain of splits, whose last leaf has the points."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from treegen.errors import OptionError
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_cutoff
from treegen.model.output_transform import (
    POINTS_PER_LOG_ODDS,
    POINTS_PER_LOG_RATE,
    LinkFunction,
    OutputTransform,
    ScoreCutoff,
    build_bank_transform,
)
from treegen.model.rule_trees import build_rule_tree
from treegen.model.settings import ModelSettings
from treegen.model.slope_trees import build_slope_tree
from treegen.model.statistics import with_statistics
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.training.binned.binning import MISSING_BIN
from treegen.training.binned.dataset import BinnedDataset
from treegen.training.binned.decoding import build_rule_formula
from treegen.training.binned.kernels import IDENTITY, LOGISTIC, SOFTMAX
from treegen.training.binned.rules import BinnedCondition, BinnedRule, find_slope, remove_condition
from treegen.training.scorecard.refit import fit_unrounded_points, round_to_integer_points
from treegen.training.scorecard.slopes import choose_slope
from treegen.training.tree.refit import group_dataset

_LINK_NAMES: dict[int, LinkFunction] = {IDENTITY: "identity", LOGISTIC: "logistic", SOFTMAX: "softmax"}
_MAX_UNSCALED_TARGET = 1e9  # Above this, regression points count steps instead of target units.


def simplify_rule(rule: BinnedRule, dataset: BinnedDataset) -> BinnedRule:
    """Return the simplest rule that partitions the training rows as `rule` does.

    A single condition takes its smaller side, so that an unseen value goes with the majority. A somewhat larger side is
    preferred if that avoids mentioning missing values.
    """
    for condition in rule:
        reduced = remove_condition(rule, condition)
        # A condition on a monotone feature stays, since it determines the sign of the points.
        is_fixed = condition.sign or condition.slope_bounds
        if not is_fixed and np.array_equal(dataset.match_rule(reduced), dataset.match_rule(rule)):
            rule = reduced
    if len(rule) > 1 or find_slope(rule):
        return rule
    (condition,) = rule
    bins = dataset.bins[condition.column]

    def compute_side_cost(side: BinnedCondition) -> float:
        values = side.bin_mask[MISSING_BIN + 1 :][bins.is_occupied[MISSING_BIN + 1 :]]
        # Whether the condition is printed with "or missing" or as "is not missing".
        mentions_missing = values.any() if side.bin_mask[MISSING_BIN] else values.all()
        return dataset.compute_support((side,)) * (4 if mentions_missing else 1)

    return (min(condition, condition.negate(bins), key=compute_side_cost),)


def assemble_scorecard(
    dataset: BinnedDataset, rules: list[BinnedRule], start: Ensemble | None, settings: ModelSettings
) -> Ensemble:
    """Return the scorecard of the locked rules of `start` and of `rules`, with points fitted on all the rows."""
    schema = dataset.data.schema
    n_scores = len(schema.classes) if dataset.link == SOFTMAX else 1
    locked_trees = start.trees if start else ()
    locked_rules = tuple(tree.rule.number for tree in locked_trees)
    first_number = max(locked_rules, default=0) + 1
    new_trees = [
        _build_learned_tree(dataset, rule, number, n_scores) for number, rule in enumerate(rules, first_number)
    ]
    link = _LINK_NAMES.get(dataset.link, "exp")
    if start and (start.transform.link == "exp") != (link == "exp"):
        raise OptionError("Points of --start that multiply go with --criterion poisson or gamma, and only those do.")
    default_scale = POINTS_PER_LOG_RATE if link == "exp" else POINTS_PER_LOG_ODDS
    scale = start.transform.scale if start else default_scale
    cutoff = ScoreCutoff(schema.event or 0) if dataset.link == LOGISTIC else None
    transform = OutputTransform((0.0,) * n_scores, link, scale, cutoff)
    if dataset.link == IDENTITY:
        transform = replace(transform, non_negative=bool(dataset.data.y.min() >= 0))
    if settings.bank_scale:
        transform = build_bank_transform(settings.bank_scale, schema.event or 0)
    model = Ensemble(schema, (*locked_trees, *new_trees), transform, "scorecard", settings=settings)
    model = model.with_settings(
        locked_rules=locked_rules, clip_bounds=dataset.clip_bounds, duplicates_per_row=dataset.duplicates_per_row
    )

    if start:
        model = model.with_settings(
            reason_texts=start.settings.reason_texts, feature_reasons=start.settings.feature_reasons
        )

    groups = group_dataset(model, dataset.data)
    fit = fit_unrounded_points(model, groups)
    if dataset.link == IDENTITY and not start:
        scale, step = _choose_regression_scale(dataset, fit.residual_deviation, any(map(find_slope, rules)))
        model = replace(model, transform=replace(transform, scale=scale)).with_settings(point_step=step)
    if any(map(find_slope, rules)):
        points = fit.compute_points(model.transform.scale) / model.settings.point_step
        trees = list(model.trees)
        for index, step_points in zip(fit.tree_indices, points, strict=True):
            if index >= len(locked_trees) and (slope := trees[index].slope):
                rule = rules[index - len(locked_trees)]
                number = trees[index].rule.number
                trees[index] = _build_learned_tree(dataset, rule, number, n_scores, step_points / slope.step)
        model = replace(model, trees=tuple(trees))
        groups = group_dataset(model, dataset.data)
        fit = fit_unrounded_points(model, groups)
    while True:
        model = round_to_integer_points(model, fit)
        nonzero = [index for index, tree in enumerate(model.trees) if index < len(locked_trees) or tree.value.any()]
        if len(nonzero) == len(model.trees):
            break
        # Rules whose points round to zero are removed, and the others are fitted again without them.
        rules = [rules[index - len(locked_trees)] for index in nonzero[len(locked_trees) :]]
        model = replace(model, trees=tuple(model.trees[index] for index in nonzero))
        groups = groups._replace(leaves=groups.leaves[:, nonzero])
        fit = fit_unrounded_points(model, groups)

    model = with_statistics(model, groups)
    trees = list(model.trees[: len(locked_trees)])
    order = _compute_display_order(rules, fit.scorecard.removal_loss[len(fit.scorecard.rules) - len(rules) :])
    for number, index in enumerate(order, first_number):
        tree = model.trees[len(locked_trees) + index]
        trees.append(replace(tree, explicit_rule_numbers=np.sign(tree.rule_numbers) * number))
    return replace(model, trees=tuple(trees))


def _build_learned_tree(
    dataset: BinnedDataset, rule: BinnedRule, number: int, n_scores: int, points_per_unit: Array | None = None
) -> Tree:
    """Return the tree of `rule`, with no points. A slope has fine steps until its `points_per_unit` are known."""
    schema = dataset.data.schema
    condition = find_slope(rule)
    if condition is None:
        return build_rule_tree(build_rule_formula(rule, dataset), np.zeros(n_scores), number, schema)
    index = dataset.feature_indices[condition.column]
    values = dataset.data.columns[index]
    is_integer = not (values > np.floor(values)).any()
    line = np.zeros(n_scores) if points_per_unit is None else points_per_unit
    slope = choose_slope(schema.features[index].name, condition.slope_bounds, line, is_integer=is_integer)
    formula = build_rule_formula(remove_condition(rule, condition), dataset)
    return build_slope_tree(formula, slope, np.zeros(n_scores), number, schema)


def _choose_regression_scale(dataset: BinnedDataset, noise_std: float, has_slopes: bool) -> tuple[float, float]:
    """Return the points per target unit, and the step that all points are a multiple of.

    The step is a power of ten that is small relative to `noise_std`: 1,000 for prices, say, and 0.01 for ratings.
    It is smaller with slopes, which multiply the rounding error of their points.
    """
    max_abs = float(np.abs(dataset.data.y).max())
    max_step = max(noise_std / (25 if has_slopes else 8), dataset.spread / 1000)
    if dataset.data.y.min() >= 0:  # Rounding the base points must change the total by well under 1%.
        max_step = min(max_step, dataset.center / 100)
    exponent = math.floor(math.log10(max(max_step, max_abs * 1e-12, 1e-300)))
    if exponent >= 0 and max_abs < _MAX_UNSCALED_TARGET:
        return 1.0, 10.0**exponent
    return float(f"1e{-exponent}"), 1.0


def _compute_display_order(rules: list[BinnedRule], importances: Array) -> list[int]:
    """Return rule indices grouped by feature set, in descending total `importances` and then ascending threshold."""
    columns = [tuple(sorted({condition.column for condition in rule})) for rule in rules]
    totals = Counter[tuple[int, ...]]()
    for key, importance in zip(columns, importances, strict=True):
        totals[key] += importance

    def compute_sort_key(index: int) -> tuple[float, tuple[int, ...], float]:
        middle_bin = np.flatnonzero(rules[index][0].bin_mask).mean()
        return -totals[columns[index]], columns[index], middle_bin

    return sorted(range(len(rules)), key=compute_sort_key)


def apply_decision_threshold(model: Ensemble, costs: Array | None, start: Ensemble | None) -> Ensemble:
    """Set the threshold of a binary scorecard: at the break-even probability of `costs`, or else as in `start`."""
    event = model.schema.event
    if model.transform.link != "logistic" or event is None:
        return model
    if start:
        model = replace(model, transform=replace(model.transform, cutoff=start.transform.cutoff))
    if costs is None:
        return model
    false_positive_cost = costs[1 - event, event]
    return with_cutoff(model, float(false_positive_cost / (false_positive_cost + costs[event, 1 - event])))
