"""Partitions each raw numeric column into cells of values that a pipeline's final model cannot distinguish."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.importers.conversion import from_ordered_bits, to_ordered_bits
from treegen.importers.pipeline_evaluator import ModelInputs, PipelineEvaluator, mix_states
from treegen.importers.sklearn_steps import NEUTRAL_VALUE
from treegen.model.structure import Array

_MAX_MAGNITUDE = 1e150  # Beyond any value that scikit-learn would score, yet safe to scale.
_MAGNITUDES = np.array([1e-9, 1e-3, 0.5, 2.0, 1e3, 1e9, _MAX_MAGNITUDE])
_MAX_USER_VALUES = 100_000

# Maps an input index and its float64 (n_rows,) values to integer states. Values with equal states are equivalent.
StateFunction = Callable[[int, Array], Array]


class NumericCells(NamedTuple):
    """Ascending, adjacent ranges of one raw column that cover all numbers."""

    upper_bounds: Array  # float64 (n_cells,), inclusive. The last is infinity.
    inputs: ModelInputs  # The final model's inputs for one value in each cell.


class TooManyCellsError(Exception):
    def __init__(self, source: int) -> None:
        self.source = source


def find_cells(
    evaluator: PipelineEvaluator, outputs: Collection[int], compute_states: StateFunction, max_cells: float = math.inf
) -> dict[int, NumericCells]:
    """Return the cells of the raw column of each of `outputs`, and record in it which ranges the pipeline rejects.

    Every interval whose ends differ is bisected on its bit patterns, until the ends are adjacent doubles.
    """
    sources = sorted({evaluator.lineages[index].source_index for index in outputs})
    if not sources:
        return {}

    def evaluate(keys: dict[int, Array]) -> tuple[ModelInputs, dict[int, Array], dict[int, Array]]:
        n_rows = max(map(len, keys.values()))
        raw = {source: np.full(n_rows, NEUTRAL_VALUE) for source in sources}
        for source in sources:
            raw[source][: len(keys[source])] = from_ordered_bits(keys[source])
        inputs, signatures, is_rejected = evaluator.evaluate(raw, outputs)
        for index, values in inputs.items():
            source = evaluator.lineages[index].source_index
            signatures[source] = mix_states(signatures[source], compute_states(index, values))
        return inputs, {source: mix_states(signatures[source], is_rejected[source]) for source in sources}, is_rejected

    grids = {source: _build_initial_keys(evaluator, source) for source in sources}
    _, signatures, _ = evaluate(grids)
    searches = {source: _EdgeSearch(grids[source], signatures[source]) for source in sources}
    while any(len(search.low) for search in searches.values()):
        _, signatures, _ = evaluate({source: search.middle for source, search in searches.items()})
        for source, search in searches.items():
            search.bisect(signatures[source])
            if len(search.low) + len(search.edges) > max_cells:
                raise TooManyCellsError(source)

    keys = {source: np.append(np.sort(search.edges), grids[source][-1]) for source, search in searches.items()}
    inputs, _, is_rejected = evaluate(keys)
    cells = {}
    for source in sources:
        bounds = np.append(from_ordered_bits(keys[source][:-1]), math.inf)
        own_outputs = (index for index in evaluator.output_indices[source] if index in inputs)
        cells[source] = NumericCells(bounds, {index: inputs[index][: len(bounds)] for index in own_outputs})
        _record_rejected_ranges(evaluator, source, bounds, is_rejected[source][: len(bounds)])
    return cells


def _build_initial_keys(evaluator: PipelineEvaluator, source: int) -> Array:
    values = np.concatenate([-_MAGNITUDES, [0.0], _MAGNITUDES])
    if any(evaluator.lineages[index].user_step for index in evaluator.output_indices[source]):
        user_values = evaluator.fetch_user_numbers(source)
        user_values = user_values[np.abs(user_values) < _MAX_MAGNITUDE]
        values = np.append(values, user_values[:: len(user_values) // _MAX_USER_VALUES + 1])
    return np.unique(to_ordered_bits(values))


class _EdgeSearch:
    """The intervals of one column whose ends have different signatures. Their bounds are int64 ordered bits."""

    def __init__(self, keys: Array, signatures: Array) -> None:
        self.edges = np.zeros(0, np.int64)  # The last key of each finished cell.
        signatures = signatures[: len(keys)]
        self._keep_open(keys[:-1], keys[1:], signatures[:-1], signatures[1:])

    @property
    def middle(self) -> Array:
        return self.low + (self.high - self.low) // 2

    def bisect(self, signatures: Array) -> None:
        """Halve each interval. `signatures` starts with those of `middle`."""
        middle = self.middle
        signatures = signatures[: len(middle)]
        self._keep_open(
            np.append(self.low, middle),
            np.append(middle, self.high),
            np.append(self._low_signatures, signatures),
            np.append(signatures, self._high_signatures),
        )

    def _keep_open(self, low: Array, high: Array, low_signatures: Array, high_signatures: Array) -> None:
        differs = low_signatures != high_signatures
        self.edges = np.append(self.edges, low[differs & (high - low == 1)])
        is_open = differs & (high - low > 1)
        self.low: Array = low[is_open]
        self.high: Array = high[is_open]
        self._low_signatures: Array = low_signatures[is_open]
        self._high_signatures: Array = high_signatures[is_open]


def _record_rejected_ranges(evaluator: PipelineEvaluator, source: int, upper_bounds: Array, is_rejected: Array) -> None:
    lower_bounds = np.append(-math.inf, upper_bounds[:-1])
    ranges = tuple(zip(lower_bounds[is_rejected].tolist(), upper_bounds[is_rejected].tolist(), strict=True))
    accepted = np.clip(NEUTRAL_VALUE, np.nextafter(lower_bounds, math.inf), upper_bounds)[~is_rejected]
    default = min(accepted.tolist(), key=lambda value: abs(value - NEUTRAL_VALUE), default=NEUTRAL_VALUE)
    column = evaluator.raw_model.columns[source]
    evaluator.replace_column(source, replace(column, rejected_ranges=ranges, default_number=default))
