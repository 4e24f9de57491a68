"""Metrics of a model on labeled rows, and feature importance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from treegen.analysis.decisions import DecisionMetrics, build_decision_table
from treegen.analysis.notebook import NotebookDisplay, format_html_table, format_html_text
from treegen.analysis.ranking import CutoffMetrics, ProbabilityBand, RankingMetrics
from treegen.analysis.rate_metrics import RateBand, build_rate_table
from treegen.analysis.tables import format_text_table
from treegen.errors import format_names, format_plural
from treegen.metrics.auc import compute_roc_auc
from treegen.model.counts import MEAN, SQUARED_ERROR, WEIGHT, compute_impurity
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_count, format_percent, format_rounded, format_value
from treegen.model.formulas import iter_atoms
from treegen.model.rule_list import RuleList
from treegen.model.schema import Label
from treegen.model.structure import Array
from treegen.model.tree import Tree

_MIN_PROBABILITY = float(np.finfo(float).eps)  # As in scikit-learn: keeps the log loss finite.
_METRIC_LABELS = {
    "baseline": "majority baseline",
    "auc": "AUC",
    "log_loss": "log loss",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "deviance_explained": "deviance explained",
    "ks": "KS",
    "gini": "Gini",
    "selection_rate": "selected",
    "false_positive_rate": "false positives",
    "false_negative_rate": "false negatives",
}

TitledTable = tuple[str, list[str], list[list[str]]]


@dataclass(frozen=True)
class Evaluation(NotebookDisplay):
    rows: int
    basis: str  # Whether these are held-out rows or training rows, in words.
    on_training_rows: bool
    scores: dict[str, float | None]
    by_class: list[dict[str, Any]] = field(default_factory=list)
    confusion: list[list[float]] = field(default_factory=list)  # [true][predicted], in the order of `by_class`.
    by_group: list[dict[str, Any]] = field(default_factory=list)
    importance: dict[str, float] = field(default_factory=dict)
    event: Label | None = None  # The positive class of the fields below.
    bands: list[ProbabilityBand] = field(default_factory=list)  # Gains, lift and calibration.
    cutoffs: list[CutoffMetrics] = field(default_factory=list)
    roc: list[tuple[float, float]] = field(default_factory=list)
    cutoff: str = ""  # When the model predicts the event, in words.
    unknown_labels: list[str] = field(default_factory=list)  # Values of the target that are no class of the model.
    by_decision: list[DecisionMetrics] = field(default_factory=list)  # For a policy or a rule list.
    rate_bands: list[RateBand] = field(default_factory=list)  # For the criteria poisson and gamma.

    def tables(self) -> Iterator[TitledTable]:
        """Yield each table as (title, headings, rows)."""
        title = f"Scores on {format_plural(self.rows, 'row')}: {self.basis}"
        yield title, _format_headings(self.scores), [_format_metrics(self.scores)]
        if self.by_decision:
            yield "By decision", *build_decision_table(self.by_decision, self.event)
        if self.rate_bands:
            yield "Actual against expected, by band of the prediction", *build_rate_table(self.rate_bands)
        if self.by_class:
            labels = [format_value(record["class"]) for record in self.by_class]
            rows = [[label, *_format_metrics(record)] for label, record in zip(labels, self.by_class, strict=True)]
            yield "By class", list(self.by_class[0]), rows
            rows = [[label, *map(format_count, row)] for label, row in zip(labels, self.confusion, strict=True)]
            yield "Confusion matrix", ["true \\ predicted", *labels[: len(self.confusion[0])]], rows
        if self.bands:
            yield from self._iter_ranking_tables()
        if self.by_group:
            rows = []
            for record in self.by_group:
                group = "missing" if record["group"] is None else format_value(record["group"])
                rows.append([group, *_format_metrics(record)])
            title = "By group"
            if self.event is not None:
                title += f"; selected rows get {format_value(self.event)}{self.cutoff and f', {self.cutoff}'}"
            yield title, [self._format_group_heading(name) for name in self.by_group[0]], rows
        if self.importance:
            rows = [[format_value(name), f"{fraction:.1%}"] for name, fraction in self.importance.items()]
            yield "Importance: each column's share of what the model learned", ["column", "importance"], rows

    def _format_group_heading(self, name: str) -> str:
        """Label each selection ratio with its outcome, since either outcome may be the favorable one."""
        if name == "selection_ratio":
            return f"{format_value(self.event)}: ratio to highest"
        if name == "non_selection_ratio":
            others = [record["class"] for record in self.by_class if record["class"] != self.event]
            outcome = format_value(others[0]) if len(others) == 1 else f"not {format_value(self.event)}"
            return f"{outcome}: ratio to highest"
        return _METRIC_LABELS.get(name, name)

    def _iter_ranking_tables(self) -> Iterator[TitledTable]:
        event = format_value(self.event)
        gains = []
        calibration = []
        for band in self.bands:
            probability = " to ".join(dict.fromkeys(f"{bound:.3f}" for bound in (band.lowest, band.highest)))
            prefix = [probability, format_count(band.rows)]
            cumulative = format_percent(band.rows_so_far), format_percent(band.events_so_far)
            gains.append([*prefix, format_percent(band.rate), f"{band.lift:.2f}", *cumulative])
            interval = " to ".join(map(format_percent, band.interval))
            calibration.append([*prefix, format_percent(band.expected), format_percent(band.rate), interval])
        headings = ["probability", "rows", "rate", "lift", "rows so far", "events so far"]
        yield f"Gains and lift for {event}, the likeliest rows first", headings, gains
        headings = ["probability", "rows", "expected", "actual", "95% interval"]
        yield f"Calibration: the rate of {event} that the model expects, and the actual one", headings, calibration
        rows = []
        for metrics in self.cutoffs:
            cutoff, *rates, points = astuple(metrics)
            rows.append([repr(cutoff), *([] if points is None else [f"{points:,.0f}"]), *map(format_percent, rates)])
        has_points = any(metrics.points is not None for metrics in self.cutoffs)
        headings = ["cut-off", *(["points"] if has_points else []), "selected", "precision", "recall"]
        headings += ["false positives", "accuracy"]
        yield f"Answering {event} from each cut-off, which --cutoff sets", headings, rows

    def _repr_html_(self) -> str:
        return "".join(format_html_table(*table) for table in self.tables()) + format_html_text(*self._list_remarks())

    def _list_remarks(self) -> list[str]:
        labels = format_names(self.unknown_labels)
        return [f"Rows labelled {labels} are left out: the model has no such class."] if self.unknown_labels else []

    def __str__(self) -> str:
        parts = ["\n".join([title, *format_text_table(headings, rows)]) for title, headings, rows in self.tables()]
        return "\n\n".join(parts + self._list_remarks())


def _format_headings(record: dict[str, Any]) -> list[str]:
    return [_METRIC_LABELS.get(name, name) for name in record]


def _format_metrics(record: dict[str, Any]) -> list[str]:
    return [_format_metric(name, value) for name, value in record.items() if name not in ("class", "group")]


def _format_metric(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name in ("rows", "support"):
        return format_count(value)
    return format_rounded(value) if name in ("rmse", "mae") else f"{value:.4f}"


class LabeledPredictions(NamedTuple):
    y_pred: Array  # (n_rows,): integer class indices, or float64 values.
    probabilities: Array | None  # float64 (n_rows, n_classes). None for regression.
    y_true: Array  # Encoded like `y_pred`.
    weight: Array  # float64 (n_rows,)
    squared_errors: Array | None = None  # float64 (n_rows,): for aggregated rows, the squared error about `y_true`.

    def take(self, rows: Array) -> LabeledPredictions:
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        errors = None if self.squared_errors is None else self.squared_errors[rows]
        return LabeledPredictions(self.y_pred[rows], probabilities, self.y_true[rows], self.weight[rows], errors)


def compute_metrics(labeled: LabeledPredictions) -> dict[str, float | None]:
    y_pred, probabilities, y_true, weight, squared_errors = labeled
    total = weight.sum() or 1

    def compute_mean(values: Array) -> float:
        return float(weight @ values / total)

    if probabilities is None:
        within = 0.0 if squared_errors is None else float(squared_errors.sum() / total)
        mse = within + compute_mean((y_pred - y_true) ** 2)
        variance = within + compute_mean((y_true - compute_mean(y_true)) ** 2)
        return {
            "rmse": math.sqrt(mse),
            "mae": compute_mean(np.abs(y_pred - y_true)),
            "r2": 1 - mse / variance if variance else None,
        }
    n_classes = probabilities.shape[1]
    class_weights = np.bincount(y_true, weight, n_classes)
    present = [k for k in range(n_classes) if 0 < class_weights[k] < total * (1 - 1e-12)]
    aucs = [compute_roc_auc(probabilities[:, k], weight * (y_true == k), weight * (y_true != k)) for k in present]
    true_probability = probabilities[np.arange(len(y_true)), y_true]
    return {
        "accuracy": compute_mean(y_pred == y_true),
        "baseline": float(class_weights.max() / total),
        "auc": float(np.mean(aucs)) if aucs else None,
        "log_loss": compute_mean(-np.log(np.maximum(true_probability, _MIN_PROBABILITY))) + 0.0,
    }


def with_ranking_metrics(evaluation: Evaluation, model: Ensemble, labeled: LabeledPredictions) -> Evaluation:
    """Add the event to `evaluation` and, if `labeled` has rows with and without it, the metrics of its probability."""
    event = model.schema.event
    if event is None or labeled.probabilities is None:
        return evaluation
    evaluation = replace(evaluation, event=model.schema.classes[event])
    is_event = labeled.y_true == event
    if not (labeled.weight[is_event].any() and labeled.weight[~is_event].any()):
        return evaluation
    ranking = RankingMetrics(labeled.probabilities[:, event], is_event, labeled.weight)
    return replace(
        evaluation,
        scores=evaluation.scores | {"ks": ranking.ks, "gini": ranking.gini},
        bands=ranking.compute_bands(),
        cutoffs=ranking.evaluate_cutoffs(),
        roc=ranking.compute_roc_curve(),
    )


def compute_selection_rates(labeled: LabeledPredictions, event: int) -> dict[str, float | None]:
    """Return the selection and error rates of class index `event`. `with_selection_ratios` fills in the ratios."""
    selected = labeled.y_pred == event
    is_event = labeled.y_true == event

    def compute_rate(mask: Array, population: Array) -> float | None:
        total = labeled.weight[population].sum()
        return float(labeled.weight[mask & population].sum() / total) if total else None

    return {
        "selection_rate": compute_rate(selected, np.ones(len(selected), bool)),
        "selection_ratio": None,
        "non_selection_ratio": None,
        "false_positive_rate": compute_rate(selected, ~is_event),
        "false_negative_rate": compute_rate(~selected, is_event),
    }


def with_selection_ratios(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add each group's rate of the event, and of the other outcome, as ratios to the highest group's.

    The four-fifths rule looks for a ratio under 0.8 in whichever outcome is the favorable one.
    """
    groups = [dict(group) for group in groups]
    rated_groups = [group for group in groups if group["selection_rate"] is not None]
    selection_rates = np.array([group["selection_rate"] for group in rated_groups])
    for name, rates in (("selection_ratio", selection_rates), ("non_selection_ratio", 1 - selection_rates)):
        if max_rate := rates.max(initial=0):
            for group, rate in zip(rated_groups, rates, strict=True):
                group[name] = float(rate / max_rate)
    return groups


