"""Analyses that need rows: evaluation, and looking up one row."""

from dataclasses import replace
from typing import Any

import numpy as np

from treegen.analysis import evaluation as metrics
from treegen.analysis.evaluation import Evaluation, LabeledPredictions
from treegen.analysis.ranking import CutoffMetrics
from treegen.analysis.rate_metrics import compute_deviance_scores, compute_rate_bands
from treegen.analysis.scored_rows import ScoredRows
from treegen.analysis.text import describe_cutoff
from treegen.data.arrow_arrays import factorize_column, to_arrow
from treegen.data.encoding import find_feature_column
from treegen.data.table import Table
from treegen.errors import LimitError, OptionError
from treegen.inference.table_predictor import iter_model_batches, predict_table
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_cutoff
from treegen.model.structure import Array
from treegen.options import ReadOptions

_MAX_GROUPS = 1_000


def evaluate_model(model: Ensemble, rows: ScoredRows, by: str | None) -> Evaluation:
    model = model.scorer
    classes = model.schema.classes
    event = model.schema.event
    probabilities = rows.predictions.probabilities if classes else None
    y_pred = rows.predictions.encoded_labels
    labeled = LabeledPredictions(y_pred, probabilities, rows.y_true, rows.weight, rows.squared_errors)
    groups = []
    for name, indices in group_rows(rows.table, by) if by is not None else ():
        group_metrics = metrics.compute_metrics(labeled.take(indices))
        if event is not None:
            group_metrics |= metrics.compute_selection_rates(labeled.take(indices), event)
        groups.append({"group": name, "rows": int(rows.row_counts[indices].sum())} | group_metrics)
    by_class, confusion = metrics.compute_class_metrics(classes, labeled) if classes else ([], [])
    evaluation = Evaluation(
        rows=rows.n_rows,
        basis=rows.data_description,
        on_training_rows=rows.data_label == "training rows",
        scores=metrics.compute_metrics(labeled),
        by_class=by_class,
        confusion=confusion,
        by_group=groups if event is None else metrics.with_selection_ratios(groups),
        importance=metrics.compute_importance(model),
        cutoff=describe_cutoff(model),
        unknown_labels=list(rows.unknown_labels),
        by_decision=rows.compute_decision_metrics(rows.weight),
    )
    if deviance := model.settings.deviance:
        evaluation = replace(evaluation, rate_bands=compute_rate_bands(rows.y, y_pred, rows.weight))
        if (rows.row_counts == 1).all():  # The totals of a database's groups do not determine a deviance.
            scores = compute_deviance_scores(deviance, rows.y, y_pred, rows.weight)
            evaluation = replace(evaluation, scores=evaluation.scores | scores)
    evaluation = metrics.with_ranking_metrics(evaluation, model, labeled)
    return replace(evaluation, cutoffs=[_add_points(model, entry) for entry in evaluation.cutoffs])


def _add_points(model: Ensemble, cutoff_metrics: CutoffMetrics) -> CutoffMetrics:
    if not (model.has_points and model.n_scores == 1):
        return cutoff_metrics
    threshold = with_cutoff(model, cutoff_metrics.cutoff).transform.cutoff
    return replace(cutoff_metrics, points=threshold.score if threshold else None)


def group_rows(table: Table, column: str) -> list[tuple[Any, Array]]:
    values, codes = factorize_column(table.fetch_column(table.find_column(column)))
    if len(values) > _MAX_GROUPS:
        raise LimitError(f"{column!r} has {len(values):,} values; --by takes a column with at most {_MAX_GROUPS:,}.")
    names = [*values.to_pylist(), None]
    present = sorted(np.unique(codes).tolist(), key=lambda group: (names[group] is None, names[group]))
    return [(names[group], np.flatnonzero(codes == group)) for group in present]


def read_row_inputs(
    model: Ensemble, data: Any, number: int | None, read_options: ReadOptions
) -> tuple[dict[int, float], dict[str, Any]]:
    """Return the encoded and the raw inputs of row `number`, which is 1-based."""
    offset = 0
    for table in iter_model_batches(model, data, read_options):
        if number is None and table.n_rows != 1:
            raise OptionError("--row is required unless the table has 1 row. The first row after the header is 1.")
        columns = predict_table(model, table).columns
        row = (1 if number is None else number) - 1 - offset
        if 0 <= row < table.n_rows:
            arrays = {f.name: to_arrow(table.fetch_column(find_feature_column(table, f))) for f in model.inputs}
            raw = {name: array[row].as_py() for name, array in arrays.items()}
            return {index: float(values[row]) for index, values in columns.items()}, raw
        offset += table.n_rows
    raise OptionError(f"There is no row {number}: --row must be between 1 and {offset:,}.")
