"""The fewest columns to change for another prediction, for any model whose predictions are labels."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from treegen.analysis.explain import (
    Counterfactual,
    FeatureChange,
    compute_change_cost,
    decode_display_value,
    find_nearest_value,
)
from treegen.analysis.proofs.outputs import compute_row_outputs
from treegen.inference.predictor import Predictions
from treegen.model.conditions import CategorySet, Condition, Interval, union_conditions
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_condition
from treegen.model.formulas import SCORE_INDEX, iter_atoms
from treegen.model.rule_list import RuleList
from treegen.model.schema import UNSEEN, Label
from treegen.model.tree import Tree
from treegen.solver.encoding import FALSE
from treegen.solver.models import EncodedModel
from treegen.solver.problem import Problem

TIMEOUT_SECONDS = 5.0
_UNUSUAL_VALUE_COST = 3  # That of a missing value or an unseen category, which nobody can act on.


class CounterfactualResult(NamedTuple):
    alternative: Counterfactual | None
    is_complete: bool = True  # False if the solver ran out of time.


def find_counterfactual(model: Ensemble, encoded: Mapping[int, float], toward: Label | None) -> CounterfactualResult:
    """Return the change of the fewest inputs that gives `toward`, or else any other prediction."""
    search = _CounterfactualSearch(model, dict(encoded), toward)
    if toward == search.prediction:
        return CounterfactualResult(None)
    changes = [(index, search.find_nearest_cell(dict(encoded), index)) for index in model.input_indices]
    costs = [(compute_change_cost(model.schema.features[i], cell, encoded[i]), i) for i, cell in changes if cell]
    if costs and min(costs)[0] < _UNUSUAL_VALUE_COST:
        return CounterfactualResult(search.build_counterfactual(dict(encoded), [min(costs)[1]]))
    result = search.solve_for_fewest_changes()
    if result.alternative is None and costs:
        return CounterfactualResult(search.build_counterfactual(dict(encoded), [min(costs)[1]]))
    return result


class _CounterfactualSearch:
    def __init__(self, model: Ensemble, encoded: dict[int, float], toward: Label | None) -> None:
        self._model = model
        self._encoded = encoded
        self._toward = toward
        self.prediction = compute_row_outputs(model, encoded).prediction
        self._cells = {index: _list_cells(model, index) for index in model.input_indices}

    def _is_goal(self, label: Label) -> bool:
        return label != self.prediction and self._toward in (None, label)

    def _predict_cells(self, row: dict[int, float], index: int) -> list[Label]:
        """Return the prediction for `row` with feature `index` in each of its cells."""
        feature = self._model.schema.features[index]
        values = np.array(
            [find_nearest_value(feature, cell, self._encoded[index]) for cell in self._cells[index]], float
        )
        columns = {key: np.full(len(values), float(value)) for key, value in row.items()} | {index: values}
        return Predictions(self._model, columns, len(values)).labels.tolist()

    def find_nearest_cell(self, row: dict[int, float], index: int) -> Condition | None:
        """Return the values of feature `index` nearest the original that give `row` one prediction that is a goal."""
        feature = self._model.schema.features[index]
        merged: list[tuple[Condition, Label]] = []
        for cell, label in zip(self._cells[index], self._predict_cells(row, index), strict=True):
            if not self._is_goal(label):
                continue
            is_ordinary = cell.has_values and not (isinstance(cell, CategorySet) and cell.negated)
            if merged and is_ordinary and merged[-1][1] == label and (union := union_conditions(merged[-1][0], cell)):
                merged[-1] = union, label
            else:
                merged.append((cell, label))
        cells = (cell for cell, _ in merged)
        return min(cells, key=lambda cell: compute_change_cost(feature, cell, self._encoded[index]), default=None)

    def solve_for_fewest_changes(self) -> CounterfactualResult:
        model = self._model
        problem = Problem(model.schema, TIMEOUT_SECONDS)
        encoder = problem.encoder
        goals = [literal for label, literal in EncodedModel(problem, model).predictions.items() if self._is_goal(label)]
        required = [encoder.encode_or(goals or [FALSE])]
        changed = {}
        for index, cells in self._cells.items():
            current = next(cell for cell in cells if cell.contains(self._encoded[index]))
            changed[index] = -encoder.encode_condition(index, current)
            unusual = [
                cell
                for cell in cells
                if cell != current and (cell.missing or (cell.contains(UNSEEN) and isinstance(cell, CategorySet)))
            ]
            required += [-encoder.encode_condition(index, cell) for cell in unusual]
        best = problem.solve(required)
        if best.assignment is None:
            return CounterfactualResult(None, best.status == "impossible")
        assignment = best.assignment
        is_complete = True
        for n_changes in range(2, sum(map(assignment, changed.values()))):
            solution = problem.solve(required, at_most=(list(changed.values()), n_changes))
            if solution.status != "impossible":
                assignment = solution.assignment or assignment
                is_complete = solution.assignment is not None
                break
        region = encoder.decode_region(assignment)
        indices = [index for index, literal in changed.items() if assignment(literal)]
        features = model.schema.features
        row = self._encoded | {i: find_nearest_value(features[i], region[i], self._encoded[i]) for i in indices}
        return CounterfactualResult(self.build_counterfactual(row, indices), is_complete)

    def build_counterfactual(self, row: dict[int, float], indices: list[int]) -> Counterfactual:
        """Move each feature in `indices` as near its original value as the goal allows."""
        model = self._model
        conditions = {}
        for index in indices:
            cell = self.find_nearest_cell(row, index)
            assert cell is not None
            row[index] = self._encoded[index]
            if not cell.contains(row[index]):
                row[index] = find_nearest_value(model.schema.features[index], cell, row[index])
                conditions[index] = cell
        changes = []
        for index, condition in conditions.items():
            feature = model.schema.features[index]
            changes.append(
                FeatureChange(
                    feature.name, decode_display_value(feature, row[index]), format_condition(feature, condition)
                )
            )
        outputs = compute_row_outputs(model, row)
        leaf = model.tree.traversal.find_leaf(row | {SCORE_INDEX: outputs.score}) if model.is_standalone else None
        return Counterfactual(outputs.prediction, None if leaf is None else model.tree.rule_numbers[leaf], changes)


def _list_cells(model: Ensemble, index: int) -> list[Condition]:
    """Return a partition of the values of feature `index` that no condition of `model` divides."""
    feature = model.schema.features[index]
    if feature.is_categorical:
        codes = range(len(feature.categories))
        cells: list[Condition] = [CategorySet(frozenset({code}), False, False) for code in codes]
        unseen = [] if feature.kind == "boolean" else [CategorySet(frozenset(codes), True, False)]
        return [*cells, *unseen, CategorySet(frozenset(), False, True)]
    trees = (*model.trees, *(model.inner.trees if model.inner else ()))
    edges = sorted({-math.inf, math.inf}.union(*(_list_thresholds(tree, index) for tree in trees)))
    return [*(Interval(low, high, False) for low, high in pairwise(edges)), Interval(math.inf, math.inf, True)]


def _list_thresholds(tree: Tree, index: int) -> list[float]:
    if not isinstance(tree, RuleList):
        return tree.threshold[tree.feature == index].tolist()
    atoms = (atom for formula in tree.formulas for atom in iter_atoms(formula) if atom.feature_index == index)
    return [edge for atom in atoms if isinstance(atom.condition, Interval) for edge in atom.condition[:2]]
