"""Runs one fitted preprocessing step on synthetic values, to find which input each of its outputs depends on."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from treegen.data.table import is_sparse
from treegen.errors import UnsupportedModelError
from treegen.importers.conversion import from_ordered_bits, is_missing, to_ordered_bits
from treegen.model.structure import Array

NEUTRAL_VALUE = 1.0  # In the domain of logarithms, roots and powers.
STEP_ERRORS = (ValueError, TypeError, AttributeError, LookupError)

_DOCUMENTED_LIBRARIES = ("sklearn", "category_encoders", "optbinning")
_MAX_PROBE_CELLS = 10_000_000
_PROBE_COUNTS = (30, 1000)  # The limits on the number of positive probes for one input.
_MONOTONE_TOLERANCE = 1e-9


class StepDeclaration(NamedTuple):
    """What a step's fitted attributes say about its inputs, by input index."""

    categories: dict[int, tuple[Any, ...]]  # Any other value is unseen.
    cut_points: dict[int, Array]  # The step is constant between these values.


class StepOutput(NamedTuple):
    input_index: int
    is_unchanged: bool  # Whether it equals the input, wherever that is not missing.
    name: str | None


def get_step_name(step: Any) -> str:
    function = getattr(step, "func", None)
    suffix = f" of {getattr(function, '__name__', type(function).__name__)}" if function else ""
    return type(step).__name__ + suffix


def is_user_code(step: Any) -> bool:
    """Return whether `step` runs a function or class of the user's, whose behavior is known only from running it."""
    function = getattr(step, "func", None)
    is_documented = type(step).__module__.partition(".")[0] in _DOCUMENTED_LIBRARIES
    return not is_documented or not (function is None or isinstance(function, np.ufunc))


def get_input_names(step: Any) -> list[Any] | None:
    names = getattr(step, "feature_names_in_", getattr(step, "variable_names", None))
    return None if names is None else list(names)


def read_declaration(step: Any, n_inputs: int) -> StepDeclaration:
    declaration = StepDeclaration({}, {})
    names = get_input_names(step) or list(range(n_inputs))
    if hasattr(step, "categories_"):
        declaration.categories.update(enumerate(map(tuple, step.categories_)))
    elif hasattr(step, "bin_edges_"):
        declaration.cut_points.update(enumerate(step.bin_edges_))
    elif type(step).__name__ == "Binarizer":
        declaration.cut_points.update(dict.fromkeys(range(n_inputs), np.array([float(step.threshold)])))
    elif hasattr(step, "get_binned_variable"):
        for index, name in enumerate(names):
            _read_optimal_binning(step.get_binned_variable(name), index, declaration)
    elif type(step).__module__.startswith("category_encoders"):
        for name, categories in _read_encoder_categories(step).items():
            declaration.categories[names.index(name)] = categories
    return declaration


def _read_optimal_binning(binning: Any, index: int, declaration: StepDeclaration) -> None:
    codes = [] if binning.special_codes is None else binning.special_codes
    if isinstance(codes, dict):
        codes = [code for group in codes.values() for code in np.ravel(np.array(group, object))]
    if getattr(binning, "dtype", "numerical") == "numerical":
        numbers = [code for code in codes if not isinstance(code, str)]
        declaration.cut_points[index] = np.unique([*binning.splits, *numbers]).astype(float)
        return
    categories = [category for group in binning.splits for category in group]
    is_text = any(isinstance(category, str) for category in categories)
    categories += [code for code in codes if isinstance(code, str) == is_text]
    declaration.categories[index] = tuple(dict.fromkeys(categories))


def _read_encoder_categories(encoder: Any) -> dict[Any, tuple[Any, ...]]:
    """Return the categories of each column that an encoder of category_encoders maps, by column name."""
    mapping = getattr(getattr(encoder, "ordinal_encoder", encoder), "mapping", None)
    if isinstance(mapping, list):
        mapping = {item["col"]: item["mapping"] for item in mapping}
    if not isinstance(mapping, dict) or not all(
        isinstance(item, pd.Series | pd.DataFrame) for item in mapping.values()
    ):
        raise UnsupportedModelError(f"Cannot import the step {get_step_name(encoder)}: it is no lookup of categories.")
    return {name: tuple(item.index) for name, item in mapping.items()}


