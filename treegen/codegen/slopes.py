"""The arithmetic of a slope in generated code, which must equal that of `Slope.count_steps`."""

from collections.abc import Callable
from typing import NamedTuple

from treegen.codegen.predicates import PredicateRenderer
from treegen.model.schema import Feature, Schema
from treegen.model.slope import Slope


class SlopeSyntax(NamedTuple):
    format_number: Callable[[Feature, float], str]
    format_clip: Callable[[str, str, str], str]  # Takes the value and its lower and upper bound.
    format_floor: Callable[[str], str]

    def format_product(self, points: str, slope: Slope, schema: Schema, renderer: PredicateRenderer) -> str:
        """Return the expression for `points` times the steps of `slope`."""
        feature = next(feature for feature in schema.features if feature.name == slope.feature_name)
        low, high = (self.format_number(feature, bound) for bound in (slope.low, slope.high))
        text = self.format_clip(renderer.format_reference(feature), low, high)
        if slope.low:
            text += f" {'-' if slope.low > 0 else '+'} {self.format_number(feature, abs(slope.low))}"
        if slope.step != 1:
            text = f"{f'({text})' if slope.low else text} / {self.format_number(feature, slope.step)}"
        if slope.tolerance:
            text += f" + {self.format_number(feature, slope.tolerance)}"
        return f"{points} * {self.format_floor(text)}"
