"""Deciding whether two models agree on every possible row, and by how much their scores can differ."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from treegen.analysis.proofs.outputs import compute_row_outputs, format_outputs
from treegen.errors import TreegenError
from treegen.model.conditions import CategorySet, Condition
from treegen.model.ensemble import Ensemble
from treegen.model.schema import UNSEEN, Feature, Schema
from treegen.solver.encoding import FALSE
from treegen.solver.models import ConditionMapper, EncodedModel, encode_outputs_differ, have_same_link, sum_choices
from treegen.solver.problem import Problem
from treegen.solver.rows import RowDecoder, collect_histograms


class Equivalence(NamedTuple):
    is_equivalent: bool | None  # None if the solver ran out of time.
    example: dict[str, Any] | None = None  # A row on which they differ, in the prediction if any row does.
    old_outputs: str = ""
    new_outputs: str = ""
    max_score_change: float | None = None  # None unless both have one score with the same meaning.
    is_change_exact: bool = True  # False if it is only an upper bound.


def check_equivalence(old: Ensemble, new: Ensemble, timeout: float, *, answers_only: bool) -> Equivalence | None:
    """Compare the outputs of two models. Return None if their inputs or their outputs are of different types."""
    schema = _merge_schemas(old, new)
    has_labels = all(model.is_standalone or model.schema.classes for model in (old, new))
    if schema is None or ((old.inner or new.inner) and not has_labels):
        return None
    problem = Problem(schema, timeout)
    encoder = problem.encoder
    first, second = (EncodedModel(problem, model, _build_mapper(model.schema, schema)) for model in (old, new))

    def encode_labels_differ() -> int:
        others = second.predictions
        items = first.predictions.items()
        return encoder.encode_or(encoder.encode_and([literal, -others.get(label, FALSE)]) for label, literal in items)

    queries = [encode_labels_differ] if has_labels else []
    if not (answers_only and has_labels):
        queries.append(lambda: encode_outputs_differ(first, second))
    result = Equivalence(True)
    for encode_query in queries:
        required = [encode_query()]
        solution = problem.solve(required)
        if solution.status == "unknown":
            result = Equivalence(None)
        if solution.assignment:
            decoder = RowDecoder(problem, range(len(schema.features)), collect_histograms(old, new))
            values = decoder.find_plausible_row(required, solution.assignment)
            row = {schema.features[index].name: value for index, value in values.items()}
            before, after = (compute_row_outputs(model, model.encode_record(row)) for model in (old, new))
            if (before.prediction, before.outputs) == (after.prediction, after.outputs):
                raise TreegenError(f"Internal error in treegen: the models agree on the row {row}. Please report it.")
            result = Equivalence(False, row, format_outputs(old, before), format_outputs(new, after))
            break
    is_comparable = (
        have_same_link(old.scorer, new.scorer) and old.scorer.event_score_index == new.scorer.event_score_index
    )
    if result.is_equivalent or not is_comparable or (old.scorer.schema.event is None and old.scorer.n_scores > 1):
        return result
    change, is_exact = _find_max_score_change(old.scorer, new.scorer, schema, timeout)
    return result._replace(max_score_change=change, is_change_exact=is_exact)


def _find_max_score_change(old: Ensemble, new: Ensemble, schema: Schema, timeout: float) -> tuple[float, bool]:
    """Return the largest absolute difference of the scores and True, or else an upper bound and False."""
    reached = bound = 0.0
    index = old.event_score_index
    for low, high in ((old, new), (new, old)):
        problem = Problem(schema, timeout / 2)
        lower, higher = (EncodedModel(problem, model, _build_mapper(model.schema, schema)) for model in (low, high))
        objective = sum_choices([*higher.list_choices(index), *lower.list_choices(index, -1)])
        solution = problem.solve([], objective, optimize=True)
        if assignment := solution.assignment:
            reached = max(
                reached, float(higher.compute_scores(assignment)[0, index] - lower.compute_scores(assignment)[0, index])
            )
        bound = max(bound, min(solution.bound, high.compute_score_bounds()[1] - low.compute_score_bounds()[0]))
    is_exact = math.isclose(reached, bound, rel_tol=1e-5, abs_tol=1e-6 * max(old.max_abs_score, new.max_abs_score))
    return (reached, True) if is_exact else (bound, False)


def _merge_schemas(old: Ensemble, new: Ensemble) -> Schema | None:
    """Return the inputs of both models, in which each spelling or missing-value marker of either is a category."""
    features: dict[str, Feature] = {}
    markers = dict.fromkeys([*old.schema.text_markers, *new.schema.text_markers])
    for feature in (*old.inputs, *new.inputs):
        known = features.get(feature.name, feature)
        if (known.value_type, known.is_categorical) != (feature.value_type, feature.is_categorical):
            return None
        categories = dict.fromkeys([*known.categories, *feature.categories, *feature.aliases])
        if feature.kind == "category" and set(old.schema.text_markers) != set(new.schema.text_markers):
            categories |= markers
        features[feature.name] = replace(known, categories=tuple(categories), aliases={})
    return Schema(tuple(features.values()), "")


def _build_mapper(source: Schema, merged: Schema) -> ConditionMapper:
    indices = {feature.name: index for index, feature in enumerate(merged.features)}
    source_codes: dict[int, list[float]] = {}  # By source index: the encoding of each merged category.

    def map_condition(index: int, condition: Condition) -> tuple[int, Condition]:
        feature = source.features[index]
        merged_index = indices[feature.name]
        if not isinstance(condition, CategorySet):
            return merged_index, condition
        if index not in source_codes:
            markers = source.get_missing_markers(feature)
            source_codes[index] = [feature.encode(item, markers) for item in merged.features[merged_index].categories]
        negated = condition.contains(UNSEEN)
        codes = frozenset(
            code for code, value in enumerate(source_codes[index]) if condition.contains(value) != negated
        )
        return merged_index, CategorySet(codes, negated, condition.missing)

    return map_condition
