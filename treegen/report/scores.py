"""The model's metrics and their baselines on each set of rows, out-of-sample first."""

import math
from dataclasses import dataclass

import numpy as np

from treegen.analysis.evaluation import LabeledPredictions, compute_metrics
from treegen.errors import format_plural
from treegen.model.counts import MEAN, SQUARED_ERROR, WEIGHT
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_rounded
from treegen.report.components import ReportData, ReportTable

METRIC_LABELS = {
    "accuracy": "Accuracy",
    "baseline": "Accuracy of guessing",
    "auc": "AUC",
    "log_loss": "Log loss",
    "r2": "R²",
    "rmse": "RMSE",
    "baseline_rmse": "RMSE of guessing",
    "mae": "MAE",
    "deviance": "Deviance",
    "deviance_explained": "Deviance explained",
}


@dataclass(frozen=True)
class MetricSet:
    data_description: str  # The rows that `values` was measured on.
    values: dict[str, float]
    is_in_sample: bool
    data_label: str  # A short form of `data_description`.
    is_overlap_unknown: bool = False  # Whether the rows cannot be compared with the training rows.


def format_metric(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return format_rounded(value) if name in ("rmse", "baseline_rmse", "mae") else f"{value:.3f}"


def collect_metric_sets(model: Ensemble, data: ReportData | None) -> list[MetricSet]:
    sets = []
    if data and data.evaluation and data.predictions:
        evaluation = data.evaluation
        labeled = data.predictions
        values = dict(evaluation.scores)
        if model.schema.is_regression and labeled.weight.any():
            mean = np.average(labeled.y_true, weights=labeled.weight)
            values["baseline_rmse"] = math.sqrt(np.average((labeled.y_true - mean) ** 2, weights=labeled.weight))
        description = f"{format_plural(evaluation.rows, 'row')} given to this report: {evaluation.basis}"
        is_unknown = data.data_label == "data"
        label = f"The rows given ({data.data_label})"
        if is_unknown:
            label = "The rows given, which may include training rows"
        sets.append(MetricSet(description, _filter_metrics(values), evaluation.on_training_rows, label, is_unknown))
    if score := model.metadata.score:
        values = {score.metric: score.value, "baseline": score.baseline, "auc": score.auc}
        label = "Rows held out in training"
        sets.append(MetricSet(f"{label}, {score.method}", _filter_metrics(values), False, label))
    if values := _compute_training_metrics(model):
        label = "The training rows"
        sets.append(MetricSet(f"{label}, which flatter the model", _filter_metrics(values), True, label))
    return sorted(sets, key=lambda metrics: metrics.is_in_sample)


def _filter_metrics(values: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name in METRIC_LABELS if (value := values.get(name)) is not None}


def _compute_training_metrics(model: Ensemble) -> dict[str, float | None]:
    if labeled := build_training_predictions(model):
        return compute_metrics(labeled)
    if not (model.is_standalone and model.schema.is_regression) or (counts := model.tree.counts) is None:
        return {}
    tree = model.tree
    (weight, total_error) = counts[0, [WEIGHT, SQUARED_ERROR]].tolist()
    if not weight:
        return {}
    errors = counts[:, SQUARED_ERROR] + counts[:, WEIGHT] * (counts[:, MEAN] - tree.value[:, 0]) ** 2
    residual_error = float(errors[tree.is_leaf].sum())
    return {
        "r2": 1 - residual_error / total_error if total_error else None,
        "rmse": math.sqrt(residual_error / weight),
        "baseline_rmse": math.sqrt(total_error / weight),
    }


def build_training_predictions(model: Ensemble) -> LabeledPredictions | None:
    """Rebuild a classification tree's training predictions from its counts, one weighted row per leaf and class."""
    if not model.is_standalone:
        return None
    tree = model.tree
    if tree.class_indices is None or tree.counts is None or not tree.counts.any():
        return None
    leaves, y_true = np.nonzero(tree.counts * tree.is_leaf[:, None])
    return LabeledPredictions(tree.class_indices[leaves], tree.value[leaves], y_true, tree.counts[leaves, y_true])


def build_metric_table(metric_sets: list[MetricSet]) -> ReportTable:
    names = [name for name in METRIC_LABELS if any(name in metrics.values for metrics in metric_sets)]
    rows = [
        [metrics.data_description, *(format_metric(name, metrics.values.get(name)) for name in names)]
        for metrics in metric_sets
    ]
    return ReportTable(["Measured on", *(METRIC_LABELS[name] for name in names)], rows)
