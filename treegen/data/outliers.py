"""Outliers in a regression target. Under squared error, one of them can outweigh all the other rows."""

from typing import NamedTuple

import numpy as np

from treegen.model.counts import MEAN, SQUARED_ERROR
from treegen.model.structure import Array

MIN_ROW_COUNT = 20
_MIN_OUTLIERS_IN_PATTERN = 3
_MIN_OUTLIER_FRACTION_IN_PATTERN = 0.001
_MAX_OUTLIER_COUNT = 100_000  # At each end. It bounds what is fetched from a database.
_MAX_OUTLIER_FRACTION = 0.01  # Of the rows, at each end.
_OUTLIER_DISTANCE_FACTOR = 4  # An outlier is separated from the other values by this many times their range.


class ClipBounds(NamedTuple):
    """The interval to which a target is clipped: the range of its inliers, widened by that range on each side."""

    low: float
    high: float

    def is_outside(self, y: Array) -> Array:
        return (y < self.low) | (y > self.high)


def compute_clip_bounds(y: Array) -> ClipBounds | None:
    """Return None if `y` has no outlier. A heavy tail has none, since no wide interval separates it from the rest."""
    if len(y) < MIN_ROW_COUNT:
        return None
    values = np.sort(y)
    tail_length = compute_tail_length(len(y))
    return compute_bounds_from_tails(values[:tail_length], values[-tail_length:])


def compute_tail_length(row_count: int) -> int:
    """Return how many values at each end `compute_bounds_from_tails` needs: the outlier candidates and one more."""
    return min(max(1, int(row_count * _MAX_OUTLIER_FRACTION)), _MAX_OUTLIER_COUNT) + 1


def compute_bounds_from_tails(lower_tail: Array, upper_tail: Array) -> ClipBounds | None:
    """Return the clip bounds, or None if there is no outlier. Both tails are ascending float64 (tail_length,)."""
    low = -_find_last_inlier(-lower_tail[::-1], -upper_tail[0])
    high = _find_last_inlier(upper_tail, lower_tail[-1])
    if low == lower_tail[0] and high == upper_tail[-1]:
        return None
    return ClipBounds(float(low - (high - low)), float(high + (high - low)))


def clip_group_counts(counts: Array, bounds: tuple[float, float]) -> tuple[Array, Array]:
    """Return regression `counts`, float64 (n_groups, 3), with clipped targets, and a bool mask of the outlier groups.

    No group may hold targets on both sides of a bound.
    """
    clipped = counts.copy()
    clipped[:, MEAN] = counts[:, MEAN].clip(*bounds)
    is_outlier = clipped[:, MEAN] != counts[:, MEAN]
    clipped[is_outlier, SQUARED_ERROR] = 0
    return clipped, is_outlier


def is_outlier_pattern(outlier_counts: Array, row_counts: Array) -> Array:
    """Return, for each rule, whether its outliers are frequent enough to be treated as real values.

    A fixed count is not enough: any rate of data errors reaches it in a large enough table.
    """
    return outlier_counts >= np.maximum(_MIN_OUTLIERS_IN_PATTERN, _MIN_OUTLIER_FRACTION_IN_PATTERN * row_counts)


def _find_last_inlier(tail: Array, range_start: float) -> float:
    """Return the value before the first large step in the ascending `tail`. Ranges are measured from `range_start`."""
    ranges = tail[:-1] - range_start
    is_wide = (np.diff(tail) > _OUTLIER_DISTANCE_FACTOR * ranges) & (ranges > 0)
    return float(tail[is_wide.argmax()] if is_wide.any() else tail[-1])
