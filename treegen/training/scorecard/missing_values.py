"""Average points for a missing value in a feature that had none in training.

Such a value fails every rule on its feature, and zero points may be the best case. So for each set of these features
that rules test, one more rule gives the average points of those rules wherever any of the features is missing.
"""

import math
from dataclasses import replace

import numpy as np

from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.conditions import CategorySet, Interval
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import AtomicFormula, combine_formulas, evaluate_formula
from treegen.model.rule_trees import build_rule_tree, with_points
from treegen.model.statistics import compute_node_counts
from treegen.model.structure import Array
from treegen.model.tree import NodeStatistics

_MISSING = Interval(math.inf, math.inf)


def add_average_rules(model: Ensemble) -> Ensemble:
    """Return the newly trained scorecard `model` with the rules for missing values appended."""
    schema = model.schema
    trees = list(model.trees)
    numbers = []
    for indices, points in _compute_average_points(model).items():
        if not points.any():
            continue
        atoms = [
            AtomicFormula(index, CategorySet(frozenset(), False) if schema.features[index].is_categorical else _MISSING)
            for index in indices
        ]
        numbers.append(max(tree.rule.number for tree in trees) + 1)
        tree = build_rule_tree(combine_formulas(schema, atoms, is_conjunction=False), points, numbers[-1], schema)
        root_counts = trees[0].counts
        assert root_counts is not None
        leaf = find_leaf_indices(tree, dict.fromkeys(indices, np.zeros(1)), 1)  # That of every training row.
        counts = compute_node_counts(tree, leaf, root_counts[:1])
        trees.append(replace(tree, statistics=NodeStatistics.from_counts(counts, is_regression=schema.is_regression)))
    return replace(model, trees=tuple(trees)).with_settings(average_rules=tuple(numbers))


def update_average_rules(model: Ensemble) -> Ensemble:
    """Return `model` with the points of its average rules computed from its other rules and their statistics."""
    averages = _compute_average_points(model)
    trees = list(model.trees)
    for position, tree in enumerate(trees):
        if tree.rule.number in model.settings.average_rules:
            trees[position] = with_points(tree, averages.get(tuple(tree.input_indices), np.zeros(model.n_scores)))
    return replace(model, trees=tuple(trees))


def _compute_average_points(model: Ensemble) -> dict[tuple[int, ...], Array]:
    """Return the average points of the learned rules, by the indices of the features that they need a value of."""
    settings = model.settings
    totals: dict[tuple[int, ...], Array] = {}
    # In refreshed statistics, the rows for which a rule could match are those that miss its average rule.
    n_missing = {
        tuple(t.input_indices): t.rule.support or 0 for t in model.trees if t.rule.number in settings.average_rules
    }
    for tree in model.trees:
        rule = tree.rule
        if rule.number in (*settings.average_rules, *settings.locked_rules) or tree.statistics is None:
            continue
        indices = tuple(
            index
            for index, formula in sorted(rule.formulas_by_feature.items())
            if not (model.schema.features[index].has_missing or evaluate_formula(formula, {index: math.nan}))
        )
        n_rows = tree.statistics.support[0] - n_missing.get(indices, 0)
        if indices and n_rows > 0:
            totals[indices] = (
                totals.get(indices, 0) + tree.statistics.support[rule.leaves] @ tree.value[rule.leaves] / n_rows
            )
    step = settings.point_step
    return {indices: np.round(total / step) * step + 0.0 for indices, total in totals.items()}
