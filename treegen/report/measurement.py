"""Measuring a model on the rows of `report --data`."""

from dataclasses import replace
from typing import Any

from treegen.analysis.band_counts import count_source_bands
from treegen.analysis.drift.monitor import can_monitor, detect_drift
from treegen.analysis.evaluation import LabeledPredictions
from treegen.analysis.queries import evaluate_model
from treegen.analysis.scored_rows import read_labeled_rows
from treegen.inference.table_predictor import read_model_table
from treegen.model.ensemble import Ensemble
from treegen.options import ReadOptions
from treegen.report import ReportData
from treegen.utils.logging import collect_warnings


def compute_report_data(model: Ensemble, data: Any, read_options: ReadOptions, by: str | None) -> ReportData:
    """Measure `model` on `data`, which needs a target only if `by` is set."""
    table = read_model_table(model, data, read_options)  # Read once, since `data` may be a stream.
    rows = read_labeled_rows(model, table, read_options, by=by, require_target=by is not None)
    drift = None
    if can_monitor(model):
        with collect_warnings(propagate=False):  # `read_labeled_rows` has already logged them.
            drift = detect_drift(model, table, read_options, by)
    scorer = model.scorer
    result = ReportData(rows.data_label, None if scorer.kind == "ensemble" else rows.compute_node_counts(), drift)
    if model.inner:
        decisions = rows.compute_decision_metrics(rows.weight)
        result = replace(result, decision_counts=rows.compute_decision_counts(), decisions=decisions)
    if not rows.has_target:
        return result
    if scorer.has_points:
        result = replace(result, band_counts=count_source_bands(scorer, table, rows))
    probabilities = rows.predictions.probabilities if scorer.schema.classes else None
    labeled = LabeledPredictions(rows.predictions.encoded_labels, probabilities, rows.y_true, rows.weight)
    return replace(result, evaluation=evaluate_model(model, rows, by), predictions=labeled, by=by)
