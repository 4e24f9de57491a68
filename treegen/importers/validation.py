"""Validates an imported model against the library that trained it."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from treegen.data.arrow_arrays import is_text, to_arrow
from treegen.data.encoding import find_feature_column
from treegen.data.table import Table
from treegen.errors import UnsupportedModelError, format_plural
from treegen.importers.conversion import MIN_THRESHOLD, ImportedColumn, ImportedModel, ReferencePredictor
from treegen.inference.predictor import Predictions
from treegen.model.conditions import decode_value
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import CheckResult
from treegen.model.schema import UNSEEN
from treegen.model.structure import Array
from treegen.verification.packed_probes import generate_packed_probes
from treegen.verification.probes import describe_sampling

_MAX_BATCH_CELLS = 8_000_000  # Rows times trees.
_MAX_PROBE_MAGNITUDE = 1e30  # Libraries that refuse infinity also refuse what overflows float32.
_MAX_DESCRIBED_COLUMNS = 12


def check_probes(imported: ImportedModel, reference: ReferencePredictor) -> CheckResult:
    """Raise an error unless the model agrees with the library on probes."""
    probes = generate_packed_probes(imported.model)
    _compare_with_reference(imported, reference, probes)
    details = describe_sampling(imported.model)
    return CheckResult(reference.library, "verified", reference.library, 0, probes.n_rows, details=details)


def check_raw_rows(actual: Predictions, reference: ReferencePredictor, library_outputs: Any, table: Table) -> None:
    """Raise an error unless `actual` equals `library_outputs`. Each side has read the user's object by itself."""
    outputs = np.asarray(library_outputs, float).reshape(actual.n_rows, -1)
    differences = list(_find_output_differences(actual, reference, outputs))
    if differences:
        row, difference = differences[0]
        raise UnsupportedModelError(
            f"The import would differ from {reference.library} on {len(differences):,} of "
            f"{format_plural(table.n_rows, 'row')}. On {table.locate_row(row)}, {difference}. The two read some value "
            "differently: treegen reads numbers as float64, takes None and NaN both as missing, and takes a fractional "
            f"category code as unseen. The row's values and dtypes are {_describe_row(actual.model, table, row)}."
        )


def check_converted_rows(
    imported: ImportedModel, reference: ReferencePredictor, encoded: Mapping[int, Array], table: Table
) -> int:
    """Compare on the `encoded` rows that the library accepts, and return their count."""
    is_accepted = np.ones(table.n_rows, bool)
    for index, values in encoded.items():
        replaced = _replace_rejected_values(imported.columns[index], values)
        is_accepted &= (replaced == values) | (np.isnan(replaced) & np.isnan(values))
    indices = np.flatnonzero(is_accepted)
    predictions = Predictions(imported.model, encoded, table.n_rows).take(indices)
    _compare_with_reference(imported, reference, predictions, table.take(indices))
    return len(indices)


def _describe_row(model: Ensemble, table: Table, row: int) -> str:
    cells = []
    for feature in model.inputs[:_MAX_DESCRIBED_COLUMNS]:
        column = table.fetch_column(find_feature_column(table, feature))
        if isinstance(column, np.ndarray):
            dtype = str(column.dtype)
        else:
            dtype = "object" if is_text(column) else str(column.type)
        cells.append(f"{feature.name}={to_arrow(column)[row].as_py()!r} ({dtype})")
    return ", ".join(cells)


def _compare_with_reference(
    imported: ImportedModel, reference: ReferencePredictor, predictions: Predictions, table: Table | None = None
) -> None:
    model = imported.model
    features = model.schema.features
    columns = {i: _replace_rejected_values(imported.columns[i], values) for i, values in predictions.columns.items()}
    predictions = Predictions(model, columns, predictions.n_rows)
    batch_size = _MAX_BATCH_CELLS // max(len(model.trees), len(imported.columns)) + 1
    for start in range(0, predictions.n_rows, batch_size):
        actual = predictions.take(np.arange(start, min(start + batch_size, predictions.n_rows)))
        for row, difference in _find_differences(imported, reference, actual):
            probe = {features[i].name: decode_value(features[i], actual.columns[i].item(row)) for i in columns}
            location = table.locate_row(start + row) if table else f"the probe {probe}"
            message = f"The import would differ from {reference.library} on {location}: {difference}."
            raise UnsupportedModelError(message)


def _replace_rejected_values(column: ImportedColumn, values: Array) -> Array:
    """Return `values`, float64 (n_rows,), with each one that the library would reject clipped or replaced."""
    is_rejected = np.zeros(len(values), bool)
    is_integer = not column.feature.is_categorical and column.dtype is not None and column.dtype.kind != "f"
    if not column.allows_missing or is_integer:
        is_rejected |= np.isnan(values)
    if column.feature.is_categorical:
        if not column.allows_unseen:
            is_rejected |= values == UNSEEN
    elif column.allows_infinity:
        values = np.where(values == MIN_THRESHOLD, -np.inf, values)
    else:
        values = column.cast_numbers(np.clip(values, -_MAX_PROBE_MAGNITUDE, _MAX_PROBE_MAGNITUDE)).astype(float)
    for low, high in column.rejected_ranges:
        is_rejected |= (low < values) & (values <= high)
    return np.where(is_rejected, column.default_number, values)


def _find_differences(
    imported: ImportedModel, reference: ReferencePredictor, actual: Predictions
) -> Iterator[tuple[int, str]]:
    model = imported.model
    try:
        with warnings.catch_warnings(action="ignore"):
            inputs = reference.preprocess(imported.build_input_table(actual.columns, actual.n_rows))
            outputs = np.asarray(reference.predict(inputs), float).reshape(actual.n_rows, -1)
            leaves = reference.predict_leaves(inputs).reshape(actual.n_rows, -1) if reference.predict_leaves else None
    except (ValueError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedModelError(f"{reference.library} rejects the validation probes: {reason}") from error

    if leaves is not None:
        for index, (tree, expected_leaves) in enumerate(zip(model.trees, leaves.T, strict=True)):
            actual_leaves = np.array(tree.rule_numbers)[actual.find_leaf_indices(index)] - 1
            for row in np.flatnonzero(actual_leaves != expected_leaves):
                yield int(row), f"it reaches another leaf of tree {index + 1}"
    yield from _find_output_differences(actual, reference, outputs)


def _find_output_differences(
    predictions: Predictions, reference: ReferencePredictor, expected: Array
) -> Iterator[tuple[int, str]]:
    """Yield (row, description) where `predictions` differ from the library's float64 (n_rows, n_outputs) `expected`."""
    model = predictions.model
    actual = predictions.probabilities[:, -expected.shape[1] :]  # A binary model may give only the second class.
    magnitude = np.abs(actual) + model.transform.minus_one if model.transform.link == "exp" else 1
    tolerance = compute_tolerance(model, reference) * magnitude + reference.extra_tolerance
    for row in np.flatnonzero(~np.isclose(expected, actual, rtol=0, atol=tolerance).all(axis=1)):
        yield int(row), f"it gives {actual[row].tolist()}, not {expected[row].tolist()}"


def compute_tolerance(model: Ensemble, reference: ReferencePredictor) -> float:
    """Return a bound on the rounding error of the library's summation of leaf values."""
    max_magnitude = (model.max_abs_score + abs(model.transform.offset)) / model.transform.scale + (
        1 if model.transform.uses_exp else 0
    )
    return float(np.finfo(reference.float_type).eps) * (len(model.trees) + 8) * max_magnitude
