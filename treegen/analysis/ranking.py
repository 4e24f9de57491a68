"""Ranking metrics of the event probability: ROC, KS, gains, calibration, and the metrics at each cutoff."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from treegen.metrics.auc import compute_roc_auc
from treegen.metrics.intervals import compute_wilson_interval
from treegen.model.structure import Array

_N_BANDS = 10
_MAX_CUTOFFS = 20
_MAX_ROC_POINTS = 200


@dataclass(frozen=True)
class ProbabilityBand:
    """About a decile of the rows. Rows with equal probability stay together, so a small tree has fewer bands."""

    lowest: float  # The range of the event probability.
    highest: float
    rows: float
    expected: float  # The mean predicted probability.
    rate: float  # The observed event rate.
    interval: tuple[float, float]  # The 95% Wilson interval of `rate`.
    lift: float
    rows_so_far: float  # The cumulative fraction of rows, from the highest band through this one.
    events_so_far: float  # The cumulative fraction of events.


@dataclass(frozen=True)
class CutoffMetrics:
    """The metrics of predicting the event wherever its probability is at least `cutoff`."""

    cutoff: float
    selected: float  # The fraction of all rows.
    precision: float
    recall: float
    false_positive_rate: float
    accuracy: float  # Of the event against all other classes.
    points: float | None = None  # For a scorecard: the total at which the prediction changes.


class RankingMetrics:
    """Rows grouped by descending probability. The arrays are (n_rows,), and must include events and non-events."""

    def __init__(self, probability: Array, is_event: Array, weight: Array) -> None:
        has_weight = weight > 0
        negated, ranks = np.unique(-probability[has_weight], return_inverse=True)
        self._probability = -negated
        self._event_weights = np.bincount(ranks, (weight * is_event)[has_weight])
        self._total_weights = np.bincount(ranks, weight[has_weight])
        non_event_weights = self._total_weights - self._event_weights
        self._recall = self._event_weights.cumsum() / self._event_weights.sum()
        self._non_event_weights = non_event_weights
        self._false_positive_rate = non_event_weights.cumsum() / non_event_weights.sum()

    @property
    def ks(self) -> float:
        """The Kolmogorov-Smirnov statistic: the maximum absolute difference of recall and false positive rate."""
        return float(np.abs(self._recall - self._false_positive_rate).max())

    @property
    def gini(self) -> float:
        descending = -np.arange(len(self._event_weights))
        return 2 * compute_roc_auc(descending, self._event_weights, self._non_event_weights) - 1

    def compute_roc_curve(self) -> list[tuple[float, float]]:
        """Return the curve's points as (false positive rate, recall)."""
        ends = [span.stop - 1 for span in self._split_quantiles(_MAX_ROC_POINTS)]
        return [(0.0, 0.0), *((self._false_positive_rate.item(end), self._recall.item(end)) for end in ends)]

    def compute_bands(self) -> list[ProbabilityBand]:
        bands = []
        total_weight = float(self._total_weights.sum())
        overall_rate = float(self._event_weights.sum()) / total_weight
        for span in self._split_quantiles(_N_BANDS):
            rows = float(self._total_weights[span].sum())
            probability = self._probability[span]
            rate = float(self._event_weights[span].sum()) / rows
            band = ProbabilityBand(
                lowest=float(probability[-1]),
                highest=float(probability[0]),
                rows=rows,
                expected=float(probability @ self._total_weights[span]) / rows,
                rate=rate,
                interval=compute_wilson_interval(rate, rows),
                lift=rate / overall_rate,
                rows_so_far=float(self._total_weights[: span.stop].sum()) / total_weight,
                events_so_far=self._recall.item(span.stop - 1),
            )
            bands.append(band)
        return bands

    def evaluate_cutoffs(self) -> list[CutoffMetrics]:
        results = []
        total_weight = float(self._total_weights.sum())
        event_weight = float(self._event_weights.sum())
        for span in self._split_quantiles(_MAX_CUTOFFS):
            min_probability = self._probability.item(span.stop - 1)
            next_lower = self._probability.item(span.stop) if span.stop < len(self._total_weights) else 0.0
            selected = float(self._total_weights[: span.stop].sum())
            true_positives = float(self._event_weights[: span.stop].sum())
            if min_probability > 0:
                metrics = CutoffMetrics(
                    cutoff=_find_shortest_decimal(next_lower, min_probability),
                    selected=selected / total_weight,
                    precision=true_positives / selected,
                    recall=true_positives / event_weight,
                    false_positive_rate=self._false_positive_rate.item(span.stop - 1),
                    accuracy=1 - (selected - true_positives + event_weight - true_positives) / total_weight,
                )
                results.append(metrics)
        return results

    def _split_quantiles(self, max_spans: int) -> list[slice]:
        """Split the distinct probabilities into at most `max_spans` slices of about equal weight."""
        n_distinct = len(self._total_weights)
        if n_distinct <= max_spans:
            return [slice(rank, rank + 1) for rank in range(n_distinct)]
        midpoints = (self._total_weights.cumsum() - self._total_weights / 2) / self._total_weights.sum()
        starts = np.unique(np.floor(midpoints * max_spans), return_index=True)[1].tolist()
        return [slice(start, stop) for start, stop in pairwise([*starts, n_distinct])]


def _find_shortest_decimal(above: float, at_most: float) -> float:
    """Return the shortest decimal, from 2 digits, in (`above`, `at_most`]: a --cutoff that selects the same rows."""
    for digits in range(2, 16):
        rounded = math.floor(at_most * 10**digits) / 10**digits
        if above < rounded <= at_most:
            return float(rounded)
    return at_most
