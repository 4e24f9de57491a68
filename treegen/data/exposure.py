"""Targets for a deviance criterion, and their conversion to rates per unit of exposure."""

import numpy as np

from treegen.data.table import Table
from treegen.data.target import read_weights
from treegen.errors import DataError
from treegen.model.settings import DevianceName
from treegen.model.structure import Array


def divide_by_exposure(table: Table, index: int, y: Array) -> tuple[Array, Array]:
    """Return the rates of the targets `y`, and the exposures in column `index`. With no exposure, the rate is 0."""
    exposure = read_weights(table, index, "an exposure")
    if (is_invalid := (exposure == 0) & (np.abs(y) > 0)).any():
        location = table.locate_row(int(is_invalid.argmax()))
        raise DataError(f"Column {table.names[index]!r}, {location}: the exposure is 0, but the target is not.")
    return y / np.where(exposure > 0, exposure, 1), exposure


def check_deviance_target(criterion: DevianceName, name: str, y: Array) -> None:
    if y.min() < 0 or (criterion == "gamma" and y.min() == 0):
        bound = "above 0" if criterion == "gamma" else "of at least 0"
        raise DataError(f"The criterion {criterion} needs targets {bound}, but {name!r} has {y.min():g}.")
    if not y.any():
        raise DataError(f"The criterion {criterion} needs a target above 0, but {name!r} is always 0.")
