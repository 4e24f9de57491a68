"""The volume and the outcome of each decision of a policy or a rule list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from treegen.model.counts import MEAN, WEIGHT, merge_counts
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_count, format_percent, format_rounded, format_value
from treegen.model.schema import Label
from treegen.model.structure import Array


@dataclass(frozen=True)
class DecisionMetrics:
    decision: Label
    rows: float
    share: float
    event_rate: float | None = None  # Among the rows that have a target.
    mean: float | None = None  # Of a numeric target.
    training_share: float | None = None  # None if the model has no statistics.


def compute_decision_metrics(model: Ensemble, support: Array, counts: Array | None) -> list[DecisionMetrics]:
    """Return the metrics of each prediction of the standalone `model`, from those of its nodes on some rows.

    `support` is float64 (n_nodes,). `counts` is as in model/counts.py, for the target of `model.scorer`.
    """
    tree = model.tree
    schema = model.scorer.schema
    leaves = tree.traversal.leaves
    decisions = list(model.schema.classes or sorted({tree.predictions[leaf] for leaf in leaves}))
    index_by_decision = {decision: index for index, decision in enumerate(decisions)}
    groups = np.array([index_by_decision[tree.predictions[leaf]] for leaf in leaves])
    rows = np.bincount(groups, support[leaves], len(decisions))
    training_rows = np.bincount(groups, tree.statistics.support[leaves], len(decisions)) if tree.statistics else None
    if counts is not None:
        counts = merge_counts(counts[leaves], groups, len(decisions), is_regression=schema.is_regression)
    metrics = []
    for index, decision in enumerate(decisions):
        event_rate = mean = training_share = None
        if counts is not None and schema.is_regression and counts[index, WEIGHT]:
            mean = float(counts[index, MEAN])
        elif counts is not None and schema.event is not None and counts[index].any():
            event_rate = float(counts[index, schema.event] / counts[index].sum())
        if training_rows is not None and training_rows.any():
            training_share = float(training_rows[index] / training_rows.sum())
        share = float(rows[index] / (rows.sum() or 1))
        metrics.append(DecisionMetrics(decision, float(rows[index]), share, event_rate, mean, training_share))
    return metrics


def build_decision_table(metrics: list[DecisionMetrics], event: Label | None) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the rows, without the columns that have no value."""
    columns: dict[str, tuple[Sequence[float | None], Callable[[float], str]]] = {
        "rows": ([item.rows for item in metrics], format_count),
        "share": ([item.share for item in metrics], format_percent),
        "training share": ([item.training_share for item in metrics], format_percent),
        f"rate of {format_value(event)}": ([item.event_rate for item in metrics], format_percent),
        "mean": ([item.mean for item in metrics], format_rounded),
    }
    headings = ["decision"]
    rows = [[format_value(item.decision)] for item in metrics]
    for heading, (values, formatter) in columns.items():
        if any(value is not None for value in values):
            headings.append(heading)
            for row, value in zip(rows, values, strict=True):
                row.append("-" if value is None else formatter(value))
    return headings, rows