def compute_class_metrics(
    classes: Sequence[Label], labeled: LabeledPredictions
) -> tuple[list[dict[str, Any]], list[list[float]]]:
    """Return each class's support, precision and recall, and the confusion matrix."""
    cells = labeled.y_true * len(classes) + labeled.y_pred
    confusion = np.bincount(cells, labeled.weight, len(classes) ** 2).reshape(len(classes), -1)
    records = []
    for k, label in enumerate(classes):
        correct = float(confusion[k, k])
        predicted = float(confusion[:, k].sum())
        support = float(confusion[k].sum())
        precision = correct / predicted if predicted else None
        recall = correct / support if support else None
        records.append({"class": label, "support": support, "precision": precision, "recall": recall})
    return records, confusion.tolist()


def compute_importance(model: Ensemble) -> dict[str, float]:
    """Return each input's fraction of the total gain, in descending order. Empty if the model has no statistics."""
    model = model.scorer
    totals = np.zeros(len(model.schema.features))
    for tree in model.trees:
        if (gains := _compute_split_gains(model, tree)) is None:
            return {}
        if isinstance(tree, RuleList):  # A rule's gain is divided among its conditions.
            for node, formula in enumerate(tree.formulas):
                indices = [atom.feature_index for atom in iter_atoms(formula)]
                np.add.at(totals, np.array(indices, int), gains[node] / max(len(indices), 1))
        else:
            totals += np.bincount(tree.feature[~tree.is_leaf], gains[~tree.is_leaf], len(totals))
    ranked = sorted(model.input_indices, key=lambda index: -totals[index])
    return {model.schema.features[index].name: float(totals[index] / (totals.sum() or 1)) for index in ranked}


