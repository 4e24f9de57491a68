"""The report's quality section: ranking, calibration, errors, metrics by group, and the pruning path."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.analysis.evaluation import Evaluation, LabeledPredictions, compute_class_metrics, with_ranking_metrics
from treegen.analysis.text import is_refined_entry
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_count, format_percent, format_rounded, format_value
from treegen.model.metadata import ModelMetadata
from treegen.report import components
from treegen.report.components import BarRow, BarTable, ChartAxis, ChartSeries, LineChart, ReportData, ReportTable
from treegen.report.scores import build_training_predictions

_MAX_CONFUSION_CLASSES = 32  # Without --data only. The size of a confusion matrix is quadratic in this.
_N_BANDS = 10


class QualitySection(NamedTuple):
    data_description: str
    charts: list[LineChart]
    mean_bars: BarTable | None
    tables: dict[str, ReportTable]  # By title.


class GroupSection(NamedTuple):
    bars: BarTable
    tables: dict[str, ReportTable]


def build_quality_section(model: Ensemble, data: ReportData | None) -> QualitySection | None:
    means = None
    if data and data.evaluation and data.predictions:
        evaluation = data.evaluation
        description = f"the rows given: {data.evaluation.basis}"
        if model.schema.is_regression:
            means = _build_mean_bars(data.predictions)
    elif (labeled := build_training_predictions(model)) and len(model.schema.classes) <= _MAX_CONFUSION_CLASSES:
        by_class, confusion = compute_class_metrics(model.schema.classes, labeled)
        evaluation = Evaluation(model.metadata.rows, "", True, {}, by_class, confusion)
        evaluation = with_ranking_metrics(evaluation, model, labeled)
        description = "the training rows, which flatter the model"
    else:
        return None
    charts = _build_ranking_charts(evaluation) if evaluation.bands else []
    return QualitySection(description, charts, means, _build_tables(replace(evaluation, by_group=[])))


def _build_tables(evaluation: Evaluation) -> dict[str, ReportTable]:
    """Return the tables of `evaluate`, except the scores and the importance, which have their own sections."""
    _, *tables = replace(evaluation, importance={}).tables()
    return {title: ReportTable(headings, rows) for title, headings, rows in tables}


def _build_ranking_charts(evaluation: Evaluation) -> list[LineChart]:
    bands = evaluation.bands
    event = format_value(evaluation.event)
    diagonal = ChartSeries("At random", [(0, 0), (1, 1)], "guide")
    roc = LineChart(
        "ROC curve",
        f"The nearer the top left, the better it tells {event} from the rest. "
        f"KS is {evaluation.scores['ks']:.3f} and Gini is {evaluation.scores['gini']:.3f}.",
        components.build_percent_axis("Other rows selected"),
        components.build_percent_axis("Events found"),
        [diagonal, ChartSeries("The model", evaluation.roc)],
    )
    gains = LineChart(
        "Gains",
        f"The share of all {event} that is found by selecting the rows with the highest probability first.",
        components.build_percent_axis("Rows selected"),
        components.build_percent_axis("Events found"),
        [diagonal, ChartSeries("The model", [(0, 0), *((band.rows_so_far, band.events_so_far) for band in bands)])],
    )
    max_rate = max(max(band.expected, band.rate) for band in bands)
    x_axis = components.build_percent_axis("Expected rate", max_rate)
    calibration = LineChart(
        "Calibration",
        f"Where the dots lie on the diagonal, the probability of {event} can be taken at face value.",
        x_axis,
        components.build_percent_axis("Actual rate", max_rate),
        [
            ChartSeries("Perfect", [(0, 0), (x_axis.ticks[-1], x_axis.ticks[-1])], "guide"),
            ChartSeries("A band of rows", [(band.expected, band.rate) for band in bands], "dots"),
        ],
    )
    return [roc, gains, calibration]


def _build_mean_bars(labeled: LabeledPredictions) -> BarTable:
    """Return regression calibration: the predicted and actual mean by decile of the prediction, highest first."""
    edges = np.quantile(labeled.y_pred, np.linspace(0, 1, _N_BANDS + 1)[1:-1])
    band_indices = np.searchsorted(edges, labeled.y_pred)
    bars = []
    for index in np.unique(band_indices[labeled.weight > 0])[::-1]:
        rows = labeled.take(np.flatnonzero(band_indices == index))
        means = [float(np.average(values, weights=rows.weight)) for values in (rows.y_pred, rows.y_true)]
        label = " to ".join(dict.fromkeys(map(format_rounded, (rows.y_pred.min(), rows.y_pred.max()))))
        bars.append(BarRow(label, means, [*map(format_rounded, means), format_count(rows.weight.sum())]))
    return BarTable(["Prediction", "Predicted", "Actual", "Rows"], bars, ["Predicted mean", "Actual mean"])


def build_group_section(model: Ensemble, data: ReportData | None) -> GroupSection | None:
    if not (data and data.evaluation and data.evaluation.by_group):
        return None
    evaluation = data.evaluation
    if model.schema.is_regression:
        heading = "RMSE"
        metric = "rmse"
    elif evaluation.event is None:
        heading = "Accuracy"
        metric = "accuracy"
    else:
        heading = f"Answered {format_value(evaluation.event)}"
        metric = "selection_rate"
    formatter = format_rounded if model.schema.is_regression else format_percent
    bars = []
    for group in evaluation.by_group:
        if group[metric] is not None:
            name = "missing" if group["group"] is None else format_value(group["group"])
            bars.append(BarRow(name, [group[metric]], [formatter(group[metric]), format_count(group["rows"])]))
    tables = _build_tables(replace(evaluation, by_class=[], bands=[], by_decision=[]))
    return GroupSection(BarTable(["Group", heading, "Rows"], bars), tables)


def build_pruning_chart(metadata: ModelMetadata) -> LineChart | None:
    entries = [entry for entry in metadata.sizes if not is_refined_entry(metadata, entry)]
    if len(entries) < 2:
        return None
    validation = [
        (max(entry.leaves, 1), entry.validation_score) for entry in entries if entry.validation_score is not None
    ]
    selected = [(max(entry.leaves, 1), entry.training_score) for entry in metadata.sizes if entry.chosen]
    series = [
        ChartSeries("Validation", validation),
        ChartSeries("Training", [(max(entry.leaves, 1), entry.training_score) for entry in entries], "dashed"),
        ChartSeries("This model, in training", selected, "ring"),
    ]
    scores = [round(score, 3) for line in series for _, score in line.points]
    return LineChart(
        "Score against number of rules",
        "The size was chosen by these figures, so the best of them flatters a little.",
        components.build_log_axis("Rules", max(entry.leaves for entry in metadata.sizes)),
        ChartAxis(metadata.measure, components.compute_ticks(min(scores), max(scores)), "{:.4g}".format),
        [line for line in series if line.points],
    )