def get_table_column(table: Any, index: int) -> Array:
    if is_sparse(table):
        return np.asarray(table.tocsc()[:, [index]].toarray()[:, 0])
    return table.iloc[:, index].to_numpy() if hasattr(table, "iloc") else np.asarray(table)[:, index]


def _replace_columns(table: Any, columns: dict[int, Array]) -> Any:
    table = table.copy() if hasattr(table, "iloc") else np.array(table)
    for index, values in columns.items():
        if hasattr(table, "iloc"):
            table.isetitem(index, values)
        else:
            table[:, index] = values
    return table


class TolerantTransform:
    """A step's `transform`, which replaces the numbers that the step would reject, and records its input."""

    def __init__(self, transform: Callable[[Any], Any], numeric_indices: Sequence[int]) -> None:
        self._transform = transform
        self._numeric_indices = numeric_indices
        self._domains: dict[tuple[int, Any], tuple[float, float, bool]] = {}  # Both bounds, and whether NaN is valid.
        self.inputs: dict[int, Array] = {}  # The numeric columns of the last call, by index.
        self.is_rejected: dict[int, Array] = {}  # Likewise. It is empty if the step accepted every value.

    def __call__(self, table: Any) -> Any:
        source = table.tocsc() if is_sparse(table) else table
        columns = {index: get_table_column(source, index) for index in self._numeric_indices}
        self.inputs = {index: pd.to_numeric(values, errors="coerce") + 0.0 for index, values in columns.items()}
        self.is_rejected = {}
        try:
            return self._transform(table)
        except ValueError:
            if is_sparse(table) or not self.inputs:
                raise
        neutral = {index: np.full(1, NEUTRAL_VALUE, values.dtype) for index, values in self.inputs.items()}
        neutral_row = _replace_columns(table[:1], neutral)
        self._transform(neutral_row)  # It raises if the cause is not a number.
        accepted = {}
        for index, values in self.inputs.items():
            low, high, allows_nan = self._find_domain(neutral_row, index, values.dtype)
            self.is_rejected[index] = (values < low) | (values > high) | (np.isnan(values) & (not allows_nan))
            accepted[index] = values.clip(low, high)
            if not allows_nan:
                accepted[index][np.isnan(values)] = NEUTRAL_VALUE
        return self._transform(_replace_columns(table, accepted))

    def _find_domain(self, neutral_row: Any, index: int, dtype: np.dtype[Any]) -> tuple[float, float, bool]:
        def is_rejected(value: float) -> bool:
            try:
                self._transform(_replace_columns(neutral_row, {index: np.full(1, value, dtype)}))
            except ValueError:
                return True
            return False

        def find_bound(sign: int) -> float:
            for extreme in (sign * math.inf, sign * float(np.finfo(dtype).max)):
                if not is_rejected(extreme):
                    return extreme
            start, stop = to_ordered_bits(np.array([NEUTRAL_VALUE, extreme])).tolist()
            keys = range(start, stop, 4 * sign)  # A range cannot have 2**63 items.
            count = bisect_left(keys, True, key=lambda key: is_rejected(from_ordered_bits(np.array(key)).item()))
            return float(dtype.type(from_ordered_bits(np.array(keys[count - 1]))))

        if (index, dtype) not in self._domains:
            self._domains[index, dtype] = find_bound(-1), find_bound(1), not is_rejected(math.nan)
        return self._domains[index, dtype]


def probe_step(step: Any, declaration: StepDeclaration, names: list[Any] | None, n_inputs: int) -> list[StepOutput]:
    """Return the outputs of `step`. Raise an error unless each is a lookup or a monotone function of one input."""
    prober = _StepProber(step, declaration, names, n_inputs)
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return prober.find_outputs()
    except UnsupportedModelError:
        raise
    except STEP_ERRORS as error:
        reason = str(error).partition("\n")[0]
        raise prober.build_error(f"it fails on synthetic rows ({reason})") from error


