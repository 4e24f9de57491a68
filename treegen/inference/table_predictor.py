"""Prediction for whole tables, in memory or streamed from a file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from treegen.codegen.outputs import build_output_columns, build_reason_names
from treegen.data.arrow_arrays import to_arrow
from treegen.data.encoding import DriftCounter, encode_inputs
from treegen.data.io.reader import is_path, read_batches, read_table
from treegen.data.io.writer import OutputBatch
from treegen.data.table import Table
from treegen.errors import DataError
from treegen.inference.predictor import Predictions, compute_reasons
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import escape_formula
from treegen.model.structure import Array
from treegen.options import EmitOptions, ReadOptions
from treegen.utils.logging import collect_warnings, log_warning, report_progress
from treegen.utils.output import StrPath


def read_model_table(model: Ensemble, data: Any, read_options: ReadOptions) -> Table:
    """Read `data` as a table with the column names that `model` expects."""
    return _assign_column_names(model, read_table(data, read_options), read_options)


def iter_model_batches(model: Ensemble, data: Any, read_options: ReadOptions) -> Iterator[Table]:
    for table in read_batches(data, read_options) if is_path(data) else [read_table(data, read_options)]:
        yield _assign_column_names(model, table, read_options)


def _assign_column_names(model: Ensemble, table: Table, read_options: ReadOptions) -> Table:
    """Name the columns of an unnamed `table`, which is valid only if `model` was trained on such a table."""
    columns = model.metadata.columns
    has_header = read_options.header or read_options.names
    is_unnamed = table.is_positional or (table.normalizer is not None and not has_header)
    has_integer_names = bool(table.raw_names) and not any(isinstance(name, str) for name in table.raw_names)
    if not (is_unnamed or (has_integer_names and "x0" in columns)):
        return table
    default_names = [name for name in columns if re.fullmatch(r"x\d+", name)]
    for names in (default_names, [name for name in default_names if name != model.scorer.schema.target]):
        if len(names) == len(table.names):
            return replace(table, names=tuple(names))
    raise DataError(
        f"Columns are matched by name, and the table's {len(table.names)} unnamed columns cannot be matched to the "
        "model's. Pass a table with named columns, or use --names."
    )


def predict_table(model: Ensemble, table: Table, drift: DriftCounter | None = None) -> Predictions:
    if not (table.n_rows or table.names):
        return Predictions(model, {index: np.zeros(0) for index in model.input_indices}, 0)
    columns = encode_inputs(model.schema, model.input_indices, table)
    if drift:
        drift.add_batch(model.schema, table, columns)
    return Predictions(model, columns, table.n_rows)


def iter_scored_batches(
    model: Ensemble, path: StrPath, read_options: ReadOptions, options: EmitOptions, *, escape_formulas: bool
) -> Iterator[OutputBatch]:
    """Yield batches of the file's columns, unchanged, followed by the outputs. Memory use is constant."""
    drift = DriftCounter()
    n_rows = 0
    with collect_warnings():
        labels = _build_label_array(model, escape_formulas=escape_formulas)
        for table in iter_model_batches(model, path, read_options):
            n_rows += table.n_rows
            report_progress("Predicting", n_rows)
            outputs = build_output_columns(model, table.names, options)
            predictions = predict_table(model, table, drift)
            columns = [_build_prediction_column(predictions, labels, as_text=escape_formulas)]
            if outputs.rule:
                columns.append(pa.array(predictions.rule_numbers))
            if outputs.reason:
                columns.append(_build_text_column(predictions.reason_texts, escape_formulas))
            if outputs.scores:
                columns += map(
                    pa.array, predictions.scores.astype(np.int64 if model.scorer.has_integer_scores else float).T
                )
            if outputs.probabilities:
                columns += map(pa.array, predictions.probabilities.T)
            names = [*outputs.names, *build_reason_names(options.reasons, [*table.names, *outputs.names])]
            if options.reasons:
                reasons = compute_reasons(predictions, options.reasons)
                columns += [_build_text_column(texts, escape_formulas) for texts in reasons.T]
            inputs = [to_arrow(table.fetch_column(index)) for index in range(len(table.names))]
            yield [*table.raw_names, *names], [*inputs, *columns]
        drift.log_warnings()


def _build_text_column(texts: Array, escape_formulas: bool) -> Any:
    encoded = pa.array(texts, pa.string()).dictionary_encode()
    distinct = encoded.dictionary.to_pylist()
    return pa.array(map(escape_formula, distinct) if escape_formulas else distinct, pa.string()).take(encoded.indices)


def _build_label_array(model: Ensemble, *, escape_formulas: bool) -> Any:
    classes = model.schema.classes
    if not escape_formulas:
        return pa.array(classes)
    cells = [escape_formula(label) if isinstance(label, str) else str(label) for label in classes]
    if escaped := [cell for cell, label in zip(cells, classes, strict=True) if cell != str(label)]:
        log_warning(f"A spreadsheet would run a label as a formula, so it is written with an apostrophe: {escaped[0]}")
    return pa.array(cells, pa.string())


def _build_prediction_column(predictions: Predictions, labels: Any, *, as_text: bool) -> Any:
    model = predictions.model
    if model.schema.classes:
        return labels.take(predictions.encoded_labels)
    if model.is_standalone and as_text:  # Formats each leaf's value only once.
        return pa.array(list(map(str, model.tree.predictions))).take(predictions.leaves)
    return pa.array(predictions.encoded_labels)
