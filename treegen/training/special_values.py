"""Training with special values, which are codes outside the order of a numeric feature.

Learners see such a feature as two: the numbers, in which a code counts as missing, and a categorical feature that
tells the codes, the ordinary numbers and missing values apart. Conditions on either are then written on the original.
"""

import math
from dataclasses import replace

import numpy as np

from treegen.data.dataset import Dataset
from treegen.model.conditions import Interval
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import ALWAYS, AtomicFormula, Formula, combine_formulas, exclude_values, map_atoms
from treegen.model.rule_list import build_rule_list
from treegen.model.schema import Feature, Schema


def _list_special_indices(schema: Schema) -> list[int]:
    return [index for index, feature in enumerate(schema.features) if feature.special_values]


def separate_special_values(data: Dataset) -> Dataset:
    """Return `data` with a categorical feature appended for each feature that has special values."""
    features = list(data.schema.features)
    columns = list(data.columns)
    for index in _list_special_indices(data.schema):
        values = features[index].special_values
        column = columns[index]
        is_special = np.isin(column, values)
        codes = np.where(is_special, np.searchsorted(values, column), len(values))  # The last is for ordinary numbers.
        categories = tuple(map(float, range(len(values) + 1)))
        features.append(Feature(f"{features[index].name}\0code", "numeric-category", categories))
        columns.append(np.where(np.isnan(column), np.nan, codes))
        features[index] = replace(features[index], special_values=())
        columns[index] = np.where(is_special, np.nan, column)
    return replace(data, schema=replace(data.schema, features=tuple(features)), columns=columns)


def restore_special_values(schema: Schema, formula: Formula) -> Formula:
    """Return `formula`, which is over the features from `separate_special_values`, over the original `schema`."""
    special_indices = _list_special_indices(schema)

    def restore_atom(atom: AtomicFormula) -> Formula:
        index, condition, _ = atom
        is_code = index >= len(schema.features)
        index = special_indices[index - len(schema.features)] if is_code else index
        values = schema.features[index].special_values
        if not values:
            return atom
        if isinstance(condition, Interval):
            ordinary = condition._replace(missing=False)
            included = values if condition.missing else ()
        else:
            ordinary = (
                Interval(missing=False) if condition.contains(len(values)) else Interval(math.inf, math.inf, False)
            )
            included = tuple(value for code, value in enumerate(values) if condition.contains(code))
        atoms = exclude_values(index, ordinary, [value for value in values if value not in included])
        for value in included:
            if not (ordinary.has_values and ordinary.contains(value)):
                atoms.append(AtomicFormula(index, Interval(math.nextafter(value, -math.inf), value, False)))
        atoms.sort(key=lambda item: item.condition)
        if condition.missing:
            atoms.append(AtomicFormula(index, Interval(math.inf, math.inf, True)))
        return combine_formulas(schema, atoms, is_conjunction=False)

    return map_atoms(schema, formula, restore_atom) if special_indices else formula


def restore_tree(model: Ensemble, schema: Schema) -> Ensemble:
    """Return the tree `model`, fitted on separated features, over `schema`.

    If it tests a feature with special values, it becomes nested rules, since one split cannot exclude a value.
    """
    tree = model.tree
    statistics = tree.statistics and replace(tree.statistics, competitors=None, competitor_scores=None)
    if all(index < len(schema.features) and not schema.features[index].special_values for index in tree.input_indices):
        return replace(model, trees=(replace(tree, statistics=statistics),)).with_schema(schema)
    traversal = tree.traversal
    nodes = [0]  # Breadth first, with the children in the order in which the tree prints them.
    formulas: list[Formula] = [ALWAYS]
    for parent in nodes:
        for child in traversal.children[parent]:
            atom = AtomicFormula(traversal.feature[parent], traversal.condition[child])
            formulas.append(ALWAYS if child == traversal.children[parent][-1] else restore_special_values(schema, atom))
            nodes.append(child)
    class_indices = None if tree.class_indices is None else tree.class_indices[nodes]
    numbers = np.array(tree.rule_numbers)[nodes]
    rules = build_rule_list(
        schema, formulas, tree.n_children[nodes].tolist(), tree.value[nodes], class_indices, numbers
    )
    statistics = statistics and statistics.take(np.array(nodes))
    return replace(model, schema=schema, trees=(replace(rules, statistics=statistics),), kind="rule list")