def _compute_split_gains(model: Ensemble, tree: Tree) -> Array | None:
    """Return the gain of each node's split as float64 (n_nodes,), or None if `tree` has no statistics."""
    statistics = tree.statistics
    if statistics is None or statistics.gain is not None:
        return statistics.gain if statistics else None
    if model.has_points:  # The mean absolute deviation of the rule's points, divided among its splits.
        fractions = statistics.support[tree.is_leaf] / (statistics.support[0] or 1)
        points = tree.value[tree.is_leaf]
        deviation = (fractions @ np.abs(points - fractions @ points)).sum()
        return np.full(tree.n_nodes, deviation / max(tree.n_nodes - tree.n_leaves, 1))
    if statistics.counts is None:
        return np.zeros(tree.n_nodes)
    # Use Gini or squared error, whatever the training criterion, so that models are comparable.
    counts = statistics.counts
    if isinstance(tree, RuleList):
        return _compute_rule_gains(tree, counts)
    impurity = counts[:, SQUARED_ERROR] if model.schema.is_regression else compute_impurity(counts, use_entropy=False)
    return np.maximum(impurity - np.bincount(tree.parent[1:], impurity[1:], tree.n_nodes), 0)


def _compute_rule_gains(rules: RuleList, counts: Array) -> Array:
    """Return float64 (n_nodes,): the gain of separating each rule's rows from those of the later rules of its group."""
    support = counts[:, WEIGHT] if rules.schema.is_regression else counts.sum(axis=1)
    sums = (counts[:, [MEAN]] * support[:, None]) if rules.schema.is_regression else counts
    gains = np.zeros(rules.n_nodes)
    for siblings in rules.traversal.children:
        later_support = 0.0
        later_sums = np.zeros(sums.shape[1])
        for node in reversed(siblings):
            if support[node] and later_support:
                difference = sums[node] / support[node] - later_sums / later_support
                gains[node] = support[node] * later_support / (support[node] + later_support) * difference @ difference
            later_support += support[node]
            later_sums += sums[node]
    return gains
