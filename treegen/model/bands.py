"""The bands of a scorecard's feature: every value is in exactly one, and no rule separates the values of a band."""

import math
from bisect import bisect_left
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from treegen.model.conditions import CategorySet, Condition, Interval
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import (
    AtomicFormula,
    Formula,
    combine_formulas,
    evaluate_formula,
    exclude_values,
    iter_atoms,
)
from treegen.model.schema import UNSEEN, Feature
from treegen.model.scorecard_rule import ScorecardRule
from treegen.model.structure import Array


class Band(NamedTuple):
    condition: Condition  # A range also spans the special values in it, which have bands of their own.
    formula: Formula  # The exact condition.
    example: float  # An encoded value in the band.
    rules: list[ScorecardRule]  # The rules that test only this feature, and match the band.
    points: Array  # float64 (n_scores,): the sum of their points.


def has_bins(model: Ensemble) -> bool:
    """Return whether `model` is a scorecard, or an ensemble of main effects and pairs such as an imported EBM."""
    if model.kind != "ensemble":
        return model.has_points
    counts = [len(tree.input_indices) for tree in model.trees]
    return 1 in counts and max(counts) <= 2 and model.transform.link != "identity"


def has_only_bands(model: Ensemble) -> bool:
    """Return whether each rule tests one feature and has no slope, so that the bands are a short form of `model`."""
    return bool(model.trees) and all(len(tree.input_indices) == 1 and not tree.slope for tree in model.trees)


def compute_bands(model: Ensemble) -> dict[int, list[Band]]:
    """Return the bands by feature index, in the order in which the rules first test the features."""
    if not model.has_points:
        return {index: _compute_additive_bands(model, index) for index in model.input_indices}
    rules_by_feature: dict[int, list[ScorecardRule]] = {}
    for tree in model.trees:
        for index in tree.input_indices:
            rules_by_feature.setdefault(index, []).append(tree.rule)
    return {index: _compute_feature_bands(model, index, rules) for index, rules in rules_by_feature.items()}


class _FeatureTest(NamedTuple):
    """The part of a rule that reads one feature."""

    feature_index: int
    formula: Formula
    step_edges: list[float]  # If the rule has a slope on the feature: the largest value that lacks each step.

    def evaluate(self, value: float) -> int:
        """Return how many times `value` gets the rule's points."""
        if not evaluate_formula(self.formula, {self.feature_index: value}):
            return 0
        return bisect_left(self.step_edges, value) if self.step_edges else 1


def _list_step_edges(rule: ScorecardRule, index: int) -> list[float]:
    slope = rule.tree.slope
    return (
        [math.nextafter(edge, -math.inf) for edge in slope.list_edges()] if slope and rule.slope_index == index else []
    )


def _list_feature_tests(rule: ScorecardRule, index: int) -> list[_FeatureTest]:
    edges = _list_step_edges(rule, index)
    if index in rule.formulas_by_feature:
        return [_FeatureTest(index, rule.formulas_by_feature[index], edges)]
    return [_FeatureTest(index, atom, edges) for atom in iter_atoms(rule.formula) if atom.feature_index == index]


def _compute_feature_bands(model: Ensemble, index: int, rules: list[ScorecardRule]) -> list[Band]:
    feature = model.schema.features[index]
    tests = [test for rule in rules for test in _list_feature_tests(rule, index)]
    partition = _partition_categories if feature.is_categorical else _partition_numbers
    missing = CategorySet(frozenset(), False, True) if feature.is_categorical else Interval(math.inf, math.inf, True)
    own_rules = [
        (rule, rule.value, _FeatureTest(index, rule.formula, _list_step_edges(rule, index)))
        for rule in rules
        if rule.tree.input_indices == [index]
    ]
    bands = []
    for condition, example in [*partition(feature, tests), (missing, math.nan)]:
        atoms = [AtomicFormula(index, condition)]
        if isinstance(condition, Interval) and example not in feature.special_values:
            atoms = exclude_values(index, condition, feature.special_values)
        matched = []
        points = np.zeros(model.n_scores)
        for rule, value, test in own_rules:
            if multiplier := test.evaluate(example):
                matched.append(rule)
                points += value * multiplier
        formula = combine_formulas(model.schema, atoms, is_conjunction=False)
        bands.append(Band(condition, formula, example, matched, points))
    return bands


def _compute_additive_bands(model: Ensemble, index: int) -> list[Band]:
    """Return the bands of an ensemble's feature: the cells of the trees that test only that feature."""
    feature = model.schema.features[index]
    trees = [tree for tree in model.trees if tree.input_indices == [index]]
    parts: list[tuple[Condition, float]]
    if feature.is_categorical:
        codes = range(len(feature.categories))
        parts = [(CategorySet(frozenset({code}), False, False), code) for code in codes]
        parts += [] if feature.kind == "boolean" else [(CategorySet(frozenset(codes), True, False), UNSEEN)]
        parts.append((CategorySet(frozenset(), False, True), math.nan))
    else:
        edges = {edge for tree in trees for edge in tree.threshold[~tree.is_leaf].tolist()} | {-math.inf, math.inf}
        parts = [(Interval(low, high, False), high) for low, high in pairwise(sorted(edges))]
        parts.append((Interval(math.inf, math.inf, True), math.nan))
    bands = []
    for condition, example in parts:
        points = np.zeros(model.n_scores)
        for tree in trees:
            value = tree.value[tree.traversal.find_leaf({index: example})]
            points[tree.first_score : tree.first_score + len(value)] += value
        bands.append(Band(condition, AtomicFormula(index, condition), example, [], points))
    return bands


def _partition_numbers(feature: Feature, tests: list[_FeatureTest]) -> list[tuple[Condition, float]]:
    specials = [Interval(math.nextafter(value, -math.inf), value, False) for value in feature.special_values]
    intervals = [*specials, *(atom.condition for test in tests for atom in iter_atoms(test.formula))]
    edges = {edge for item in intervals if isinstance(item, Interval) for edge in (item.low, item.high)}
    edges.update(edge for test in tests for edge in test.step_edges)
    cells = [cell for cell in pairwise(sorted(edges | {-math.inf, math.inf})) if cell[1] not in feature.special_values]
    parts: list[tuple[Condition, float]] = []
    for _, group in groupby(cells, lambda cell: [test.evaluate(cell[1]) for test in tests]):
        adjacent = list(group)
        parts.append((Interval(adjacent[0][0], adjacent[-1][1], False), adjacent[-1][1]))
    return parts + [(interval, interval.high) for interval in specials]


def _partition_categories(feature: Feature, tests: list[_FeatureTest]) -> list[tuple[Condition, float]]:
    all_codes = range(len(feature.categories))
    groups: dict[tuple[int, ...], list[int]] = {}
    for code in all_codes if feature.kind == "boolean" else [*all_codes, UNSEEN]:
        groups.setdefault(tuple(test.evaluate(code) for test in tests), []).append(code)
    parts: list[tuple[Condition, float]] = []
    for codes in groups.values():
        has_unseen = codes[-1] == UNSEEN
        listed = frozenset(all_codes) - set(codes) if has_unseen else frozenset(codes)
        parts.append((CategorySet(listed, has_unseen, False), codes[0]))
    return parts
