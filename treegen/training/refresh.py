"""Refreshing a model: refitting its outputs and statistics on new rows, with its rules and rule numbers fixed."""

from dataclasses import replace
from typing import Any

import numpy as np

from treegen.analysis.band_counts import count_source_bands, with_band_counts
from treegen.analysis.drift.baseline import compute_baseline, compute_database_baseline, sample_distributions
from treegen.analysis.scored_rows import ScoredRows, read_labeled_rows, read_scored_rows
from treegen.data.dataset import Dataset
from treegen.data.outliers import MIN_ROW_COUNT, compute_clip_bounds
from treegen.data.target import MAX_TARGET
from treegen.database.counting import query_clip_bounds
from treegen.database.relation import Relation
from treegen.errors import DataError, LimitError, OptionError, UnsupportedModelError, format_names, format_plural
from treegen.inference.table_predictor import read_model_table
from treegen.model.counts import WEIGHT
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_cutoff
from treegen.model.metadata import DriftBaseline
from treegen.model.monotone import find_violated_constraints
from treegen.model.reasons import compute_leaf_reasons, has_reasons
from treegen.model.statistics import LeafCounts, with_statistics
from treegen.model.tree import NodeStatistics
from treegen.options import ReadOptions
from treegen.training.scorecard.missing_values import update_average_rules
from treegen.training.scorecard.refit import fit_intercept, fit_unrounded_points, round_to_integer_points
from treegen.training.tree.constraints import pool_monotone_violations
from treegen.training.tree.refit import refit_tree
from treegen.utils.logging import collect_warnings, log_warning

_METHOD_SUFFIX = "; refreshed on new rows"
_MAX_SCORE_SHIFT = 0.35  # In log odds: 10 points on the default scale.


def refresh_model(model: Ensemble, source: Any, read_options: ReadOptions, *, intercept_only: bool = False) -> Ensemble:
    """Refit `model` on `source`, which comes from `open_source`: a path, an in-memory table or a `Relation`."""
    if model.inner:
        return _refresh_policy(model, model.inner, source, read_options, intercept_only=intercept_only)
    if intercept_only and not model.has_points:
        raise OptionError(f"--intercept-only is for a scorecard; got kind={model.kind!r}.")
    if model.kind == "ensemble":
        raise UnsupportedModelError(
            "Only a tree or a scorecard can be refreshed. Train an ensemble again in its own library."
        )
    rows = read_labeled_rows(model, source, read_options, require_weight=True)
    if model.settings.clip_outliers and rows.n_rows >= MIN_ROW_COUNT:
        model, rows = _update_clip_bounds(model, source, rows)
    groups = compute_leaf_counts(model, rows)
    data = None
    if model.settings.fractional_rows and not isinstance(source, Relation):
        columns = [rows.predictions.columns.get(index, rows.y) for index in range(len(model.schema.features))]
        data = Dataset(model.schema, columns, rows.y_true, rows.weight * _compute_weight_scale(model, rows))
    refitted = refit_model(model, groups, data, intercept_only=intercept_only)
    return with_row_summaries(refitted, source, rows)


def _refresh_policy(
    model: Ensemble, inner: Ensemble, source: Any, read_options: ReadOptions, *, intercept_only: bool
) -> Ensemble:
    """Refit the inner model, and count the rows of each rule again. No rule of the policy changes."""
    if not isinstance(source, Relation):  # Read once, since it may be a stream.
        source = read_model_table(model, source, read_options)
    refreshed = replace(model, inner=refresh_model(inner, source, read_options, intercept_only=intercept_only))
    if refreshed.scorer.fingerprint != inner.fingerprint:
        refreshed = replace(refreshed, legacy_fingerprint=None).with_metadata(checks=())
    with collect_warnings(propagate=False):
        return with_decision_statistics(refreshed, source, read_labeled_rows(refreshed, source, read_options))


def with_decision_statistics(model: Ensemble, source: Any, rows: ScoredRows) -> Ensemble:
    """Return the policy `model` with the rows and the outcomes of each rule, and a baseline of its inputs."""
    assert model.rule_list is not None
    schema = model.scorer.schema
    counts = rows.compute_decision_counts()
    support = counts[:, WEIGHT] if schema.is_regression else counts.sum(axis=1)
    target_counts = counts[:, : len(schema.classes) or None] if rows.has_target else None
    rules = replace(model.rule_list, statistics=NodeStatistics(support), target_counts=target_counts)
    own_inputs = replace(model, trees=(rules,), kind="rule list", inner=None)
    unweighted = rows._replace(weight=rows.row_counts)
    baseline = build_drift_baseline(own_inputs, source, unweighted)
    return replace(model, trees=(rules,)).with_metadata(rows=rows.n_rows, population=baseline)


