"""Conversion of summed scores to probabilities and predictions."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from treegen.model.settings import BankScale
from treegen.model.structure import Array

LinkFunction = Literal["identity", "logistic", "softmax", "exp"]
CalibrationInput = Literal["score", "probability", "log odds"]

POINTS_PER_LOG_ODDS = 20 / math.log(2)  # Twenty more points double the odds.
POINTS_PER_LOG_RATE = 100 / math.log(2)  # One point multiplies the prediction by 1.007.
MIN_PROBABILITY = 1e-16  # A probability is clipped to this distance from 0 and 1 before its log odds are taken.
EXP_TOLERANCE = 1e-12  # The tolerance between backends for a value computed with exp. All others must match exactly.


@dataclass(frozen=True)
class ScoreCutoff:
    """A binary decision: predict class `positive` if its score is above `score`, or equal to it and `inclusive`."""

    positive: int
    score: float = 0.0
    inclusive: bool = False


@dataclass(frozen=True)
class Calibration:
    """A non-decreasing map from the scaled score x to the probability of class 1, which replaces the logistic function.

    It interpolates linearly between `knots`, and is constant outside them.
    """

    input: CalibrationInput  # The knots are on x, on 1 / (1 + exp(-x)), or on log(x / (1 - x)).
    knots: tuple[float, ...]  # Ascending.
    outputs: tuple[float, ...]  # One for each knot.
    gives_log_odds: bool = False  # Whether the logistic function is applied to the interpolated value.

    @property
    def slopes(self) -> list[float]:
        return (np.diff(self.outputs) / np.diff(self.knots)).tolist()

    @property
    def max_slope(self) -> float:
        return max(self.slopes, default=0.0)

    def apply(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            if self.input == "probability":
                values = 1 / (1 + np.exp(-values))
            elif self.input == "log odds":
                values = np.log(np.maximum(values, MIN_PROBABILITY) / np.maximum(1 - values, MIN_PROBABILITY))
            values = np.interp(values, self.knots, self.outputs)
            return 1 / (1 + np.exp(-values)) if self.gives_log_odds else values


@dataclass(frozen=True)
class OutputTransform:
    """There is one score, or one per class. Without `cutoff`, the first class with the highest score is predicted."""

    base: tuple[float, ...]  # The initial scores.
    link: LinkFunction = "identity"
    scale: float = 1.0  # Divides the scores before the link: a forest's tree count, or the points per unit.
    cutoff: ScoreCutoff | None = None
    offset: float = 0.0  # The score at even odds, which is subtracted before the scale divides it.
    non_negative: bool = False  # Whether a negative prediction becomes 0.
    minus_one: bool = False  # Whether 1 is subtracted after the exp link, which inverts log1p.
    calibration: Calibration | None = None  # With the logistic link.

    @property
    def absolute_tolerance(self) -> float:
        """The difference between backends that cancellation after exp can cause, beyond `EXP_TOLERANCE`."""
        if self.calibration:
            return EXP_TOLERANCE + 8 * math.ulp(1.0) * self.calibration.max_slope
        return EXP_TOLERANCE if self.minus_one else 0.0

    @property
    def uses_exp(self) -> bool:
        return self.link != "identity"

    @property
    def cutoff_score_index(self) -> int:
        return self.cutoff.positive if self.cutoff and len(self.base) > 1 else 0

    def apply_link(self, scores: Array) -> Array:
        """Map `scores` (n_rows, n_scores) to probabilities (n_rows, n_classes) or predicted numbers (n_rows, 1)."""
        scaled = (scores - self.offset if self.offset else scores) / self.scale
        if self.calibration:
            probability = self.calibration.apply(scaled)
            return np.hstack([1 - probability, probability])
        with np.errstate(over="ignore"):
            if self.link == "logistic":
                signs = np.array([1.0, -1.0] if self.cutoff and self.cutoff.positive == 0 else [-1.0, 1.0])
                return 1 / (1 + np.exp(-signs * scaled))
            if self.link == "softmax":
                powers = np.exp(scaled - scaled.max(axis=1, keepdims=True))
                return powers / powers.sum(axis=1, keepdims=True)
            if self.link == "exp":
                return np.exp(scaled) - 1 if self.minus_one else np.exp(scaled)
        return np.maximum(scaled, 0.0) if self.non_negative else scaled

    def predict_class_indices(self, scores: Array) -> Array:
        """Return each row's class index. It uses the raw `scores`, so rounding in the link cannot change it."""
        if self.cutoff is None:
            return scores.argmax(axis=1)
        score = scores[:, self.cutoff_score_index]
        is_positive = score >= self.cutoff.score if self.cutoff.inclusive else score > self.cutoff.score
        return np.where(is_positive, self.cutoff.positive, 1 - self.cutoff.positive)


def build_bank_transform(scale: BankScale, event: int) -> OutputTransform:
    """Return a transform whose points are for the other class, which it predicts from even odds up."""
    offset = scale.even_odds_score
    cutoff = ScoreCutoff(1 - event, float(math.ceil(offset)), inclusive=True)
    return OutputTransform((0.0,), "logistic", scale.points_per_log_odds, cutoff, offset)
