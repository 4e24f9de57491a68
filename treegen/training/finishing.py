"""Post-processing of a fitted model: unused features and missing value markers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treegen.data.parsing.markers import EXPORT_MARKERS
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import CompoundFormula, Formula, iter_atoms
from treegen.model.rule_list import RuleList
from treegen.model.schema import UNSEEN, ColumnFormat, Feature
from treegen.model.tree import Tree
from treegen.training.scorecard.missing_values import add_average_rules

# Scoring data may mark missing values with these, even if the training data did not.
_COMMON_MISSING_MARKERS = ("?", "NA", "N/A", "#N/A", "NULL", "null", "nan")


def finalize_model(model: Ensemble) -> Ensemble:
    model = _route_missing_like_markers(strip_unused_features(model))
    return add_text_markers(add_average_rules(model) if model.has_points else model, _COMMON_MISSING_MARKERS)


def strip_unused_features(model: Ensemble) -> Ensemble:
    """Return `model` with only the name and kind of each unused feature, and none of its values."""
    used = set(model.input_indices)
    features = tuple(
        feature
        if index in used or feature.kind == "boolean"
        else Feature(feature.name, feature.kind, column_format=ColumnFormat(percent=None))
        for index, feature in enumerate(model.schema.features)
    )
    return model.with_schema(replace(model.schema, features=features))


def _route_missing_like_markers(model: Ensemble) -> Ensemble:
    """Route missing values like a category such as "NA", in features that had no missing value in training.

    The category stays, since it may mean Namibia. But pandas reads it as missing, which must give the same prediction.
    """
    features = list(model.schema.features)
    marker_codes = {}
    for index in model.input_indices:
        markers = [marker for marker in (*EXPORT_MARKERS, "None") if marker in features[index].category_codes]
        if markers and not features[index].has_missing:
            marker_codes[index] = features[index].category_codes[markers[0]]
            features[index] = replace(features[index], has_missing=True)
    if not marker_codes:
        return model
    trees: list[Tree] = []
    for tree in model.trees:
        if isinstance(tree, RuleList):
            formulas = tuple(_match_missing_like_markers(formula, marker_codes) for formula in tree.formulas)
            trees.append(replace(tree, formulas=formulas))
            continue
        branches = tree.missing_branch.copy()
        for node in np.flatnonzero(np.isin(tree.feature, list(marker_codes))).tolist():
            code = marker_codes[tree.feature[node]]
            branches[node] = tree.get_split_categories(node).get(code, tree.unseen_branch[node])
        trees.append(replace(tree, missing_branch=branches))
    return replace(model, trees=tuple(trees)).with_schema(replace(model.schema, features=tuple(features)))


def _match_missing_like_markers(formula: Formula, marker_codes: dict[int, int]) -> Formula:
    if isinstance(formula, CompoundFormula):
        operands = tuple(_match_missing_like_markers(operand, marker_codes) for operand in formula.operands)
        return formula._replace(operands=operands)
    if formula.feature_index not in marker_codes:
        return formula
    missing = formula.condition.contains(marker_codes[formula.feature_index])
    return formula._replace(condition=formula.condition._replace(missing=missing))


def _separates_missing_from_unseen(tree: Tree) -> bool:
    is_text = np.array([feature.kind == "category" for feature in tree.schema.features] + [False])
    if isinstance(tree, RuleList):
        atoms = (atom for formula in tree.formulas for atom in iter_atoms(formula) if is_text[atom.feature_index])
        return any(atom.condition.missing != atom.condition.contains(UNSEEN) for atom in atoms)
    return bool((is_text[tree.feature] & (tree.missing_branch != tree.unseen_branch)).any())


def add_text_markers(model: Ensemble, markers: Sequence[str]) -> Ensemble:
    """Add `markers` to the schema if any split routes missing values and unseen categories differently."""
    schema = model.schema
    if not any(map(_separates_missing_from_unseen, model.trees)):
        return model
    added = {marker for marker in markers if not any(marker in feature.category_codes for feature in model.inputs)}
    return model.with_schema(replace(schema, text_markers=tuple(sorted({*schema.text_markers, *added}))))