def _update_clip_bounds(model: Ensemble, source: Any, rows: ScoredRows) -> tuple[Ensemble, ScoredRows]:
    """Return `model` with the clip bounds of `rows`, found as in training, and rows that do not span a bound."""
    if not isinstance(source, Relation):
        bounds = compute_clip_bounds(rows.y[rows.weight > 0])
        return model.with_settings(clip_bounds=bounds), rows
    weight = model.settings.weight_column
    bounds = query_clip_bounds(source, model.schema, weight, int(rows.row_counts[rows.weight > 0].sum()))
    model = model.with_settings(clip_bounds=bounds)
    if bounds:
        rows = read_scored_rows(model, source, ReadOptions(), weight_column=weight).drop_unlabeled()
    return model, rows


def with_row_summaries(model: Ensemble, source: Any, rows: ScoredRows) -> Ensemble:
    """Return `model` with the drift baseline of `rows` and, for a scorecard, the counts of its bands."""
    if model.has_points and rows.has_target:
        model = with_band_counts(model, count_source_bands(model, source, rows))
    return model.with_metadata(population=build_drift_baseline(model, source, rows))


def build_drift_baseline(model: Ensemble, source: Any, rows: ScoredRows) -> DriftBaseline:
    weight = None if np.array_equal(rows.weight, rows.row_counts) else rows.weight
    are_counts = weight is not None and _has_count_weights(model, rows)
    if isinstance(source, Relation):
        return compute_database_baseline(
            model, source, sample_distributions(model, source), weights_are_counts=are_counts
        )
    return compute_baseline(model, rows.predictions.columns, rows.n_rows, weight, weights_are_counts=are_counts)


def _has_count_weights(model: Ensemble, rows: ScoredRows) -> bool:
    if model.settings.weight_type is not None:
        return model.settings.weight_type == "counts"
    return bool((rows.weight == np.floor(rows.weight)).all())


def _compute_weight_scale(model: Ensemble, rows: ScoredRows) -> float:
    """Return the factor that makes relative weights average 1, as in training. For counts it is 1."""
    return 1.0 if _has_count_weights(model, rows) else float(rows.row_counts[rows.weight > 0].sum() / rows.weight.sum())


def compute_leaf_counts(model: Ensemble, rows: ScoredRows) -> LeafCounts:
    schema = model.schema
    weight = rows.weight
    if rows.unknown_label_count:
        raise DataError(
            f"Column {schema.target!r} holds a class that the model lacks, in "
            f"{format_plural(rows.unknown_label_count, 'row')}: {format_names(rows.unknown_labels)}. "
            f"The model has {format_names(schema.classes)}."
        )
    if schema.is_regression and not (np.abs(rows.y_true) <= MAX_TARGET).all():
        raise DataError(f"Column {schema.target!r} holds a number too large for a target (limit {MAX_TARGET:g}).")
    if not weight.any():
        raise DataError("Every row's weight is zero.")
    return rows.group_by_leaves(model, _compute_weight_scale(model, rows))


def refit_model(
    model: Ensemble, groups: LeafCounts, data: Dataset | None = None, *, intercept_only: bool = False
) -> Ensemble:
    """Return `model` with outputs and statistics from `groups`. `data` is as in `refit_tree`.

    A tree's rule keeps its class, which may be a deliberate decision, unless a cutoff determines the class.
    """
    with collect_warnings() as warnings:
        refitted = with_statistics(model.drop_statistics(), groups).with_settings(reasons={})
        if model.is_standalone:
            refitted = _refit_probabilities_or_means(model, refitted, groups, data)
        else:
            refitted = fit_intercept(refitted, groups) if intercept_only else _refit_points(refitted, groups)
            _check_threshold_scale(model, refitted, groups)
        if not intercept_only and (empty_rules := find_empty_rules(refitted)):
            output = "points" if model.has_points else "probabilities" if model.schema.classes else "value"
            label = format_rule_numbers(empty_rules)
            log_warning(f"No new row meets {label}. Such a rule shows 0 rows, and keeps its old {output}.")
    if _has_same_outputs(model, refitted) and refitted.fingerprint != model.fingerprint:
        refitted = replace(refitted, legacy_fingerprint=model.fingerprint)
    return refitted.with_metadata(
        edited=model.metadata.edited,
        method=model.metadata.method.removesuffix(_METHOD_SUFFIX) + _METHOD_SUFFIX,
        notes=tuple(map(str, warnings)),
    )


