"""A scorecard's reasons: for each feature, the points that a row lost against that feature's best band.

Points are lost if they move the row toward the event, or toward a higher number. A band loses the points of the rules
on its feature alone, and those of each favorable rule on several features that it fails. An adverse rule on several
features is a loss for each of them. A row gets only the largest loss of each feature.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from treegen.model.bands import Band, compute_bands
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_condition
from treegen.model.formulas import ALWAYS, Formula, evaluate_formula, format_formula, iter_atoms
from treegen.model.overrides import find_override_rules
from treegen.model.reasons import compute_event_scores
from treegen.model.scorecard_rule import ScorecardRule
from treegen.model.slope_trees import split_slope

STARTING_POINTS_REASON = "the starting points"
_EFFECT_DECIMALS = 9
_MAX_SLOPE_BANDS = 10  # Generated code has a test for each band, and SQL compares pairs of them.


class ScorecardReason(NamedTuple):
    feature_index: int | None  # None for the reason of a row that has no other.
    formula: Formula
    lost_points: float
    text: str
    is_band: bool = False  # No row is in two bands of one feature.


def rank_scorecard_reasons(
    model: Ensemble, compute_effect: Callable[[Ensemble, ScorecardRule], float] | None = None
) -> list[ScorecardReason]:
    """Return the possible reasons, strongest first. A row has the first that it satisfies for each feature.

    `compute_effect` replaces the computation of a rule's points toward the event.
    """
    compute_effect = compute_effect or _compute_effect
    overrides = find_override_rules(model)  # Missing a rule that approves outright is no reason.
    effects: dict[ScorecardRule, float] = {}
    for tree in model.trees:
        is_favorable = compute_effect(model, tree.rule) <= 0
        if not (is_favorable and tree.rule.number in overrides):
            parts = split_slope(tree, cumulative=is_favorable, max_parts=_MAX_SLOPE_BANDS)
            effects |= {part.rule: compute_effect(model, part.rule) for part in parts}
    band_rules = [rule for rule, effect in effects.items() if effect < 0 or len(rule.tree.input_indices) == 1]
    bands_by_index = compute_bands(replace(model, trees=tuple(rule.tree for rule in band_rules)))
    reasons = []
    best_bands = {}
    for index in model.input_indices:
        bands = bands_by_index.get(index, [])
        shared = [rule for rule in effects if len(rule.formulas_by_feature) > 1 and index in rule.formulas_by_feature]
        favorable = [rule for rule in effects if effects[rule] < 0 and index in rule.formulas_by_feature]
        causes = []  # For each band, the adverse rules that it satisfies and the favorable ones that it fails.
        for band in bands:
            failed = [rule for rule in favorable if not _is_in_band(rule, index, band)]
            causes.append([*(rule for rule in band.rules if effects[rule] > 0), *failed])
        losses = [sum(abs(effects[rule]) for rule in rules) for rules in causes]
        best_bands[index] = [band for band, loss in zip(bands, losses, strict=True) if loss == min(losses)]
        for band, rules, loss in zip(bands, causes, losses, strict=True):
            if loss > min(losses):
                rules.sort(key=lambda rule: (effects[rule] < 0, -abs(effects[rule])))
                default = format_condition(model.schema.features[index], band.condition)
                text = _select_text(model, index, rules, effects) or default
                reasons.append(ScorecardReason(index, band.formula, loss - min(losses), text, is_band=True))
        for rule in shared:
            if effects[rule] > 0 and (rule.number not in model.settings.reason_texts or _owns_text(rule, index)):
                default = format_formula(model.schema, rule.formulas_by_feature[index])
                text = _select_text(model, index, [rule], effects) or default
                reasons.append(ScorecardReason(index, rule.formula, effects[rule], text))
    for rule, effect in effects.items():
        if effect > 0 and not rule.formulas_by_feature and rule.tree.input_indices:
            text = model.settings.reason_texts.get(rule.number) or " and ".join(rule.format_conditions())
            if rule.number not in model.settings.average_rules:
                reasons.append(ScorecardReason(rule.tree.input_indices[0], rule.formula, effect, text))
            else:  # Its reason is whichever value is missing.
                reasons += _list_missing_reasons(model, rule, effect)
    reasons.sort(key=lambda reason: (-reason.lost_points, reason.feature_index))
    if _can_predict_event_without_loss(model, best_bands, effects):
        reasons.append(ScorecardReason(None, ALWAYS, 0.0, STARTING_POINTS_REASON))
    return reasons


def _compute_effect(model: Ensemble, rule: ScorecardRule) -> float:
    leaf = max(rule.leaves, key=rule.multipliers.item)
    unit = max(model.n_scores - 1, 1)  # It makes every effect an integer, so that equal losses tie exactly.
    effect = unit * float(compute_event_scores(model, rule.tree)[leaf])
    return round(effect, 0 if model.has_integer_scores else _EFFECT_DECIMALS)


def _is_in_band(rule: ScorecardRule, index: int, band: Band) -> bool:
    return evaluate_formula(rule.formulas_by_feature[index], {index: band.example})


def _owns_text(rule: ScorecardRule, index: int) -> bool:
    """Return whether the reason text of `rule` is given for feature `index`, so that no row gets it twice."""
    return index == next(iter(rule.formulas_by_feature))


def _select_text(
    model: Ensemble, index: int, rules: list[ScorecardRule], effects: dict[ScorecardRule, float]
) -> str | None:
    """Return the user's text: that of an adverse one of `rules`, or the feature's, or that of a favorable rule."""
    texts = model.settings.reason_texts
    feature_text = model.settings.feature_reasons.get(model.schema.features[index].name)
    for rule in rules:
        if rule.number in texts and _owns_text(rule, index):
            return texts[rule.number] if effects[rule] > 0 else feature_text or texts[rule.number]
    return feature_text


def _list_missing_reasons(model: Ensemble, rule: ScorecardRule, effect: float) -> list[ScorecardReason]:
    reasons = []
    for atom in iter_atoms(rule.formula):
        text = _select_text(model, atom.feature_index, [], {}) or format_formula(model.schema, atom)
        reasons.append(ScorecardReason(atom.feature_index, atom, effect, text))
    return reasons


def _can_predict_event_without_loss(
    model: Ensemble, best_bands: dict[int, list[Band]], effects: dict[ScorecardRule, float]
) -> bool:
    """Return whether a row with no other reason may be predicted as the event, as with a very strict cutoff."""
    cutoff = model.transform.cutoff
    if model.schema.is_regression or cutoff is None or model.n_scores > 1:
        return not model.schema.is_regression
    sign = 1 if cutoff.positive == model.schema.event else -1
    max_excess = sign * (model.transform.base[0] - cutoff.score)
    for bands in best_bands.values():
        max_excess += max((sign * band.points[0] for band in bands), default=0)
    for rule, effect in effects.items():
        indices = rule.formulas_by_feature
        is_certain = all(_is_in_band(rule, index, band) for index in indices for band in best_bands[index])
        if not rule.tree.input_indices or (len(indices) > 1 and effect < 0 and is_certain):
            max_excess += effect
    return bool(max_excess > 0 or (max_excess == 0 and cutoff.inclusive == (sign > 0)))
