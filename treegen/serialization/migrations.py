"""Migration of model files in formats 1 and 2.

Format 1 holds one tree, with class totals instead of probabilities and no rule numbers. Neither format stores
settings, so they are recovered from the rest of the file.
"""

import hashlib
import math
import re
from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np

from treegen.model.ensemble import Ensemble, build_routing_arrays, pack_float64
from treegen.model.event import find_rarer_class, with_event
from treegen.model.metadata import CheckResult, ModelMetadata
from treegen.model.overrides import find_override_rules
from treegen.model.schema import ColumnFormat, Feature, Schema
from treegen.model.settings import ModelSettings
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.serialization.nodes import StoredNode, deserialize_counts, deserialize_tree


class _V1Conventions(msgspec.Struct):
    """Format 1 stored one decimal mark and one date order for the whole file."""

    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    units: dict[str, str] = {}


def migrate_v1_model(schema: Schema, nodes: list[StoredNode], metadata: ModelMetadata, conventions: Any) -> Ensemble:
    conventions = msgspec.convert(conventions, _V1Conventions)
    features = tuple(replace(f, column_format=_build_column_format(f, conventions)) for f in schema.features)
    schema = replace(schema, features=features, target_format=_build_column_format(Feature(schema.target), conventions))

    totals = deserialize_counts([node.totals for node in nodes], schema)
    sums = totals.sum(axis=1, keepdims=True)
    # An imported tree's totals are already probabilities. Dividing them would change their last bits.
    probabilities = totals / np.where((sums == 0) | (np.abs(sums - 1) < 1e-12), 1, sums)
    for node, row in zip(nodes, probabilities.tolist(), strict=True):
        node.probabilities = row
        node.counts = node.totals if node.counts is None else node.counts
    tree = replace(deserialize_tree(nodes, schema, is_standalone=True), explicit_rule_numbers=None)

    model = Ensemble.from_tree(tree, metadata).with_metadata(checks=tuple(map(_invalidate_check, metadata.checks)))
    return replace(model, legacy_fingerprint=_compute_v1_fingerprint(tree, totals))


def _build_column_format(feature: Feature, conventions: _V1Conventions) -> ColumnFormat:
    if feature.value_type == "number":
        return ColumnFormat(conventions.decimal, percent=None, unit=conventions.units.get(feature.name))
    return ColumnFormat(date_order=conventions.date_order) if feature.value_type == "date" else ColumnFormat()


def _invalidate_check(check: CheckResult) -> CheckResult:
    """Mark a passed check as not run: format 1 did not record its model or file, so either may have changed."""
    if check.status != "verified":
        return check
    reason = "It passed once, but this file does not record for which model. Run `treegen verify`."
    return msgspec.structs.replace(check, status="not run", details=(reason,))


def _compute_v1_fingerprint(tree: Tree, totals: Array) -> str:
    schema = tree.schema
    inputs = [(f.name, f.kind, f.categories, sorted(f.aliases.items())) for f in tree.inputs]
    description = ascii((inputs, schema.markers, schema.text_markers, schema.classes))
    predictions = tree.value[:, 0] if tree.class_indices is None else tree.class_indices
    numbers = pack_float64(*build_routing_arrays(tree, tree.input_indices), predictions, totals.ravel())
    return hashlib.sha256(description.encode() + numbers).hexdigest()[:12]


class _LegacyOptions(msgspec.Struct):
    """The recorded training options that became settings."""

    algorithm: str = "auto"
    prune: str = "auto"
    cutoff: float | None = None
    monotone: dict[str, str] = {}
    weight: str | None = None
    weights_are: str | None = None
    class_weight: str | dict[str, str | float] | None = None


def add_settings(model: Ensemble, training: dict[str, Any], version: int) -> Ensemble:
    """Return `model` with settings and an event. `training` is that field of the file. No prediction changes."""
    options = msgspec.convert(model.metadata.options, _LegacyOptions)
    schema = model.schema
    if len(schema.classes) == 2 and schema.event is None:
        model = with_event(model, _find_event(model, options))

    class_weights: Any = options.class_weight
    if isinstance(class_weights, dict):
        by_index = {schema.find_class_index(label): weight for label, weight in class_weights.items()}
        class_weights = [by_index.get(index, 1.0) for index in range(len(schema.classes))]
    is_learned = bool(re.match("auto|sized by", model.metadata.method))
    can_clip = model.has_points or (is_learned and options.prune != "none")
    fields = {
        "cutoff": options.cutoff,
        "monotone": options.monotone,
        "locked_rules": training.get("fixed_rules") or _find_locked_scorecard_rules(model),
        "weight_column": options.weight,
        "weight_type": options.weights_are,
        "class_weights": class_weights,
        "fractional_rows": options.algorithm == "c45",
        "clip_outliers": schema.is_regression and version == 2 and can_clip,
    }
    model = replace(model, settings=msgspec.convert(fields, ModelSettings, strict=False))
    if model.is_tree:
        return model.with_settings(smoothing=_recover_smoothing(model.tree, model.settings))
    if model.has_points and schema.is_regression and not model.metadata.edited:
        return model.with_settings(point_step=_recover_point_step(model))
    return model


def _find_event(model: Ensemble, options: _LegacyOptions) -> int:
    """Return the rarer class, or 1 if it is unknown or an imported model has a cutoff, which applied to class 1."""
    if model.kind == "ensemble" and options.cutoff is not None:
        return 1
    has_priors = model.kind == "ensemble" or (model.trees and model.trees[0].counts is not None)
    event = find_rarer_class(model) if has_priors else None
    return 1 if event is None else event


def _find_locked_scorecard_rules(model: Ensemble) -> list[int]:
    if not model.has_points:
        return []
    if match := re.search(r", with (\d+) rules? given", model.metadata.method):
        return [tree.rule.number for tree in model.trees[: int(match[1])]]
    return find_override_rules(model) if model.metadata.edited else []


def _recover_smoothing(tree: Tree, settings: ModelSettings) -> float:
    """Solve totals + smoothing * parent's probabilities = (weight + smoothing) * probabilities at each node.

    Monotone pooling, locked rules and edits change some nodes, so this returns the solution that most nodes share.
    """
    if tree.counts is None or tree.class_indices is None or tree.n_nodes == 1 or settings.fractional_rows:
        return 0.0
    class_sizes = tree.counts[0]
    class_weights = np.ones(len(class_sizes))
    if settings.class_weights == "balanced":
        class_weights /= np.maximum(class_sizes, 1e-100)
    elif settings.class_weights is not None:
        class_weights *= settings.class_weights
    with np.errstate(all="ignore"):
        totals = tree.counts * class_weights * class_sizes.sum() / (class_weights @ class_sizes)
        residuals = (totals - totals.sum(axis=1, keepdims=True) * tree.value)[1:]
        differences = tree.value[1:] - tree.value[tree.parent[1:]]
        solutions = (residuals * differences).sum(axis=1) / (differences**2).sum(axis=1)
    solutions = solutions[(solutions > -1e-6) & (solutions < 1e15)]
    if not len(solutions):
        return 0.0
    median = float(np.median(solutions))
    if np.isclose(solutions, median, rtol=1e-6, atol=1e-6).mean() > 0.5:
        return float(f"{median:.12g}") if median > 1e-6 else 0.0
    return float(round(median))


def _recover_point_step(model: Ensemble) -> float:
    """Return the largest power of ten that divides all the points."""
    divisor = math.gcd(int(model.transform.base[0]), *(int(tree.value.sum()) for tree in model.trees))
    step = 1
    while model.trees and divisor and divisor % (10 * step) == 0:
        step *= 10
    return float(step)
