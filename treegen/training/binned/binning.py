"""Binning each feature into at most 256 bins, so that a value is one byte and a condition is a set of bins."""

import math
from typing import NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.jit.threads import map_parallel
from treegen.model.monotone import has_order
from treegen.model.schema import Feature, Schema
from treegen.model.structure import Array
from treegen.model.thresholds import choose_thresholds

MISSING_BIN = 0  # The first bin of every column.
OTHER_BIN = 1  # In an unordered feature, the bin that pools the rare categories.
MAX_BINS = 256

_MIN_CUTS = 48
_MAX_CUTS = MAX_BINS - 2
_CUTS_PER_SQRT_ROWS = 2.0  # Cuts per column, as a multiple of sqrt(n_rows).
_MIN_CATEGORY_ROWS = 5


class ColumnBins(NamedTuple):
    """The bins of one column: `thresholds` if it is ordered, and otherwise `bin_by_category`."""

    is_occupied: Array  # bool (n_bins,): whether any training row is in the bin.
    thresholds: Array | None = None  # float64 (n_bins - 2,). Bin i + 1 ends at thresholds[i], inclusive.
    cut_costs: Array | None = None  # float64 (n_bins - 2,): log of the number of thresholds at least as round.
    bin_by_category: Array | None = None  # int64 (n_categories,)

    @property
    def is_ordered(self) -> bool:
        return self.thresholds is not None


def bin_columns(data: Dataset, features: list[int], duplicates_per_row: float) -> tuple[list[ColumnBins], Array]:
    """Return the bins of `features`, and each row's bin codes as uint8 (n_rows, n_features)."""
    codes = np.empty((data.n_rows, len(features)), np.uint8)
    n_samples = data.weights.sum() / duplicates_per_row
    n_cuts = int(np.clip(_CUTS_PER_SQRT_ROWS * np.sqrt(n_samples), _MIN_CUTS, _MAX_CUTS))

    def bin_column(position: int) -> ColumnBins:
        index = features[position]
        column = data.columns[index]
        feature = data.schema.features[index]
        is_present = ~np.isnan(column)
        weights = data.weights[is_present]
        if has_order(feature):
            values, inverse = np.unique(column[is_present], return_inverse=True)
            thresholds = _compute_thresholds(feature, values, np.bincount(inverse, weights), n_cuts)
            row_bins = 1 + np.searchsorted(thresholds, values)[inverse]
            bins = ColumnBins(np.zeros(len(thresholds) + 2, bool), thresholds, _compute_cut_costs(feature, thresholds))
        else:
            categories = column[is_present].astype(np.int64)
            counts = np.bincount(categories, weights, len(feature.categories)) / duplicates_per_row
            bin_map = _assign_category_bins(counts, min(_MIN_CATEGORY_ROWS, n_samples / 20))
            row_bins = bin_map[categories]
            bins = ColumnBins(np.zeros(bin_map.max(initial=OTHER_BIN) + 1, bool), bin_by_category=bin_map)
        binned = np.full(data.n_rows, MISSING_BIN, np.uint8)
        binned[is_present] = row_bins
        bins.is_occupied[binned] = True
        codes[:, position] = binned
        return bins

    return map_parallel(bin_column, range(len(features)), parallel=data.n_rows > 10_000), codes


def _assign_category_bins(counts: Array, min_rows: float) -> Array:
    largest = np.argsort(-counts, kind="stable")[: MAX_BINS - 2]
    common = np.sort(largest[counts[largest] >= min_rows])
    bin_map = np.full(len(counts), OTHER_BIN)
    bin_map[common] = OTHER_BIN + 1 + np.arange(len(common))
    return bin_map


def _compute_thresholds(feature: Feature, values: Array, counts: Array, n_cuts: int) -> Array:
    """Return a round threshold between each pair of adjacent quantiles of the sorted distinct `values`."""
    if len(values) < 2:
        return np.zeros(0)
    schema = Schema((feature,), "")
    knots = values
    if len(values) > n_cuts + 1:
        # Cap each value's weight, so that a dominant value such as 0 does not use up the quantiles.
        cumulative = np.minimum(counts, counts.sum() / n_cuts).cumsum()
        knots = values[np.unique(np.searchsorted(cumulative, np.linspace(0, cumulative[-1], n_cuts + 1)))]

    def split_between(low: Array, high: Array) -> Array:
        return choose_thresholds(schema, np.zeros(len(low), int), low, high)

    thresholds = split_between(knots[:-1], knots[1:])
    if feature.time_scale:
        return thresholds
    if len(knots) < len(values):  # Values fill these intervals, so a midpoint is no better than an end.
        rounded = map(find_round_number, knots[:-1].tolist(), knots[1:].tolist(), thresholds.tolist(), strict=True)
        thresholds = np.array(list(rounded))
    else:  # Between 2 and 2.5, "above 2" reads better than "above 2.2".
        thresholds = np.where(knots[:-1] == np.floor(thresholds), knots[:-1], thresholds)
    if (values == np.floor(values)).all():
        return np.unique(np.floor(thresholds))
    # A threshold equal to a value such as 0.35 would separate that value from its float32 copy.
    above = np.searchsorted(values, thresholds, side="right")
    with np.errstate(over="ignore"):
        is_inexact = (values[above - 1] == thresholds) & (thresholds.astype(np.float32) != thresholds)
    thresholds[is_inexact] = split_between(values[above[is_inexact] - 1], values[above[is_inexact]])
    return np.unique(thresholds)


def find_round_number(low: float, high: float, fallback: float) -> float:
    """Return the roundest number in [`low`, `high`), or `fallback` if there is none."""
    if low <= 0 < high:
        return 0.0
    if not 1e-300 < high - low < 1e300:
        return fallback
    exponent = math.floor(math.log10(high - low))
    for digit, power in ((1, exponent + 1), (5, exponent), (1, exponent), (5, exponent - 1)):
        number = float(f"{math.ceil(low / (digit * 10.0**power)) * digit}e{power}")
        if low <= number < high:
            return number
    return fallback


def _compute_cut_costs(feature: Feature, thresholds: Array) -> Array:
    """Return each threshold's selection cost. Round thresholds are few, so choosing one needs less evidence."""
    roundness = np.zeros(len(thresholds))
    if feature.kind == "number":
        roundness[:] = [_compute_roundness(threshold) for threshold in thresholds.tolist()]
    return np.log(len(roundness) - np.searchsorted(np.sort(roundness), roundness))


def _compute_roundness(number: float) -> float:
    """Return the decimal exponent of the last nonzero digit, less 1, plus 0.5 if that digit is 5."""
    if number == 0 or not np.isfinite(number):
        return np.inf
    mantissa, exponent = f"{abs(number):.14e}".split("e")
    digits = mantissa.replace(".", "").rstrip("0")
    return int(exponent) - len(digits) + (0.5 if digits.endswith("5") else 0)
