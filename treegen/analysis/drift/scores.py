"""Drift of a model's outputs: the spread of its score, the volume of each decision, and its calibration."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treegen.analysis.decisions import DecisionMetrics
from treegen.analysis.drift.baseline import compute_outputs, get_monitored_scores
from treegen.analysis.drift.statistics import PSI_THRESHOLD, compute_half_g_statistic, compute_odds_ratio, compute_psi
from treegen.analysis.queries import group_rows
from treegen.analysis.scored_rows import ScoredRows
from treegen.metrics.auc import compute_roc_auc
from treegen.model.counts import MEAN, SQUARED_ERROR
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_percent, format_rounded, format_value
from treegen.model.structure import Array

_N_SCORE_BINS = 10
_VOLUME_ODDS_RATIO = 1.5
_MIN_VOLUME_CHANGE = 0.01
_CALIBRATION_ODDS_RATIO = 1.3
_MEAN_SHIFT_THRESHOLD = 0.2  # In standard deviations of the target.


@dataclass(frozen=True)
class PeriodMetrics:
    """The outputs on some rows. A value is None if it needs labels, or a baseline, that are absent."""

    period: Any
    rows: int
    psi: float | None  # Of the score.
    gini: float | None
    predicted: float | None  # The mean event probability or prediction, of the rows with a target if there are any.
    actual: float | None


class _ScoreBaseline(NamedTuple):
    scores: Array  # float64 (n_scores,), ascending.
    counts: Array
    mean_output: float | None

    def count_bins(self, scores: Array, counts: Array) -> Array:
        """Return the counts in bins that hold about a tenth of the training rows each."""
        quantiles = self.counts.sum() * np.arange(1, _N_SCORE_BINS) / _N_SCORE_BINS
        edges = np.unique(self.scores[np.searchsorted(self.counts.cumsum(), quantiles).clip(max=len(self.scores) - 1)])
        if len(self.scores) <= _N_SCORE_BINS:
            edges = self.scores
        return np.bincount(np.searchsorted(edges, scores), counts, len(edges) + 1)


class ScoreMonitor:
    """Compares the outputs of `model` on `rows`, each of which counts `frequency` times, with those in training."""

    def __init__(self, model: Ensemble, rows: ScoredRows, frequency: Array) -> None:
        self._model = model
        self._scorer = model.scorer
        self._rows = rows
        self._frequency = frequency
        self._baseline = _find_score_baseline(self._scorer)
        self._scores = get_monitored_scores(self._scorer, rows.predictions.scores)
        self._outputs = compute_outputs(self._scorer, rows.predictions.scores)
        self._is_labeled = rows.y >= 0 if self._scorer.schema.classes else ~np.isnan(rows.y)
        self.overall = self._measure_rows(None, np.arange(len(frequency)))
        self.decisions = self._measure_decisions()

    def measure_periods(self, column: str) -> list[PeriodMetrics]:
        return [self._measure_rows(name, indices) for name, indices in group_rows(self._rows.table, column)]

    def _measure_rows(self, period: Any, indices: Array) -> PeriodMetrics:
        rows = self._rows
        psi = gini = predicted = actual = None
        if self._baseline and self._scores is not None:
            new = self._baseline.count_bins(self._scores[indices], self._frequency[indices])
            psi = compute_psi(self._baseline.count_bins(self._baseline.scores, self._baseline.counts), new)
        labeled = indices[self._is_labeled[indices]]
        averaged = labeled if rows.weight[labeled].any() else indices
        weight = rows.weight[averaged]
        if self._outputs is not None and weight.any():
            predicted = float(np.average(self._outputs[averaged], weights=weight))
            if averaged is labeled:
                event = self._scorer.schema.event
                observed = rows.y[labeled] if event is None else rows.y[labeled] == event
                actual = float(np.average(observed, weights=weight))
                if event is not None and 0 < actual < 1:
                    gini = 2 * compute_roc_auc(self._outputs[labeled], weight * observed, weight * ~observed) - 1
        return PeriodMetrics(period, int(rows.row_counts[indices].sum()), psi, gini, predicted, actual)

    def _measure_decisions(self) -> list[DecisionMetrics]:
        rows = self._rows
        model = self._model
        if model.rule_list or not model.schema.classes:
            return rows.compute_decision_metrics(self._frequency)
        n_classes = len(model.schema.classes)
        labels = rows.predictions.encoded_labels
        volume = np.bincount(labels, self._frequency, n_classes)
        labeled = np.bincount(labels, rows.weight * self._is_labeled, n_classes)
        events = np.bincount(labels, rows.weight * (rows.y == model.schema.event), n_classes)
        training = self._count_training_classes()
        return [
            DecisionMetrics(
                label,
                float(volume[index]),
                float(volume[index] / (volume.sum() or 1)),
                float(events[index] / labeled[index]) if model.schema.event is not None and labeled[index] else None,
                training_share=None if training is None else float(training[index] / training.sum()),
            )
            for index, label in enumerate(model.schema.classes)
        ]

    def _count_training_classes(self) -> Array | None:
        model = self._model
        n_classes = len(model.schema.classes)
        if model.is_standalone:
            leaves, support = _find_leaf_support(model)
            assert model.tree.class_indices is not None
            return np.bincount(model.tree.class_indices[leaves], support, n_classes) if support.any() else None
        if model.n_scores == 1 and self._baseline:  # It follows a cutoff that was set after training.
            return np.bincount(
                model.predict_from_scores(self._baseline.scores[:, None]), self._baseline.counts, n_classes
            )
        counts = model.metadata.population.classes if model.metadata.population else ()
        return np.array(counts) if len(counts) == n_classes and any(counts) else None

    def find_alarms(self, threshold: float) -> list[str]:
        """Return the changes that are large, and whose half G statistic is above `threshold`."""
        alarms = []
        n_rows = float(self._frequency.sum())
        n_training_rows = float(self._baseline.counts.sum()) if self._baseline else self._scorer.metadata.rows
        if self._baseline and self._scores is not None and (self.overall.psi or 0) >= PSI_THRESHOLD:
            old = self._baseline.count_bins(self._baseline.scores, self._baseline.counts)
            new = self._baseline.count_bins(self._scores, self._frequency)
            old, new = (np.concatenate([counts, counts.cumsum()[:-1]]) for counts in (old, new))
            if compute_half_g_statistic(old, n_training_rows, new, n_rows).max() > threshold:
                alarms.append(f"The score has shifted (PSI {self.overall.psi:.2f}).")
        n_decided_rows = min(self._model.metadata.rows or n_training_rows, n_training_rows or math.inf)
        changes = []
        for item in self.decisions:
            if (share := item.training_share) is None or abs(item.share - share) < _MIN_VOLUME_CHANGE:
                continue
            statistic = compute_half_g_statistic(
                np.array(share * n_decided_rows), n_decided_rows, np.array(item.rows), n_rows
            )
            if statistic > threshold and compute_odds_ratio(share, item.share) > _VOLUME_ODDS_RATIO:
                changes.append(
                    f"{format_value(item.decision)} from {format_percent(share)} to {format_percent(item.share)}"
                )
        if changes:
            alarms.append(f"The share of decisions has changed: {', '.join(changes)}.")
        if self._is_miscalibrated(threshold):
            schema = self._scorer.schema
            formatter = format_rounded if schema.event is None else format_percent
            subject = "mean" if schema.event is None else f"rate of {format_value(schema.classes[schema.event])}"
            actual, predicted = formatter(self.overall.actual or 0), formatter(self.overall.predicted or 0)
            alarms.append(f"Over all rows, the {subject} is {actual}, where the model predicts {predicted}.")
        return alarms

    def _is_miscalibrated(self, threshold: float) -> bool:
        """Test the actual rate or mean against the predicted one, corrected for their difference in training.

        Class weights, a hand-written rule or clipped outliers make that difference, which is no sign of drift.
        """
        predicted = self.overall.predicted
        actual = self.overall.actual
        model = self._scorer
        counts = model.trees[0].counts if model.trees else None
        mean_output = self._baseline.mean_output if self._baseline else None
        if predicted is None or actual is None or mean_output is None:
            return False
        n_rows = float(self._frequency[self._is_labeled].sum())
        n_training_rows = model.metadata.rows or n_rows
        if model.schema.is_regression:
            if counts is None:
                return False
            variance = counts[0, SQUARED_ERROR] / counts[0, 0]
            shift = abs(actual - (predicted + counts[0, MEAN] - mean_output))
            is_significant = shift**2 / 2 > threshold * variance * (1 / n_rows + 1 / n_training_rows)
            return bool(is_significant and shift > _MEAN_SHIFT_THRESHOLD * math.sqrt(variance))
        if counts is not None and 0 < mean_output < 1:
            training_rate = counts[0, model.schema.event] / counts[0].sum()
            events = predicted * training_rate / mean_output
            predicted = events / (events + (1 - predicted) * (1 - training_rate) / (1 - mean_output) or 1)
        elif counts is not None:
            return False
        old, new = np.array(predicted * n_training_rows), np.array(actual * n_rows)
        is_significant = compute_half_g_statistic(old, n_training_rows, new, n_rows) > threshold
        return bool(is_significant and compute_odds_ratio(predicted, actual) > _CALIBRATION_ODDS_RATIO)

    def predict_by_rule(self) -> dict[int, float]:
        """Return the mean output on the labeled rows of each rule of a scorecard, by rule number."""
        means: dict[int, float] = {}
        if self._scorer.has_points and self._outputs is not None:
            for index, tree in enumerate(self._scorer.trees):
                matches = tree.rule.match_leaves(self._rows.predictions.find_leaf_indices(index))
                weight = self._rows.weight * (matches & self._is_labeled)
                if weight.any():
                    means[tree.rule.number] = float(np.average(self._outputs, weights=weight))
        return means


def _find_leaf_support(model: Ensemble) -> tuple[Array, Array]:
    """Return one leaf for each rule of a standalone model, and the rule's training rows."""
    tree = model.tree
    leaves = np.array(tree.rule_leaves)
    baseline = model.metadata.population
    if baseline and baseline.rules:
        return leaves, np.array([baseline.rules.get(tree.rule_numbers[leaf], 0.0) for leaf in leaves])
    return leaves, tree.sum_by_rule(tree.statistics.support)[leaves] if tree.statistics else np.zeros(len(leaves))


def _find_score_baseline(model: Ensemble) -> _ScoreBaseline | None:
    if not model.is_standalone:
        baseline = model.metadata.population
        if not (baseline and baseline.scores and 0 < len(baseline.scores.edges) == len(baseline.scores.counts)):
            return None
        return _ScoreBaseline(np.array(baseline.scores.edges), np.array(baseline.scores.counts), baseline.mean_output)
    tree = model.tree
    leaves, support = _find_leaf_support(model)
    scores = compute_outputs(model, tree.value[leaves])
    if scores is None or tree.statistics is None or not support.any():
        return None
    mean_output = float(np.average(scores, weights=tree.sum_by_rule(tree.statistics.support)[leaves] + 1e-300))
    distinct, positions = np.unique(scores, return_inverse=True)
    return _ScoreBaseline(distinct, np.bincount(positions, support), mean_output)
