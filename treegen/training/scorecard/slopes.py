"""The slopes that the search may use, and the round step that a learned slope gets."""

import math
from dataclasses import dataclass

import numpy as np

from treegen.model.slope import Slope
from treegen.model.structure import Array
from treegen.training.binned.binning import MISSING_BIN, find_round_number
from treegen.training.binned.dataset import BinnedDataset
from treegen.training.binned.rules import BinnedCondition
from treegen.training.scorecard.scan_kernels import SlopeLayout

# The roundest threshold between each adjacent pair of these quantiles may be a bound, as may both ends.
_BOUND_QUANTILES = (0.01, 0.06, 0.14, 0.24, 0.36, 0.5, 0.64, 0.76, 0.86, 0.94, 0.985)
_MAX_ROUNDEST_BOUNDS = 12  # The roundest thresholds of the column may be bounds too.
_MIN_ROWS_FOR_FINE_BOUNDS = 1500  # With fewer rows, the choice among many bounds only fits noise.
_COARSE_BOUND_QUANTILES = (0.01, 0.15, 0.35, 0.65, 0.85, 0.985)
_MAX_COARSE_ROUNDEST_BOUNDS = 3
_MAX_QUANTILE = 0.999
_MAX_END_DISTANCE = 1e3  # In ranges of the middle values. An end beyond it is a code such as -99999999, and no bound.
_MIN_RELATIVE_WIDTH = 1e-6  # Of the range of the knots. The sums for a narrower slope would be rounding error.
_MIN_BINS = 3  # Between the bounds.
_STEP_COUNTS = (2, 100)
_STEP_COSTS = {1: 0.0, 5: 0.0, 2: 0.0, 2.5: 0.002, 4: 0.003, 3: 0.003, 1.5: 0.005}  # By leading digits.


@dataclass(frozen=True, eq=False)
class ColumnSlopes:
    """The candidate slopes of one column."""

    column: int
    bin_values: Array  # float64 (n_bins,): the mean value in each bin, within the knots. The first bin has the lowest.
    knots: Array  # float64 (n_knots,), ascending.
    knot_pairs: Array  # int64 (n_slopes, 2): the indices of each slope's bounds in `knots`.
    scales: Array  # float64 (n_slopes,). The multipliers vary as much as those of a rule that half the rows match.

    def build_condition(self, index: int, sign: int) -> BinnedCondition:
        low, high = self.knots[self.knot_pairs[index]].tolist()
        multipliers = (np.minimum(np.maximum(self.bin_values, low), high) - low) * self.scales[index]
        mask = (multipliers > 0).tobytes()
        return BinnedCondition(self.column, mask, math.log(len(self.scales)), sign, (low, high), multipliers.tobytes())


def build_slope_layout(slopes: dict[int, ColumnSlopes], first_bin: Array) -> SlopeLayout:
    """`slopes` is by ascending column. `first_bin` is as in `BinLayout`."""
    bin_values = np.zeros(first_bin[-1])
    n_knots = np.zeros(len(first_bin), np.int64)
    n_slopes = np.zeros(len(first_bin), np.int64)
    knots = [np.zeros(0)]
    scales = [np.zeros(0)]
    for column, item in slopes.items():
        width = item.knots[-1] - item.knots[0]
        bin_values[first_bin[column] : first_bin[column + 1]] = (item.bin_values - item.knots[0]) / width
        knots.append((item.knots - item.knots[0]) / width)
        scales.append(item.scales * width)
        n_knots[column + 1] = len(item.knots)
        n_slopes[column + 1] = len(item.scales)
    pairs = np.concatenate([np.zeros((0, 2)), *(item.knot_pairs for item in slopes.values())]).astype(np.uint16)
    return SlopeLayout(
        bin_values, n_knots.cumsum(), np.concatenate(knots), n_slopes.cumsum(), pairs, np.concatenate(scales)
    )


