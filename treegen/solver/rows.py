"""Turning a solution into a plausible row: in the training range, not missing, and whole where the column is."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from treegen.model.conditions import CategorySet, Condition, Interval, Region, decode_value, generate_example_value
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import Histogram
from treegen.model.schema import Feature
from treegen.model.values import SECONDS_PER_DAY
from treegen.solver.encoding import Assignment
from treegen.solver.milp import LinearTerms
from treegen.solver.problem import Problem

_MIN_POLISH_SECONDS = 3.0


def collect_histograms(*models: Ensemble) -> dict[str, Histogram]:
    """Return the training histogram of each input that has one, by name."""
    histograms: dict[str, Histogram] = {}
    for model in models:
        for baseline in filter(None, (model.metadata.population, model.scorer.metadata.population)):
            histograms |= baseline.inputs
    return histograms


class RowDecoder:
    """Decodes the features at `indices` of the schema of `problem`."""

    def __init__(self, problem: Problem, indices: Sequence[int], histograms: dict[str, Histogram]) -> None:
        self._problem = problem
        self._features = {index: problem.schema.features[index] for index in indices}
        self._histograms = histograms

    def find_plausible_row(
        self, required: Sequence[int], assignment: Assignment, objective: LinearTerms | None = None
    ) -> dict[int, Any]:
        """Return raw values by feature index: those of `assignment`, or of a more plausible solution if time allows."""
        problem = self._problem
        region = problem.encoder.decode_region(assignment)
        if all(self._is_plausible(index, region[index]) for index in self._features if index in region):
            return self._decode_row(region)
        preferences = [
            literal for tier in zip(*map(self._encode_preferences, self._features), strict=True) for literal in tier
        ]
        problem.deadline += max(_MIN_POLISH_SECONDS - problem.remaining_time, 0)
        if best := problem.solve([*required, *preferences], objective).assignment:
            return self._decode_row(problem.encoder.decode_region(best))
        accepted = list(required)
        for literal in preferences:
            if best and best(literal):
                accepted.append(literal)
            elif found := problem.solve([*accepted, literal], objective).assignment:
                accepted.append(literal)
                best = found
        return self._decode_row(problem.encoder.decode_region(best) if best else region)

    def list_plausible_cells(self, index: int) -> dict[float, Condition]:
        """Return conditions on feature `index` that nothing encoded so far divides, by a plausible value in each."""
        feature = self._features[index]
        cells: list[Condition] = [
            CategorySet(frozenset({code}), False, False) for code in range(len(feature.categories))
        ]
        if not feature.is_categorical:
            edges = [-math.inf, *self._problem.encoder.list_thresholds(index), math.inf]
            cells = [Interval(low, high, False) for low, high in pairwise(edges)]
        return {self._choose_value(feature, cell): cell for cell in cells if self._is_plausible(index, cell)}

    def _decode_row(self, region: Region) -> dict[int, Any]:
        row = {}
        for index, feature in self._features.items():
            default = CategorySet(frozenset({0}), False, False) if feature.is_categorical else Interval(missing=False)
            row[index] = to_raw_value(feature, self._choose_value(feature, region.get(index, default)))
        return row

    def _get_range(self, feature: Feature) -> Interval:
        histogram = self._histograms.get(feature.name)
        has_range = histogram is not None and len(histogram.edges) > 1
        return (
            Interval(histogram.edges[0], histogram.edges[-1], False)
            if histogram and has_range
            else Interval(missing=False)
        )

    def _is_whole(self, feature: Feature) -> bool:
        histogram = self._histograms.get(feature.name)
        return feature.is_indicator or bool(histogram and histogram.is_whole)

    def _is_plausible(self, index: int, condition: Condition) -> bool:
        feature = self._features[index]
        value = self._choose_value(feature, condition)
        if feature.is_categorical:
            return value >= 0
        return self._get_range(feature).contains(value) and (value.is_integer() or not self._is_whole(feature))

    def _encode_preferences(self, index: int) -> list[int]:
        """Return literals for a value that is present, in the training range, and whole if the column is."""
        encoder = self._problem.encoder
        feature = self._features[index]
        if feature.is_categorical:
            known = CategorySet(frozenset(range(len(feature.categories))), False, False)
            is_present = encoder.encode_condition(index, CategorySet(missing=False))
            return [
                is_present,
                encoder.encode_condition(index, known) if feature.categories else is_present,
                is_present,
            ]
        in_range = encoder.encode_condition(index, self._get_range(feature))
        cells = pairwise(encoder.list_thresholds(index)) if self._is_whole(feature) else ()
        gaps = [Interval(low, high, False) for low, high in cells if math.floor(high) <= low]
        is_whole = -encoder.encode_or(encoder.encode_condition(index, gap) for gap in gaps)
        return [encoder.encode_condition(index, Interval(missing=False)), in_range, is_whole]

    def _choose_value(self, feature: Feature, condition: Condition) -> float:
        if not (isinstance(condition, Interval) and condition.has_values):
            return generate_example_value(feature, condition)
        histogram = self._histograms.get(feature.name)
        has_range = histogram is not None and len(histogram.edges) > 1
        edges = histogram.edges if histogram and has_range else ()
        target = edges[len(edges) // 2] if edges else generate_example_value(feature, condition, prefer_integer=True)
        step = (edges[-1] - edges[0]) / 20 if edges else math.inf
        return find_round_value(feature, condition, target, step, is_whole=self._is_whole(feature))


def find_round_value(feature: Feature, interval: Interval, target: float, max_step: float, *, is_whole: bool) -> float:
    """Return a round value in `interval` near `target`: a multiple of a power of ten up to `max_step`, if one fits."""
    nearest = min(max(target, interval.low), interval.high)
    if not math.isfinite(nearest):
        return generate_example_value(feature, interval)
    steps = [10.0**exponent for exponent in range(15, -16, -1) if exponent <= 0 or not is_whole]
    steps = [step for step in steps if step <= max_step or (step == 1 and is_whole)]
    if feature.time_scale:
        steps = (
            [SECONDS_PER_DAY, 1] if feature.value_type == "date" else [60, 1] if feature.value_type == "clock" else [1]
        )
    elif max_step == math.inf:
        steps = [step for step in steps if step <= 1]
    for step in steps if abs(nearest) < 1e15 else ():
        multiple = math.floor(nearest / step)
        candidates = [float(f"{(multiple + offset) * step:.15g}") + 0.0 for offset in (0, 1, -1)]
        if inside := [value for value in candidates if interval.contains(value)]:
            return min(inside, key=lambda value: abs(value - target))
    return generate_example_value(feature, interval)


def to_raw_value(feature: Feature, encoded: float) -> Any:
    value = decode_value(
        feature, encoded if feature.categories or not feature.is_categorical or encoded != encoded else -1
    )
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