def _refit_probabilities_or_means(
    previous: Ensemble, model: Ensemble, groups: LeafCounts, data: Dataset | None
) -> Ensemble:
    tree = pool_monotone_violations(replace(model, trees=(refit_tree(model, groups, data),)), previous.tree)
    # Rounding errors alone must not give the model a new fingerprint, or move a rule across the cutoff.
    tolerance = 1e-12 * np.abs(previous.tree.value).max()
    is_unchanged = (np.abs(tree.value - previous.tree.value) <= tolerance).all(axis=1, keepdims=True)
    if is_unchanged[tree.is_leaf].all():
        tree = replace(tree, value=np.where(is_unchanged, previous.tree.value, tree.value))
    model = replace(model, trees=(tree,))
    return model if model.settings.cutoff is None else with_cutoff(model, model.settings.cutoff)


def _refit_points(model: Ensemble, groups: LeafCounts) -> Ensemble:
    """Refit the points. Where new points would violate a monotone constraint, the rules on that feature keep theirs.

    Only hand-written rules can do so, such as bands whose signs do not guarantee the constraint.
    """
    violated_before = set(find_violated_constraints(model))
    locked = model
    while True:
        refitted = round_to_integer_points(locked, fit_unrounded_points(locked, groups))
        if refitted.max_abs_score >= 2**53:
            raise LimitError("The new targets are too large for this scorecard's points. Train a new one.")
        names = [name for name in find_violated_constraints(refitted) if name not in violated_before]
        if not names:
            refitted = update_average_rules(replace(refitted, settings=model.settings))
            averages = [tree.rule for tree in refitted.trees if tree.rule.number in model.settings.average_rules]
            return fit_intercept(refitted, groups) if any(rule.support for rule in averages) else refitted
        numbers = {tree.rule.number for tree in model.trees if any(feature.name in names for feature in tree.inputs)}
        if numbers.issubset(locked.settings.locked_rules):
            raise DataError(f"The new points would not be monotone in {format_names(names)}. Train a new scorecard.")
        log_warning(f"New points would not be monotone in {format_names(names)}, so rules on it keep their old points.")
        locked = locked.with_settings(locked_rules=(*locked.settings.locked_rules, *numbers))


def _check_threshold_scale(previous: Ensemble, refitted: Ensemble, groups: LeafCounts) -> None:
    """Raise an error if a hand-written threshold belongs to totals that the refit has shifted."""
    cutoff = previous.transform.cutoff
    is_calibrated = previous.settings.cutoff is not None or previous.settings.bank_scale is not None
    if not (previous.metadata.edited and cutoff and cutoff.score) or is_calibrated:
        return
    leaves = list(groups.leaves.T)
    changes = refitted.sum_leaf_values(leaves) - previous.sum_leaf_values(leaves)
    shift = float((changes[:, previous.transform.cutoff_score_index] * groups.row_counts).sum() / groups.n_rows)
    if abs(shift) > _MAX_SCORE_SHIFT * previous.transform.scale:
        raise OptionError(
            f"A refresh would move the mean total by {shift:+,.0f} points, so the hand-written threshold of "
            f"{cutoff.score:g} would no longer mean what it did. Pass --cutoff P to give it as a probability."
        )


def _has_same_outputs(previous: Ensemble, refitted: Ensemble) -> bool:
    if refitted.prediction_hash != previous.prediction_hash:
        return False
    if not (previous.is_standalone and has_reasons(previous)):
        return True
    input_count = len(previous.input_indices)
    return compute_leaf_reasons(refitted, input_count) == compute_leaf_reasons(previous, input_count)


def format_rule_numbers(numbers: list[int]) -> str:
    return f"{'rule' if len(numbers) == 1 else 'rules'} {format_names(numbers)}"


def find_empty_rules(model: Ensemble) -> list[int]:
    numbers = []
    for tree in model.trees:
        assert tree.statistics is not None
        support = tree.sum_by_rule(tree.statistics.support)
        numbers += [tree.rule_numbers[leaf] for leaf in tree.rule_leaves if not support[leaf]]
    return [number for number in numbers if number not in model.settings.average_rules]
