"""Runs a pipeline's steps on synthetic raw values, to compute the final model's inputs.

No step is reimplemented, so its arithmetic is reproduced exactly, in the dtypes that it really uses.
"""

import copy
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import joblib
import numpy as np
import pyarrow as pa

from treegen.data.arrow_arrays import to_arrow
from treegen.data.table import Table, is_sparse
from treegen.errors import OptionError, UnsupportedModelError, format_names
from treegen.importers import conversion
from treegen.importers.conversion import ImportedColumn, ImportedModel
from treegen.importers.sklearn_lineage import ColumnLineage, LineageTracer
from treegen.importers.sklearn_steps import TolerantTransform, get_input_names, get_table_column
from treegen.model.schema import UNSEEN
from treegen.model.structure import Array
from treegen.utils.logging import log_warning

_MAX_BATCH_CELLS = 4_000_000
_MAX_FLOAT32 = float(np.finfo(np.float32).max)

ModelInputs = dict[int, Array]  # Encoded inputs of the final model, float64 (n_rows,), by feature index.


def apply_steps(steps: list[Any], table: Any) -> Any:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for step in steps:
            table = step.transform(table)
    return table


def mix_states(signature: Array, states: Array) -> Array:
    """Return a uint64 (n_rows,) hash of `signature` and the integer `states`."""
    mixed = (signature ^ states.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed ^ (mixed >> np.uint64(29))


class Evaluation(NamedTuple):
    inputs: ModelInputs
    # uint64 (n_rows,) by raw column. The inputs are monotone between two raw numbers that have the same signature.
    signatures: dict[int, Array]
    is_rejected: dict[int, Array]  # bool (n_rows,) by raw column: whether the library would raise an error.


class ColumnEncoding(NamedTuple):
    """The final model's inputs for the special values of one raw column. None if the pipeline rejects the value."""

    missing: list[ModelInputs | None]  # One for each missing marker (None, NaN) that the encoders know.
    categories: ModelInputs | None = None
    unseen: ModelInputs | None = None


class PipelineEvaluator:
    def __init__(
        self, final_model: ImportedModel, steps: list[Any], table: Table | None, *, sparse_is_missing: bool = False
    ) -> None:
        """`sparse_is_missing` is for XGBoost, which treats the implicit entries of a sparse matrix as missing."""
        self._final_model = final_model
        self._steps = copy.deepcopy(steps)  # Their `transform` methods are replaced below.
        self._table = table
        names, has_names = _find_raw_names(final_model, steps)
        self._n_columns = len(names)
        self._names = names
        self.lineages = [ColumnLineage(index, name if has_names else None) for index, name in enumerate(names)]
        self._tracer = LineageTracer()
        for step in self._steps:
            self.lineages = self._tracer.trace(step, self.lineages)
        self.output_indices: list[list[int]] = [[] for _ in names]
        for index, lineage in enumerate(self.lineages):
            self.output_indices[lineage.source_index].append(index)
        columns = [self._build_raw_column(source, name) for source, name in enumerate(names)]
        self.raw_model = ImportedModel(final_model.model, columns, has_names)
        self._check_user_steps()
        for step, sources, _ in self._tracer.steps:
            numeric = [index for index, source in sources.items() if not columns[source].feature.is_categorical]
            step.transform = TolerantTransform(step.transform, numeric)
        self.is_zero_missing = sparse_is_missing and is_sparse(self._run_steps(self.raw_model.build_input_table({}, 1)))
        if table is not None:
            self._apply_narrow_dtypes()

    def _check_user_steps(self) -> None:
        for lineage in self.lineages:
            feature = self.raw_model.columns[lineage.source_index].feature
            if lineage.user_step and feature.is_categorical and self._table is None:
                raise OptionError(f"The step {lineage.user_step} may change the text of {feature.name!r}. Give data.")
        if names := sorted({lineage.user_step for lineage in self.lineages} - {""}):
            rows = "your rows and a grid of values" if self._table else "a grid of values"
            log_warning(f"{format_names(names)} was run on {rows}, and is assumed to be monotone between them.")

    def fetch_user_column(self, source: int) -> Any:
        """Return the raw column `source` of the user's table, or None."""
        table = self._table
        if table is not None and self._names[source] in table.names:
            return table.fetch_column(table.names.index(self._names[source]))
        return table.fetch_column(source) if table is not None and len(table.names) == self._n_columns else None

    def fetch_user_numbers(self, source: int) -> Array:
        """Return the distinct numbers in the raw column `source` of the user's table."""
        column = self.fetch_user_column(source)
        if column is None:
            return np.zeros(0)
        try:
            values = to_arrow(column).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        except pa.ArrowException:  # The column is text.
            return np.zeros(0)
        return np.unique(values[~np.isnan(values)])

    def replace_column(self, source: int, column: ImportedColumn) -> None:
        self.raw_model = self._with_column(source, column)

    def _with_column(self, source: int, column: ImportedColumn) -> ImportedModel:
        columns = self.raw_model.columns
        return replace(self.raw_model, columns=[*columns[:source], column, *columns[source + 1 :]])

    def _apply_narrow_dtypes(self) -> None:
        """Give the numeric columns their dtypes in the user's table, if that changes what the steps compute."""
        columns = list(self.raw_model.columns)
        values = {}
        for source, column in enumerate(columns):
            user_column = self.fetch_user_column(source) if column.feature.kind == "number" else None
            if user_column is not None and (dtype := _find_narrow_dtype(user_column)) is not None:
                columns[source] = replace(column, dtype=dtype)
                values[source] = columns[source].cast_numbers(np.arange(100.0)).astype(float)
        if not values:
            return
        narrow = replace(self.raw_model, columns=columns)
        outputs = range(len(self.lineages))
        wide_results = self.evaluate(values, outputs).inputs
        narrow_results = self.evaluate(values, outputs, narrow).inputs
        is_binned = any(lineage.is_binned and lineage.source_index in values for lineage in self.lineages)
        if is_binned or not all(np.array_equal(wide_results[i], narrow_results[i], equal_nan=True) for i in outputs):
            self.raw_model = narrow

    def _build_raw_column(self, source: int, name: str) -> ImportedColumn:
        outputs = self.output_indices[source]
        if categories := self._tracer.categories.get(source):
            if not all(self.lineages[index].categories for index in outputs):
                raise UnsupportedModelError(f"Column {name!r} is used both encoded and unencoded. Use it once.")
            missing_value = next(filter(conversion.is_missing, categories), np.nan)
            return conversion.build_category_column(name, categories, missing_value=missing_value)
        for index in outputs:
            column = self._final_model.columns[index]
            if column.feature.kind == "number" or (
                self.lineages[index].is_binned and column.feature.kind != "category"
            ):
                continue
            if len(outputs) > 1 or not self.lineages[index].is_raw:
                raise UnsupportedModelError(f"Column {name!r} is a {column.feature.kind} but transformed or repeated.")
            return replace(column, feature=replace(column.feature, name=name, has_integer_name=False))
        return conversion.build_numeric_column(name)

    def _run_steps(self, raw_table: Any) -> Any:
        with joblib.parallel_config(backend="sequential"):  # Another process would not record the steps' inputs.
            return apply_steps(self._steps, raw_table)

    def evaluate(
        self, raw: Mapping[int, Array], outputs: Collection[int], raw_model: ImportedModel | None = None
    ) -> Evaluation:
        """Compute the final model's inputs at `outputs`. `raw` maps raw columns to encoded float64 (n_rows,)."""
        n_rows = len(next(iter(raw.values())))
        result = Evaluation(
            {index: np.empty(n_rows) for index in outputs},
            {source: np.zeros(n_rows, np.uint64) for source in raw},
            {source: np.zeros(n_rows, bool) for source in raw},
        )
        batch_size = max(1, _MAX_BATCH_CELLS // max(self._n_columns, len(self.lineages)))
        for start in range(0, n_rows, batch_size):
            rows = slice(start, min(start + batch_size, n_rows))
            batch = {source: values[rows] for source, values in raw.items()}
            table = self._run_steps((raw_model or self.raw_model).build_input_table(batch, rows.stop - start))
            table = table.tocsc() if is_sparse(table) else table
            for index in outputs:
                result.inputs[index][rows] = self._encode_output(table, index)
            self._record_step_states(result, rows)
        for index, values in result.inputs.items():
            column = self._final_model.columns[index]
            if (is_rejected := result.is_rejected.get(self.lineages[index].source_index)) is not None:
                is_rejected |= np.isnan(values) & (not column.allows_missing)
                is_rejected |= (np.abs(values) > _MAX_FLOAT32) & (not column.allows_infinity)
        return result

    def _record_step_states(self, result: Evaluation, rows: slice) -> None:
        for step, sources, cut_points in self._tracer.steps:
            for index, values in step.transform.inputs.items():
                if (source := sources[index]) not in result.signatures:
                    continue
                cuts = cut_points.get(index, np.zeros(0))
                states = cuts.searchsorted(values, "left") + cuts.searchsorted(values, "right")
                states[np.isnan(values)] = -1
                is_rejected = step.transform.is_rejected.get(index, False)
                result.signatures[source][rows] = mix_states(result.signatures[source][rows], 2 * states + is_rejected)
                result.is_rejected[source][rows] |= is_rejected

    def _encode_output(self, table: Any, index: int) -> Array:
        if is_sparse(table):
            stored = slice(*table.indptr[index : index + 2])
            # Numeric columns handle implicit zeros with `route_as_missing` instead.
            is_missing = self.is_zero_missing and self.lineages[index].categories is not None
            values = np.full(table.shape[0], np.nan if is_missing else 0.0)
            values[table.indices[stored]] = table.data[stored]
        else:
            values = get_table_column(table, index)
        schema = self._final_model.model.schema
        feature = schema.features[index]
        if feature.kind == "number":
            return values.astype(float)
        markers = schema.get_missing_markers(feature)
        return np.array([feature.encode(value, markers) for value in values.tolist()], float)

    def compute_encoding(self, source: int) -> ColumnEncoding:
        """Also record in the raw column whether the pipeline accepts missing and unseen values."""
        column = self.raw_model.columns[source]
        outputs = self.output_indices[source]
        lineage = self.lineages[outputs[0]]
        markers = list(filter(conversion.is_missing, lineage.categories or ())) or [column.missing_value]
        if markers == [None] and lineage.is_imputed and self._table is None:
            markers = [None, np.nan]  # The imputer filled NaN and left None, so training may have had both.
        missing = [self._try_value(source, np.nan, replace(column, missing_value=marker)) for marker in markers]
        encoding = ColumnEncoding(missing)
        if column.feature.is_categorical:
            categories = self.evaluate({source: np.arange(len(column.labels), dtype=float)}, outputs).inputs
            can_be_unseen = column.allows_unseen and column.feature.kind != "boolean"
            encoding = ColumnEncoding(
                missing, categories, self._try_value(source, UNSEEN, column) if can_be_unseen else None
            )
        self.replace_column(
            source, replace(column, allows_missing=missing[0] is not None, allows_unseen=encoding.unseen is not None)
        )
        return encoding

    def _try_value(self, source: int, value: float, column: ImportedColumn) -> ModelInputs | None:
        raw = {source: np.array([value], float)}
        try:
            result = self.evaluate(raw, self.output_indices[source], self._with_column(source, column))
        except ValueError, TypeError:  # The pipeline rejects the value, so any branch is valid for it.
            return None
        return None if result.is_rejected[source][0] else result.inputs

    def list_raw_columns(self) -> list[ImportedColumn]:
        columns = zip(self.raw_model.columns, self.output_indices, strict=True)
        return [replace(column, is_dropped=not outputs) for column, outputs in columns]


def _find_raw_names(final_model: ImportedModel, steps: list[Any]) -> tuple[list[str], bool]:
    """Return the names of the raw columns, and whether the pipeline was fitted with them."""
    for step in steps:
        if names := get_input_names(step):
            return list(map(str, names)), not all(isinstance(name, int) for name in names)
        if hasattr(step, "n_features_in_"):
            return conversion.generate_feature_names(step.n_features_in_), False
    return [column.feature.name for column in final_model.columns], final_model.has_feature_names


def _find_narrow_dtype(column: Any) -> np.dtype[Any] | None:
    """Return the dtype of a table's column if NumPy may compute with it in less than float64 precision."""
    if isinstance(column, np.ndarray):
        dtype = column.dtype
    elif pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        dtype = np.dtype(column.type.to_pandas_dtype())
    else:
        return None
    return dtype if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else None
