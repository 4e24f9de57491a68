"""Conversion of a condition on a model's probability or prediction to the equivalent one on its score."""

import math
import sys
from bisect import bisect_left

import numpy as np

from treegen.model.conditions import Interval
from treegen.model.ensemble import Ensemble

_MAX_DOUBLE_BITS = int(np.float64(sys.float_info.max).view(np.int64))
_MAX_POINTS = 2**53


def convert_output_interval(model: Ensemble, outputs: Interval) -> Interval:
    """Return the scores at which the event probability, or the predicted number, of `model` is in `outputs`.

    The link must be a monotone function of one score, so it cannot be softmax.
    """
    # Two moderate scores could have equal outputs, where the link is saturated.
    is_increasing = _compute_output(model, sys.float_info.max) >= _compute_output(model, -sys.float_info.max)
    bounds = [_find_last_score_before(model, bound, is_increasing) for bound in (outputs.low, outputs.high)]
    low, high = bounds if is_increasing else bounds[::-1]
    if model.has_integer_scores and math.isfinite(low):  # The condition then prints as "at least" an integer.
        low = math.nextafter(low + 1, -math.inf)
    return Interval(low, high, missing=False)


def _compute_output(model: Ensemble, score: float) -> float:
    with np.errstate(over="ignore"):
        outputs = model.transform.apply_link(np.full((1, model.n_scores), score))
    return outputs.item(0, model.schema.event or 0)


def _find_last_score_before(model: Ensemble, output: float, is_increasing: bool) -> float:
    """Return the highest score before the model's output crosses `output`, or an infinity if it never does."""
    if math.isinf(output):
        return output if is_increasing else -output

    def decode_score(rank: int) -> float:
        """Return the score at `rank` among all integers or all doubles, which are ordered like their bits."""
        return float(rank) if model.has_integer_scores else math.copysign(np.int64(abs(rank)).view(np.float64), rank)

    def has_crossed(rank: int) -> bool:
        return (_compute_output(model, decode_score(rank)) > output) == is_increasing

    limit = _MAX_POINTS if model.has_integer_scores else _MAX_DOUBLE_BITS
    ranks = range(-limit, 0) if has_crossed(0) else range(limit)
    first_crossed = ranks.start + bisect_left(ranks, True, key=has_crossed)
    if abs(first_crossed) == limit:
        return math.copysign(math.inf, first_crossed)
    return decode_score(first_crossed - 1)
