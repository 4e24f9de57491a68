"""Selection of a readable threshold between two adjacent training values."""

import math
import sys
from datetime import datetime
from fractions import Fraction

import numpy as np

from treegen.model import values
from treegen.model.schema import Schema
from treegen.model.structure import Array, TreeStructure

_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])  # Those that are exact in float64.


def choose_thresholds(schema: Schema, features: Array, low: Array, high: Array) -> Array:
    """Return each split's threshold between `low` and `high`: inf (is-missing) where only `high` is NaN."""
    thresholds = np.where(np.isnan(low), np.nan, np.inf)
    is_time = np.array([feature.time_scale is not None for feature in schema.features] + [False])[features]
    is_numeric = ~np.isnan(high) & ~is_time
    thresholds[is_numeric] = choose_numeric_thresholds(low[is_numeric], high[is_numeric])
    for index in np.flatnonzero(~np.isnan(high) & is_time):
        thresholds[index] = _choose_time_threshold(schema.features[features[index]].value_type, low[index], high[index])
    return thresholds


def floor_integer_thresholds(tree: TreeStructure, integer_features: list[int]) -> Array:
    """Return the thresholds, rounded down on `integer_features`, because `> 1` is more readable than `> 1.5`."""
    numeric_features = [index for index in integer_features if tree.schema.features[index].kind == "number"]
    return np.where(np.isin(tree.feature, numeric_features), np.floor(tree.threshold), tree.threshold)


def choose_numeric_thresholds(low: Array, high: Array) -> Array:
    """Return the shortest decimal in the middle half of each interval from `low` to `high`.

    It is readable, and far enough from both values to separate them even when they are stored as float32.
    """
    with np.errstate(all="ignore"):
        quarter = high / 4 - low / 4
        middle = low / 2 + high / 2
        # The middle half holds at most one multiple of the first power of ten above its width, and at least one
        # of the power below that.
        exponent = np.floor(np.log10(2 * quarter)) + 1
        is_regular = (np.abs(exponent) < 21) & (quarter > np.abs(middle) * 1e-13)
        exponent = np.where(is_regular, exponent, 0).astype(np.int64)
        coarse = _round_to_power(middle, exponent)
        fine = _round_to_power(middle, exponent - 1)
        thresholds = np.where(np.abs(coarse - middle) <= quarter, coarse, fine) + 0.0
    for index in np.flatnonzero(~(is_regular & (low < thresholds) & (thresholds < high))):
        thresholds[index] = _choose_exact_threshold(float(low[index]), float(high[index]))
    return thresholds


def _round_to_power(number: Array, exponent: Array) -> Array:
    power = _POWERS_OF_TEN[np.abs(exponent)]
    return np.where(exponent < 0, np.rint(number * power) / power, np.rint(number / power) * power)


def _choose_exact_threshold(low: float, high: float) -> float:
    """Choose the threshold in exact arithmetic, for an interval that is very wide, very narrow or infinite."""
    max_float = sys.float_info.max
    if math.isinf(low) and math.isinf(high):
        return 0.0
    if math.isinf(low):
        low = max(high - 2 * max(1.0, abs(high)), -max_float)
    if math.isinf(high):
        high = min(low + 2 * max(1.0, abs(low)), max_float)
    if math.nextafter(low, math.inf) >= high:
        return low
    middle = (Fraction(low) + Fraction(high)) / 2
    quarter = (Fraction(high) - Fraction(low)) / 4
    step = Fraction(10) ** (math.floor(math.log10(quarter.numerator) - math.log10(quarter.denominator)) + 2)
    while abs((candidate := round(middle / step) * step) - middle) > quarter:
        step /= 10
    return float(candidate) if low <= float(candidate) < high else low


def _choose_time_threshold(value_type: str, low: float, high: float) -> float:
    """Return the time unit just before the roundest time in the middle half of the interval from `low` to `high`."""
    middle = (low + high) / 2
    quarter = (high - low) / 4
    candidates = []
    periods = [12, 3, 1] if value_type == "month" else [values.SECONDS_PER_DAY, 3600, 900, 300, 60, 1]
    if value_type == "date":
        center = values.to_datetime(middle)
        year = center.year
        month = center.month
        starts = [(year, 1), (year + 1, 1), (year, month), (year + month // 12, month % 12 + 1)]
        candidates = [(datetime(y, m, 1) - datetime(1970, 1, 1)).total_seconds() for y, m in starts if y <= 9999]
    # If both values are whole days (which compare equally in every engine) or whole minutes, so is the boundary.
    for unit in (60, values.SECONDS_PER_DAY) if value_type != "month" else ():
        if low % unit == 0 and high % unit == 0:
            periods = [period for period in periods if period >= unit]
    candidates += [round(middle / period) * period for period in periods]
    return float(next((candidate for candidate in candidates if abs(candidate - middle) <= quarter), high) - 1)
