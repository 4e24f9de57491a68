"""A slope: points for each whole step of a numeric feature between two bounds."""

import math
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from treegen.model.formatting import format_value
from treegen.model.values import format_number

MAX_STEPS = 1_000
# In steps. Without it, 0.3 would be 2 steps of 0.1, because the quotient in float64 is just below 3.
DECIMAL_TOLERANCE = 1e-9

_MAX_BOUND_IN_STEPS = 1e6  # For a decimal step. Beyond it, the rounding error could exceed DECIMAL_TOLERANCE.
_MIN_STEP = 1e-100
_MAX_BOUND = 2.0**52


class Slope(NamedTuple):
    feature_name: str
    low: float
    high: float
    step: float

    @property
    def tolerance(self) -> float:
        is_exact = (self.low * 1024).is_integer() and (self.step * 1024).is_integer()
        return 0.0 if is_exact else DECIMAL_TOLERANCE

    def count_steps(self, values: Any) -> Any:
        """Return the whole steps in `values`, which are above `low`. Generated code has the same arithmetic."""
        return np.floor((np.minimum(values, self.high) - self.low) / self.step + self.tolerance)

    def find_error(self) -> str | None:
        """Return why the slope is invalid, or None."""
        if not (self.step > 0 and self.high > self.low):
            return f"A slope needs a step above 0 and an upper bound above its lower bound; got '{self.format()}'."
        if self.step < _MIN_STEP:
            return f"The step of a slope must be at least {_MIN_STEP:g}; got {self.step:g}."
        limit = self.step * _MAX_BOUND_IN_STEPS if self.tolerance else _MAX_BOUND
        if max(abs(self.low), abs(self.high)) > limit:
            return f"With a step of {self.step:g}, the bounds of a slope must be within ±{limit:g}."
        if not 1 <= (n_steps := self.count_steps(self.high)) <= MAX_STEPS:
            return f"A slope has from 1 to {MAX_STEPS:,} whole steps; got {n_steps:,.0f}."
        return None

    def list_edges(self) -> list[float]:
        """Return the decimal value at which each step is complete."""
        low, step = (Decimal(repr(number)) for number in (self.low, self.step))
        return [float(low + count * step) for count in range(1, int(self.count_steps(self.high)) + 1)]

    def compute_thresholds(self) -> list[float]:
        """Return, for each step, the largest float64 for which `count_steps` does not count it."""
        edges = np.array(self.list_edges())
        counts = np.arange(1, len(edges) + 1)
        below = np.nextafter(edges, -math.inf)
        is_exact = (self.count_steps(below) < counts) & (counts <= self.count_steps(edges))
        below = np.where(is_exact, below, edges - self.step / 2)
        above = np.where(is_exact, edges, edges + self.step / 2)
        while (is_open := (below < (middle := (below + above) / 2)) & (middle < above)).any():  # Bisection.
            is_counted = self.count_steps(middle) >= counts
            below = np.where(is_open & ~is_counted, middle, below)
            above = np.where(is_open & is_counted, middle, above)
        thresholds: list[float] = below.tolist()
        return thresholds

    def format(self, name: str | None = None) -> str:
        step, low, high = map(format_number, (self.step, self.low, self.high))
        return f"for each {step} of {name or format_value(self.feature_name)} above {low}, up to {high}"
