"""The validation score that is stored with a model, computed from the held-out rows in each leaf."""

from typing import NamedTuple

import numpy as np

from treegen.metrics.auc import count_concordant_pairs
from treegen.model.counts import MEAN, SQUARED_ERROR, WEIGHT
from treegen.model.metadata import ValidationScore
from treegen.model.schema import Schema
from treegen.model.structure import Array


class HoldoutPredictions(NamedTuple):
    counts: Array  # float64 (n_leaves, n_statistics), of one fold's held-out rows.
    predictions: Array  # (n_leaves,): class indices or values.
    probabilities: Array  # float64 (n_leaves, n_classes)


def score_predictions(schema: Schema, folds: list[HoldoutPredictions], method: str) -> ValidationScore | None:
    """Return the pooled score of `folds`, or None if no row was held out or a numeric target is constant."""
    if not folds:
        return None
    counts = np.concatenate([fold.counts for fold in folds])
    predicted = np.concatenate([fold.predictions for fold in folds])
    if not counts.any():
        return None
    if schema.is_regression:
        weight = counts[:, WEIGHT]
        mean = counts[:, MEAN]
        within = counts[:, SQUARED_ERROR].sum()
        shift = mean - mean[weight.argmax()]  # Keeps the variance of equal values at exactly zero.
        total = within + weight @ (shift - np.average(shift, weights=weight)) ** 2
        if not total:
            return None
        return ValidationScore("r2", _round_metric(1 - (within + weight @ (mean - predicted) ** 2) / total), method)
    accuracy = counts[np.arange(len(counts)), predicted].sum() / counts.sum()
    baseline = counts.sum(axis=0).max() / counts.sum()
    auc = None if schema.event is None else _compute_auc(folds, schema.event)
    return ValidationScore("accuracy", _round_metric(accuracy), method, baseline=_round_metric(baseline), auc=auc)


def _compute_auc(folds: list[HoldoutPredictions], event: int) -> float | None:
    """Return the fraction of (event, non-event) pairs that are ranked correctly, with ties counting half.

    Pairs come from the same fold. Pairs across folds are biased: a model trained on fewer events is tested on more.
    """
    concordant = pairs = 0.0
    for fold in folds:
        non_events = np.delete(fold.counts, event, axis=1).sum(axis=1)
        fold_concordant, total = count_concordant_pairs(fold.probabilities[:, event], fold.counts[:, event], non_events)
        concordant += fold_concordant
        pairs += total
    return _round_metric(concordant / pairs) if pairs else None


def _round_metric(value: float) -> float:
    return round(float(value), 6)
