"""The HTML form that scores a record. It runs the javascript backend's output, which `build` verifies."""

from dataclasses import replace
from typing import Any

import numpy as np

from treegen.analysis.rules import build_rule_reports
from treegen.analysis.text import describe_scoring, format_base_points
from treegen.codegen.render import GeneratedArtifact, render_artifact
from treegen.model.captions import describe_scores
from treegen.model.conditions import decode_value
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_value
from treegen.model.output_transform import OutputTransform
from treegen.model.schema import UNSEEN, Feature, Schema
from treegen.model.tree import Tree
from treegen.options import EmitOptions

_INPUT_HINTS = {
    "number": "A number",
    "date": "YYYY-MM-DD",
    "timestamp": "YYYY-MM-DD hh:mm:ss",
    "month": "YYYY-MM",
    "time": "hh:mm",
    "duration": "hh:mm:ss",
}


def render_scoring_script(model: Ensemble, templates: str | None = None) -> GeneratedArtifact:
    options = EmitOptions(rule_number=model.is_standalone, templates=templates)
    return render_artifact(model, "javascript", None, options, strings="script")._replace(file_name="report.html")


def render_leaf_index_script(model: Ensemble, templates: str | None) -> str:
    """Return a script that finds a record's leaf in each tree, from which the page computes score contributions.

    Each tree gets its own score, whose value is the leaf's node index, so the page needs no traversal code.
    """
    n_scores = max(len(model.trees), 2)  # A single score would be returned as a scalar, not a list.
    schema = replace(model.schema, classes=tuple(range(n_scores)), event=None)
    trees = tuple(
        replace(tree, value=np.arange(float(tree.n_nodes))[:, None], first_score=index, class_indices=None)
        for index, tree in enumerate(model.trees)
    )
    index_model = Ensemble(schema, trees, OutputTransform((0.0,) * n_scores)).with_schema(schema)
    return render_scoring_script(index_model, templates).source


def build_form_data(model: Ensemble) -> dict[str, Any]:
    scorer = model.scorer
    schema = scorer.schema
    data: dict[str, Any] = {
        "kind": scorer.kind,
        "isStandalone": scorer.is_standalone,
        "target": format_value(schema.target),
        "classes": [format_value(label) for label in schema.classes],
        "event": schema.event,
        "base": scorer.transform.base,
        "fields": [_build_form_field(schema, feature) for feature in model.inputs],
    }
    if model.inner or not scorer.is_standalone:
        data["terms"] = [_build_tree_data(model, tree) for tree in scorer.trees]
    if not scorer.is_standalone:
        data["start"] = format_base_points(scorer) if scorer.has_points else None
        data["meaning"] = describe_scores(scorer) if model.inner else describe_scoring(scorer)
    if model.inner:
        decisions = {rule.rule: [rule.answer, rule.conditions] for rule in build_rule_reports(model)}
        data["policy"] = {"target": format_value(model.schema.target), "rules": decisions}
    return data


def _build_form_field(schema: Schema, feature: Feature) -> dict[str, Any]:
    field: dict[str, Any] = {
        "name": feature.name,
        "label": format_value(feature.name),
        "kind": feature.kind,
        "hint": _INPUT_HINTS.get(feature.kind, "Type, or pick from the list"),
        "markers": schema.get_missing_markers(feature),
    }
    if not feature.is_categorical:
        return field
    categories = [feature.get_category(code) for code in range(len(feature.categories))]
    unseen_category = decode_value(feature, UNSEEN)
    return field | {
        "levels": [str(category) for category in categories],
        "words": [format_value(category) for category in categories],
        "spellings": list(feature.aliases),
        "stranger": None if unseen_category is None else str(unseen_category),
    }


def _build_tree_data(model: Ensemble, tree: Tree) -> dict[str, Any]:
    """Return the data that the page needs to show the contribution of `tree` to the score."""
    if model.scorer.kind != "ensemble":
        return {"rule": tree.rule_numbers} | ({"steps": tree.rule.multipliers.tolist()} if tree.slope else {})
    return {
        "first": tree.first_score,
        "parent": tree.parent.tolist(),
        "field": np.searchsorted(model.input_indices, tree.feature).tolist(),
        "value": tree.value.round(7).tolist(),
    }
