"""Poisson and gamma deviance, split into a part that depends on the prediction and a part that does not."""

import numpy as np

from treegen.model.settings import DevianceName
from treegen.model.structure import Array

_MIN_PREDICTION = 1e-100


def compute_prediction_term(name: DevianceName, y: Array, predicted: Array) -> Array:
    """Return the part of each deviance that depends on `predicted`. It is linear in `y`, which may thus be a mean."""
    predicted = np.maximum(predicted, _MIN_PREDICTION)
    return 2 * (predicted - y * np.log(predicted) if name == "poisson" else y / predicted + np.log(predicted))


def compute_deviance(name: DevianceName, y: Array, predicted: Array) -> Array:
    return compute_prediction_term(name, y, predicted) - compute_prediction_term(name, y, y)


def compute_unit_variance(name: DevianceName, mean: Array) -> Array:
    """Return the variance of a target with this `mean`, at a dispersion of 1."""
    return np.maximum(mean, _MIN_PREDICTION) ** (1 if name == "poisson" else 2)
