"""The arithmetic of a calibration in generated code, which must equal that of `Calibration.apply`."""

from collections.abc import Callable
from typing import NamedTuple

from treegen.codegen.outputs import MAX_EXPONENT
from treegen.codegen.predicates import RenderedLine
from treegen.model.output_transform import MIN_PROBABILITY, Calibration


class MathSyntax(NamedTuple):
    format_number: Callable[[float], str]
    format_max: Callable[[str, str], str]
    format_exp: Callable[[str], str]
    format_log: Callable[[str], str]


class CalibrationRenderer(NamedTuple):
    calibration: Calibration
    syntax: MathSyntax

    def format_probability(self, scaled_score: str, interpolate: Callable[[str], str]) -> str:
        """Return the expression for the probability of class 1. `interpolate` formats the lookup among the knots."""
        syntax = self.syntax
        value = scaled_score
        if self.calibration.input == "probability":
            value = self._format_logistic(value)
        elif self.calibration.input == "log odds":
            sides = (value, f"{syntax.format_number(1.0)} - {value}")
            value = syntax.format_log(
                " / ".join(syntax.format_max(x, syntax.format_number(MIN_PROBABILITY)) for x in sides)
            )
        value = interpolate(value)
        return self._format_logistic(value) if self.calibration.gives_log_odds else value

    def _format_logistic(self, value: str) -> str:
        syntax = self.syntax
        one = syntax.format_number(1.0)
        clipped = syntax.format_max(value, syntax.format_number(-MAX_EXPONENT))
        return f"{one} / ({one} + {syntax.format_exp('-' + clipped)})"

    def list_segments(self, variable: str) -> list[RenderedLine]:
        """Return a test and a result for each linear segment, the first of which that holds interpolates `variable`."""
        knots = self.calibration.knots
        outputs = self.calibration.outputs
        number = self.syntax.format_number
        lines = [RenderedLine("when", "", f"{variable} <= {number(knots[0])}", number(outputs[0]), "", False)]
        for index, slope in enumerate(self.calibration.slopes):
            result = number(outputs[index])
            if slope:
                distance = f"{variable} {'+' if knots[index] < 0 else '-'} {number(abs(knots[index]))}"
                result += f" + ({distance}) * {number(slope)}"
            lines.append(RenderedLine("when", "", f"{variable} < {number(knots[index + 1])}", result, "", False))
        return [*lines, RenderedLine("otherwise", "", "", number(outputs[-1]), "", False)]