class _StepProber:
    def __init__(self, step: Any, declaration: StepDeclaration, names: list[Any] | None, n_inputs: int) -> None:
        self._step = step
        self._declaration = declaration
        self._names = names
        self._n_inputs = n_inputs
        self._categories = {
            index: [category for category in categories if not is_missing(category)]
            for index, categories in declaration.categories.items()
        }
        self._transform = TolerantTransform(step.transform, [i for i in range(n_inputs) if i not in self._categories])
        count = int(np.clip(_MAX_PROBE_CELLS // n_inputs**2 // 2, *_PROBE_COUNTS))
        magnitudes = np.geomspace(1e-6, 1e12, count if is_user_code(step) else _PROBE_COUNTS[0])
        self._grid = np.concatenate([-magnitudes[::-1], [0.0], magnitudes])
        self._output_names: list[Any] | None = None

    def build_error(self, reason: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"Cannot import the step {get_step_name(self._step)}: {reason}.")

    def find_outputs(self) -> list[StepOutput]:
        baseline = self._run_step(0, self._list_probes(0)[:1], is_baseline=True)[0]
        outputs: dict[int, StepOutput] = {}
        for index in range(self._n_inputs):
            probes = self._list_probes(index)
            results = self._run_step(index, probes)
            is_changed = ~np.isclose(results, baseline, rtol=1e-13, atol=0, equal_nan=True).all(axis=0)
            for output in np.flatnonzero(is_changed).tolist():
                if output in outputs:
                    raise self.build_error("it combines columns, or rows")
                is_unchanged = False
                if index not in self._categories and index not in self._declaration.cut_points:
                    self._check_monotone(probes, results[:, output])
                    is_unchanged = np.array_equal(probes[:-1], results[:-1, output])
                name = self._output_names[output] if self._output_names else None
                outputs[output] = StepOutput(index, is_unchanged, name)
        if len(outputs) < len(baseline) and is_user_code(self._step):
            raise self.build_error("one of its outputs is constant on synthetic rows")
        if is_user_code(self._step):
            probes = self._list_probes(0)
            if not np.allclose(self._run_step(0, probes)[::7], self._run_step(0, probes[::7]), equal_nan=True):
                raise self.build_error("its result for one row depends on the other rows")
        constant = StepOutput(0, False, None)
        return [outputs.get(output, constant) for output in range(len(baseline))]

    def _list_probes(self, index: int) -> Array:
        """Return the values to try in one input. Those of a numeric input end with NaN."""
        if index in self._categories:
            return np.array(self._declaration.categories[index], object)
        cuts = self._declaration.cut_points.get(index)
        if cuts is None:
            return np.append(self._grid, np.nan)
        cuts = cuts[np.isfinite(cuts)]
        return np.concatenate([self._grid, cuts, np.nextafter(cuts, np.inf), np.nextafter(cuts, -np.inf), [np.nan]])

    def _run_step(self, index: int, probes: Array, *, is_baseline: bool = False) -> Array:
        """Return float64 (n_probes, n_outputs): the outputs for `probes` in input `index`, with the others neutral."""
        columns: dict[int, Any] = {}
        for other in range(self._n_inputs):
            neutral = self._categories[other][0] if other in self._categories else NEUTRAL_VALUE
            values = probes if other == index and not is_baseline else [neutral] * len(probes)
            columns[other] = pd.Series(values, dtype=object if other in self._categories else float)
        frame = pd.DataFrame(columns)
        result = self._transform(frame.set_axis(self._names, axis=1) if self._names else frame.to_numpy(copy=True))
        self._output_names = list(result.columns) if hasattr(result, "columns") else None
        matrix = result.toarray() if is_sparse(result) else result
        return np.asarray(matrix, float).reshape(len(probes), -1)

    def _check_monotone(self, probes: Array, results: Array) -> None:
        """Check the negative and the positive `probes` separately, so that squares and reciprocals pass."""
        for side in (results[probes < 0], results[probes > 0]):
            values = side[~np.isnan(side)]
            changes = np.nan_to_num(np.diff(values))
            slack = _MONOTONE_TOLERANCE * np.abs(np.nan_to_num(values[1:]))
            is_monotone = (changes >= -slack).all() or (changes <= slack).all()
            if not is_monotone or np.count_nonzero(np.diff(np.isnan(side))) > 2:
                raise self.build_error("it is neither monotone nor a binning")
