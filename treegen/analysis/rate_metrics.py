"""Deviance, and actual against expected totals, for a model with a deviance criterion."""

from dataclasses import dataclass

import numpy as np

from treegen.metrics.deviance import compute_deviance
from treegen.model.formatting import format_count, format_rounded
from treegen.model.settings import DevianceName
from treegen.model.structure import Array

_BAND_COUNT = 10


@dataclass(frozen=True)
class RateBand:
    """The rows with predictions from `lowest` to `highest`."""

    lowest: float
    highest: float
    exposure: float  # The sum of the weights, which without an exposure column is the number of rows.
    expected: float
    actual: float


def compute_deviance_scores(name: DevianceName, y: Array, predicted: Array, weight: Array) -> dict[str, float | None]:
    """Return the mean deviance and the fraction explained. They are None if a target is outside its domain."""
    y, predicted, weight = (values[weight > 0] for values in (y, predicted, weight))
    if not y.any() or y.min() < 0 or (name == "gamma" and y.min() == 0):
        return {"deviance": None, "deviance_explained": None}
    deviance, baseline = (
        float(np.average(compute_deviance(name, y, values), weights=weight))
        for values in (predicted, np.average(y, weights=weight))
    )
    return {"deviance": deviance, "deviance_explained": 1 - deviance / baseline if baseline > 0 else None}


def compute_rate_bands(y: Array, predicted: Array, weight: Array) -> list[RateBand]:
    """Return bands of about equal weight, by ascending prediction. Equal predictions share a band."""
    values, inverse = np.unique(predicted, return_inverse=True)
    weights = np.bincount(inverse, weight)
    actual = np.bincount(inverse, weight * y)
    positions = ((weights.cumsum() - weights / 2) / (weights.sum() or 1) * _BAND_COUNT).astype(int)
    bands = []
    for position in np.unique(positions[weights > 0]):
        members = (positions == position) & (weights > 0)
        totals = weights[members].sum(), weights[members] @ values[members], actual[members].sum()
        bands.append(RateBand(*map(float, (values[members][0], values[members][-1], *totals))))
    return bands


def build_rate_table(bands: list[RateBand]) -> tuple[list[str], list[list[str]]]:
    rows = []
    for band in bands:
        span = " to ".join(dict.fromkeys(map(format_rounded, (band.lowest, band.highest))))
        ratio = f"{band.actual / band.expected:.3f}" if band.expected else "-"
        rows.append([span, *map(format_count, (band.exposure, band.expected, band.actual)), ratio])
    return ["prediction", "exposure", "expected", "actual", "actual / expected"], rows
