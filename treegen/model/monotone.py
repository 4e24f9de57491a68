"""Exact monotonicity checks for trees and scorecards, over all possible rows.

The output is the event probability or the predicted number. Numbers, times, booleans and ordered categories have an
order. Missing and special values and unseen categories are outside the checked feature's order, but any other feature
may hold them. The output changes only at a boundary (two adjacent values that a split separates), so only those are
checked.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from treegen.errors import LimitError, OptionError, UnsupportedModelError
from treegen.model import conditions
from treegen.model.conditions import CategorySet, Condition, Interval, Region, intersect_conditions, is_empty
from treegen.model.ensemble import Ensemble
from treegen.model.event import require_event
from treegen.model.expansion import expand_rule_list
from treegen.model.formulas import evaluate_formula
from treegen.model.output_transform import EXP_TOLERANCE
from treegen.model.rule_list import RuleList
from treegen.model.schema import Feature
from treegen.model.scorecard_rule import ScorecardRule
from treegen.model.structure import Array
from treegen.model.tree import Tree

# "flat" is both up and down. "unknown" is for a scorecard whose rules overlap in too many ways to search.
Direction = Literal["up", "down", "flat", "neither", "unknown"]

MAX_SEARCH_NODES = 20_000  # Per boundary of a scorecard. The general problem is as hard as satisfiability.


class _SearchLimitError(LimitError):
    pass


_expand_rules = lru_cache(maxsize=1)(expand_rule_list)  # Each feature of a model needs the same tree.


class _RuleTransition(NamedTuple):
    """A scorecard rule at one boundary: its conditions on other features, and its points on each side."""

    region: Region
    before: Array
    after: Array


def has_order(feature: Feature) -> bool:
    return not feature.is_categorical or feature.ordered or feature.kind == "boolean"


def compute_directions(model: Ensemble) -> dict[str, Direction]:
    """Return the direction of each ordered input. Return {} for an ensemble, or for a classifier with no event."""
    if model.kind in ("ensemble", "policy") or (model.schema.classes and model.schema.event is None):
        return {}
    inputs = zip(model.input_indices, model.inputs, strict=True)
    return {feature.name: compute_direction(model, index) for index, feature in inputs if has_order(feature)}


def compute_direction(model: Ensemble, feature: int) -> Direction:
    schema = model.schema
    if model.kind in ("ensemble", "policy"):
        raise UnsupportedModelError(f"A monotonicity check needs a tree, a rule list or a scorecard; got {model.kind}.")
    if schema.classes:
        require_event(model, "A monotonicity check")
    if not has_order(schema.features[feature]):
        raise OptionError(f"The categories of {schema.features[feature].name!r} have no order. Give one with --order.")
    try:
        if model.is_standalone:
            increases, decreases = _find_tree_directions(model.tree, feature)
        else:
            increases, decreases = _find_scorecard_directions(model, feature)
    except _SearchLimitError:
        return "unknown"
    if increases:
        return "neither" if decreases else "up"
    return "down" if decreases else "flat"


def find_violated_constraints(model: Ensemble) -> list[str]:
    """Return the names in `model.settings.monotone` whose constraint some pair of rows violates."""
    names = []
    for index, feature in zip(model.input_indices, model.inputs, strict=True):
        direction = model.settings.monotone.get(feature.name)
        if direction and compute_direction(model, index) not in ("flat", "unknown", direction):
            names.append(feature.name)
    return names


def iter_adjacent_leaves(tree: Tree, feature: int) -> Iterator[tuple[int, int]]:
    """Yield each pair of leaves such that some row moves from the first to the second as `feature` increases."""
    if isinstance(tree, RuleList):
        expanded = _expand_rules(tree)
        if expanded is None:
            raise _SearchLimitError("The rules overlap in too many ways to be kept monotone. Delete the constraint.")
        origins = expanded.origins.tolist()
        yield from ((origins[lower], origins[upper]) for lower, upper in iter_adjacent_leaves(expanded.tree, feature))
        return
    full_region = _build_full_region(tree)
    for node in np.flatnonzero(tree.feature == feature)[::-1].tolist():  # Deep splits first: they have few pairs.
        region = tree.traversal.compute_region(node, within=full_region)
        if any(map(is_empty, region.values())):
            continue
        for lower, upper in _find_boundary_pairs(tree, node):
            if not (region[feature].contains(lower) and region[feature].contains(upper)):
                continue
            for leaf, overlap in _iter_reachable_leaves(tree, node, region, feature, lower):
                for other, _ in _iter_reachable_leaves(tree, node, overlap, feature, upper):
                    yield leaf, other


def _build_full_region(tree: Tree) -> Region:
    return {index: conditions.get_feature_domain(tree.schema.features[index]) for index in tree.input_indices}


def _find_boundary_pairs(tree: Tree, node: int) -> list[tuple[float, float]]:
    """Return the pairs of adjacent values that the split at `node` sends to different branches."""
    feature = tree.schema.features[tree.feature[node]]
    threshold = float(tree.threshold[node])
    if feature.is_categorical:
        branch_by_code = tree.get_split_categories(node)
        branches = [branch_by_code.get(code, tree.unseen_branch[node]) for code in range(len(feature.categories))]
        return [(code - 1, code) for code in range(1, len(branches)) if branches[code - 1] != branches[code]]
    if threshold == math.inf:
        return []
    lower = threshold
    upper = threshold + 1 if feature.time_scale else math.nextafter(threshold, math.inf)
    while lower in feature.special_values:
        lower = math.nextafter(lower, -math.inf)
    while upper in feature.special_values:
        upper = math.nextafter(upper, math.inf)
    return [(lower, upper)]


def find_rule_edges(rule: ScorecardRule, feature: int) -> set[int]:
    """Return 1 if `rule` starts to hold or gains a step somewhere as `feature` increases, and -1 if it stops."""
    nodes = np.flatnonzero(rule.tree.feature == feature).tolist()
    boundaries = {pair for node in nodes for pair in _find_boundary_pairs(rule.tree, node)}
    formula = rule.formulas_by_feature.get(feature)
    if formula is None:
        return {-1, 1} if boundaries else set()
    edges = (
        evaluate_formula(formula, {feature: upper}) - evaluate_formula(formula, {feature: lower})
        for lower, upper in boundaries
    )
    return (set(edges) - {0}) | ({1} if feature == rule.slope_index else set())


def _iter_reachable_leaves(
    tree: Tree, root: int, region: Region, feature: int, value: float
) -> Iterator[tuple[int, Region]]:
    """Yield each leaf under `root`, with its region, that rows in `region` reach when `feature` equals `value`."""
    singleton: Condition = Interval(math.nextafter(value, -math.inf), value, missing=False)
    if tree.schema.features[feature].is_categorical:
        singleton = CategorySet(frozenset({int(value)}), negated=False, missing=False)
    for node, leaf_region in tree.traversal.iter_regions(root, region | {feature: singleton}, reachable_only=True):
        if not tree.traversal.children[node]:
            yield node, leaf_region


def _find_tree_directions(tree: Tree, feature: int) -> tuple[bool, bool]:
    """Return whether the output can increase, and whether it can decrease, as `feature` increases."""
    output = tree.value[:, tree.schema.event or 0].tolist()
    increases = decreases = False
    for lower, upper in iter_adjacent_leaves(tree, feature):
        increases = increases or output[upper] > output[lower]
        decreases = decreases or output[upper] < output[lower]
        if increases and decreases:
            break
    return increases, decreases


def _find_scorecard_directions(model: Ensemble, feature: int) -> tuple[bool, bool]:
    boundaries = {
        boundary
        for tree in model.trees
        for node in np.flatnonzero(tree.feature == feature).tolist()
        for boundary in _find_boundary_pairs(tree, node)
    }
    increases = decreases = False
    for lower, upper in sorted(boundaries):
        rules = list(_iter_rule_transitions(model, feature, lower, upper))
        increases = increases or _can_increase(model, rules)
        reversed_rules = [_RuleTransition(rule.region, rule.after, rule.before) for rule in rules]
        decreases = decreases or _can_increase(model, reversed_rules)
    return increases, decreases


def _iter_rule_transitions(model: Ensemble, feature: int, lower: float, upper: float) -> Iterator[_RuleTransition]:
    for region, points in (item for tree in model.trees for item in tree.rule.iter_regions()):
        condition = region.pop(feature, Interval())
        before, after = (points if condition.contains(value) else np.zeros_like(points) for value in (lower, upper))
        # With a score per class, a rule whose points do not change still affects the probabilities.
        if (before != after).any() or (model.n_scores > 1 and before.any()):
            yield _RuleTransition(region, before, after)


def _can_increase(model: Ensemble, rules: list[_RuleTransition]) -> bool:
    """Return whether the output increases for some row, by branch and bound over the conditions of `rules`."""
    base = np.array(model.transform.base)
    rules = sorted(rules, key=lambda rule: -np.abs(rule.after - rule.before).max())
    features = model.schema.features
    region = {index: conditions.get_feature_domain(features[index]) for rule in rules for index in rule.region}
    stack = [(region, rules, base, base)]
    for _ in range(MAX_SEARCH_NODES):
        if not stack:
            return False
        region, rules, before, after = stack.pop()
        undecided = []
        pending = []
        for rule in rules:
            overlap = {index: intersect_conditions(region[index], part) for index, part in rule.region.items()}
            if any(map(is_empty, overlap.values())):
                continue
            if unresolved := [(index, rule.region[index]) for index in overlap if overlap[index] != region[index]]:
                undecided.append(rule)
                pending += unresolved
            else:
                before = before + rule.before
                after = after + rule.after
        max_gain = sum(np.maximum(compute_event_margins(model, rule.after - rule.before), 0) for rule in undecided)
        if (compute_event_margins(model, after - before) + max_gain <= 0).all():
            continue
        if not undecided:
            if _has_increased(model, before, after):
                return True
            continue
        index, condition = pending[0]
        for subset in (*conditions.list_complement(condition), condition):
            if not is_empty(part := intersect_conditions(region[index], subset)):
                stack.append((region | {index: part}, undecided, before, after))
    raise _SearchLimitError


def compute_event_margins(model: Ensemble, scores: Array) -> Array:
    """Return the event's score minus each class's. The event probability increases only if one of these does."""
    event = model.schema.event
    cutoff = model.transform.cutoff
    if model.n_scores > 1:
        return scores[event] - scores
    return -scores if cutoff and cutoff.positive != event else scores


def _has_increased(model: Ensemble, before: Array, after: Array) -> bool:
    """Return whether the output increased from scores `before` to `after`, given that some margin did."""
    if (compute_event_margins(model, after - before) >= 0).all():
        return True
    old, new = model.transform.apply_link(np.array([before, after]))[:, model.schema.event]
    return bool(new > old * (1 + EXP_TOLERANCE))