def build_slope_candidates(dataset: BinnedDataset) -> dict[int, ColumnSlopes]:
    """Return the slopes of each column that can have one."""
    candidates = {}
    features = dataset.data.schema.features
    for column, index in enumerate(dataset.feature_indices):
        if index >= len(features) or features[index].kind != "number" or features[index].special_values:
            continue
        values = dataset.data.columns[index]
        codes = dataset.codes[:, column]
        is_finite = np.isfinite(values)
        n_bins = len(dataset.bins[column].is_occupied)
        weights = np.bincount(codes, dataset.data.weights, n_bins)
        if np.count_nonzero(weights[1:]) < _MIN_BINS or np.abs(values[is_finite]).max(initial=0) > 1e15:
            continue
        finite_weights = np.where(is_finite, dataset.data.weights, 0)
        sums = np.bincount(codes, np.where(is_finite, values, 0) * finite_weights, n_bins)
        means = sums / np.maximum(np.bincount(codes, finite_weights, n_bins), 1e-300)
        knots = np.array(_choose_bounds(dataset, column, values[is_finite], weights))
        if len(knots) < 2:
            continue
        edges = np.append(-math.inf, np.asarray(dataset.bins[column].thresholds))
        means[1:] = np.where(weights[1:] > 0, means[1:], edges)
        means[MISSING_BIN] = -math.inf
        means = np.maximum.accumulate(means).clip(knots[0], knots[-1])
        pairs = np.transpose(np.triu_indices(len(knots), 1))
        low, high = knots[pairs.T][:, :, None]
        ramps = means.clip(low, high) - low
        is_wide = high - low > 1e-3 * np.maximum(np.maximum(np.abs(low), np.abs(high)), 1e-50)
        is_wide &= high - low > _MIN_RELATIVE_WIDTH * (knots[-1] - knots[0])
        steps = np.floor(ramps / (high - low) * _STEP_COUNTS[1])  # The finest that the finished slope can have.
        n_levels = 1 + np.count_nonzero(np.diff(steps[:, 1:][:, weights[1:] > 0]), axis=1)
        is_valid = (n_levels >= _MIN_BINS) & is_wide[:, 0]
        if is_valid.any():
            ramps = ramps[is_valid]
            fractions = weights / weights.sum()
            deviations = np.sqrt((ramps - (ramps @ fractions)[:, None]) ** 2 @ fractions)
            # A nearly constant ramp would otherwise get large multipliers, and escape the ridge penalty.
            scales = 1 / np.maximum(2 * deviations, ramps @ fractions)
            candidates[column] = ColumnSlopes(column, means, knots, pairs[is_valid], scales)
    return candidates


def _choose_bounds(dataset: BinnedDataset, column: int, values: Array, weights: Array) -> list[float]:
    _, thresholds, cut_costs, _ = dataset.bins[column]
    assert thresholds is not None and cut_costs is not None
    quantiles = weights[1:-1].cumsum() / weights[1:].sum()
    is_fine = weights.sum() / dataset.duplicates_per_row >= _MIN_ROWS_FOR_FINE_BOUNDS
    window_edges = _BOUND_QUANTILES if is_fine else _COARSE_BOUND_QUANTILES
    n_roundest = _MAX_ROUNDEST_BOUNDS if is_fine else _MAX_COARSE_ROUNDEST_BOUNDS
    windows = np.searchsorted(window_edges, quantiles)
    bounds = set(thresholds[cut_costs <= math.log(n_roundest)].tolist())
    for window in range(1, len(window_edges)):
        if len(members := np.flatnonzero((windows == window) & np.isfinite(thresholds))):
            bounds.add(float(thresholds[members[cut_costs[members].argmin()]]))
    lowest, highest = np.quantile(values, [1 - _MAX_QUANTILE, _MAX_QUANTILE], method="nearest").tolist()
    # A far code such as -9999 at one end must not widen the margin at the other.
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95], method="nearest").tolist()
    margins = [min(highest - lowest, 4 * max(side, high - low)) / 20 for side in (median - lowest, highest - median)]
    bounds.add(0.0 - find_round_number(-lowest, (margins[0] or (highest - lowest) / 20) - lowest, -lowest))
    bounds.add(find_round_number(highest, highest + (margins[1] or (highest - lowest) / 20), highest))
    reach = _MAX_END_DISTANCE * (high - low or math.inf)
    return sorted(bound for bound in bounds if abs(bound - median) <= reach)


def choose_slope(name: str, bounds: tuple[float, ...], points_per_unit: Array, *, is_integer: bool) -> Slope:
    """Return the slope whose whole steps and whole points are nearest to the line `points_per_unit` (n_scores,).

    `is_integer` is whether the feature has only integers, for which a step of 1 has no error.
    """
    low, high = bounds
    width = high - low
    exponent = math.floor(math.log10(width))
    errors = {}
    for power in range(exponent - 2, exponent + 1):
        for digits, cost in _STEP_COSTS.items():
            step = float(f"{digits}e{power}")
            slope = Slope(name, low, high, step)
            is_valid = _STEP_COUNTS[0] <= width / step <= _STEP_COUNTS[1] and slope.find_error() is None
            if is_valid and (step.is_integer() or not is_integer):
                points = points_per_unit * step
                rounding = ((points.round() - points) ** 2).sum() / max((points**2).sum(), 1e-300)
                errors[slope] = rounding + (step**2 - is_integer) / width**2 + cost
    return min(errors, key=errors.__getitem__, default=Slope(name, low, high, width))
