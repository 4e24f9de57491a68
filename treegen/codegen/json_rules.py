"""JSON rules: one self-contained rule per leaf. rules.schema.json, in this directory, defines the format."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from treegen.model.conditions import Condition, Interval, compute_bounds
from treegen.model.counts import SQUARED_ERROR
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import SCORE_INDEX, CompoundFormula, Formula, get_subject
from treegen.model.rule_list import RuleList
from treegen.model.schema import Feature
from treegen.model.tree import Tree

_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def _serialize_json(value: Any) -> str:
    return _encode_json(value).replace("</", "<\\/").replace("<!", "\\u003c!")  # Also safe in an HTML script.


def _normalize_number(number: float) -> float:
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def build_rules_context(model: Ensemble, *, strict: bool) -> dict[str, Any]:
    schema = model.schema
    inputs = [_encode_input(feature, schema.get_missing_markers(feature), strict) for feature in model.inputs]
    context = {
        "version": 3 if _needs_version_3(model) else 1 if model.is_tree else 2,
        "strict": strict,
        "fingerprint": model.fingerprint,
        "edited": model.metadata.edited,
        "inputs": list(map(_serialize_json, inputs)),
        "inner": model.inner and _build_model_fields(model.inner),
    }
    return context | _build_model_fields(model)


def _needs_version_3(model: Ensemble) -> bool:
    transform = model.transform
    has_new_output = transform.offset or transform.non_negative or transform.minus_one or transform.calibration
    return bool(model.rule_list or model.settings.reason_texts or has_new_output)


def _build_model_fields(model: Ensemble) -> dict[str, Any]:
    schema = model.schema
    return {
        "target": _serialize_json(schema.target),
        "classes": _serialize_json(schema.classes) if schema.classes else None,
        "combine": None if model.is_standalone else _serialize_json(_encode_output_transform(model)),
        "is_ordered": model.rule_list is not None,
        "rules": list(_iter_ordered_rules(model, model.rule_list) if model.rule_list else _iter_rules(model)),
    }


def _encode_input(feature: Feature, markers: tuple[str, ...], strict: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"column": feature.name, "type": feature.value_type, "missing": ["", *markers]}
    if feature.should_reject_grouped:
        fields["refuses_grouped"] = True
    if strict and feature.kind in ("category", "numeric-category"):
        fields["categories"] = _list_categories(feature, range(len(feature.categories)))
    return fields


def _list_categories(feature: Feature, codes: Iterable[int]) -> list[Any]:
    if feature.kind == "category":
        return feature.list_aliases(codes)
    return [feature.get_category(code) for code in sorted(codes)]


def _encode_output_transform(model: Ensemble) -> dict[str, Any]:
    transform = model.transform
    fields: dict[str, Any] = {
        "base": list(map(_normalize_number, transform.base)),
        "link": transform.link,
        "scale": _normalize_number(float(transform.scale)),
    }
    if transform.offset:
        fields["offset"] = transform.offset
    if transform.non_negative:
        fields["non_negative"] = True
    if transform.minus_one:
        fields["minus_one"] = True
    if transform.calibration:
        fields["calibration"] = asdict(transform.calibration)
    if cutoff := transform.cutoff:
        operator = "from" if cutoff.inclusive else "above"
        positive_class = model.schema.classes[cutoff.positive]
        return fields | {"cutoff": {"class": positive_class, operator: _normalize_number(float(cutoff.score))}}
    return fields


def _iter_ordered_rules(model: Ensemble, rules: RuleList) -> Iterator[dict[str, Any]]:
    for leaf in rules.traversal.leaves:
        outputs = _encode_prediction(rules, leaf)
        if model.inner:
            outputs = {"prediction": outputs["prediction"], "support": outputs["support"]}
        conditions = [_serialize_json(item) for item in _encode_formula(model, rules.compute_formula(leaf))]
        yield _build_rule_fields(model, rules.rule_numbers[leaf], conditions, outputs)


def _build_rule_fields(model: Ensemble, number: int, conditions: list[str], outputs: dict[str, Any]) -> dict[str, Any]:
    if number in model.settings.reason_texts:
        outputs["because"] = model.settings.reason_texts[number]
    return {"number": number, "conditions": conditions, "facts": _serialize_json(outputs)[1:-1]}


def _encode_formula(model: Ensemble, formula: Formula) -> list[dict[str, Any]]:
    """Return the conditions whose conjunction is `formula`."""
    if isinstance(formula, CompoundFormula):
        operands = [_encode_formula(model, operand) for operand in formula.operands]
        return [item for operand in operands for item in operand] if formula.is_conjunction else [{"any": operands}]
    fields = _encode_condition(get_subject(model.schema, formula.feature_index), formula.condition)
    if formula.feature_index == SCORE_INDEX:
        del fields["column"], fields["missing"]
        return [{"score": model.scorer.event_score_index, **fields}]
    return [fields]


def _iter_rules(model: Ensemble) -> Iterator[dict[str, Any]]:
    features = model.schema.features
    cache: dict[tuple[int, Condition], str] = {}  # Adjacent rules share most of their conditions.
    for tree_number, tree in enumerate(model.trees, 1):
        for node, region in tree.traversal.iter_regions():
            if not tree.rule_numbers[node]:
                continue
            for key in region.items():
                if key not in cache:
                    cache[key] = _serialize_json(_encode_condition(features[key[0]], key[1]))
            outputs = _encode_prediction(tree, node) if model.is_tree else _encode_points(model, tree, node)
            if model.kind == "ensemble":
                outputs["tree"] = tree_number
            conditions = [cache[key] for key in region.items()]
            yield _build_rule_fields(model, tree.rule_numbers[node], conditions, outputs)


def _get_support(tree: Tree, node: int) -> float | None:
    return _normalize_number(float(tree.statistics.support[node])) if tree.statistics else None


def _encode_prediction(tree: Tree, node: int) -> dict[str, Any]:
    support = _get_support(tree, node)
    counts = tree.counts
    outputs: dict[str, Any] = {"prediction": tree.predictions[node], "support": support, "confidence": None}
    if tree.class_indices is not None:
        if support and counts is not None:
            outputs["confidence"] = float(counts[node, tree.class_indices[node]]) / support
        outputs["probabilities"] = tree.value[node].tolist()
    elif counts is not None:
        outputs["standard_deviation"] = math.sqrt(counts[node, SQUARED_ERROR] / support) if support else 0.0
    return outputs


def _encode_points(model: Ensemble, tree: Tree, node: int) -> dict[str, Any]:
    points = [0.0] * model.n_scores
    points[tree.first_score : tree.first_score + tree.value.shape[1]] = tree.value[node].tolist()
    return {"points": list(map(_normalize_number, points)), "support": _get_support(tree, node)}


def _encode_condition(feature: Feature, condition: Condition) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if not condition.has_values:
        fields["in"] = []
    elif isinstance(condition, Interval):
        for operator, value in compute_bounds(feature, condition):
            fields[operator] = feature.time_scale.formatter(value) if feature.time_scale else _normalize_number(value)
    elif condition.codes:
        fields["not_in" if condition.negated else "in"] = _list_categories(feature, condition.codes)
    return {"column": feature.name, **fields, "missing": condition.missing}
