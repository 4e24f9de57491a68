"""Batches of test rows. Their expected outputs come from the model itself, never from a lowered program."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from treegen.data.arrow_arrays import is_text, to_numpy
from treegen.data.dictionary import DictionaryColumn
from treegen.data.encoding import DriftCounter, encode_inputs, find_feature_column, find_unseen_aliases
from treegen.data.parsing import numbers
from treegen.data.table import Table, to_table
from treegen.errors import format_names, format_plural
from treegen.inference.predictor import Predictions
from treegen.model.conditions import decode_value
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import CheckResult
from treegen.model.schema import Feature
from treegen.model.structure import Array
from treegen.model.values import InvalidValueError, format_clock, to_text
from treegen.utils.logging import log_warning
from treegen.verification.probes import ProbeRow
from treegen.verification.rule_probes import create_probe_generator

_MAX_REJECTION_EXAMPLES = 6  # Per column. An error aborts a whole query, so each example needs its own.


@dataclass(frozen=True)
class TestBatch:
    columns: dict[str, list[Any]]
    expected: Predictions
    table: Table | None = None  # The source of user-supplied rows. None for probes.
    may_raise: bool = False  # Whether an error is accepted in place of the expected prediction.
    name: str = "probe"
    is_normalized: bool = False  # Whether these are normalized copies of rows that generated code may reject.
    renamed_columns: tuple[str, ...] = ()  # The inputs whose names differ in the file's header.

    def __len__(self) -> int:
        return self.expected.n_rows

    @cached_property
    def harness_input(self) -> str:
        return format_harness_input(list(self.columns.values()), len(self))

    def format_location(self, row: int) -> str:
        return self.table.locate_row(row) if self.table else self.name

    def take(self, rows: Array) -> TestBatch:
        indices = rows.tolist()
        columns = {name: [values[row] for row in indices] for name, values in self.columns.items()}
        table = self.table and self.table.take(rows)
        return replace(self, columns=columns, expected=self.expected.take(rows), table=table)


class BatchSuite(NamedTuple):
    """Test batches, grouped by the input types that an artifact must accept to run them."""

    common: list[TestBatch]
    text_only: list[TestBatch]
    typed_only: list[TestBatch]
    unusual_text: list[TestBatch]

    def __or__(self, other: BatchSuite) -> BatchSuite:
        return BatchSuite(*(left + right for left, right in zip(self, other, strict=True)))

    def select(self, *, reads_text: bool, unusual_text: bool) -> list[TestBatch]:
        batches = self.common + (self.text_only if reads_text else self.typed_only)
        return [batch for batch in (batches + self.unusual_text if unusual_text else batches) if len(batch)]


class ArtifactOutputs(NamedTuple):
    """An artifact's outputs, with one list item per row. An output that the artifact lacks is None."""

    predictions: list[Any] | None  # A RowFailure for each row that raised.
    rules: list[Any] | None = None
    scores: list[Any] | None = None
    probabilities: list[Any] | None = None
    probability_class: int | None = None  # The class index, if `probabilities` holds only one class.
    reason_texts: list[Any] | None = None  # That of the matching rule. None or "" if it has none.
    score_index: int | None = None  # The index of the score, if `scores` holds only one.


class RowFailure(str):
    """The error message that replaces the prediction of a row on which the code raised."""


class ArtifactRunError(Exception):
    """The artifact did not run to completion."""


def predict_columns(
    model: Ensemble, columns: dict[str, list[Any]], n_rows: int, drift: DriftCounter | None = None
) -> Predictions:
    table = to_table(columns)
    encoded = encode_inputs(model.schema, model.input_indices, table) if n_rows else {}
    if drift:
        drift.add_batch(model.schema, table, encoded)
    return Predictions(model, encoded, n_rows)


def build_probe_batch(model: Ensemble, rows: list[ProbeRow]) -> TestBatch:
    if not model.is_tree:  # Several trees or rules may have the same condition, so remove duplicate rows.
        rows = list(map(list, dict.fromkeys(map(tuple, rows))))
    columns = {feature.name: [row[position] for row in rows] for position, feature in enumerate(model.inputs)}
    return TestBatch(columns, predict_columns(model, columns, len(rows)))


def build_probe_suite(model: Ensemble) -> BatchSuite:
    generator = create_probe_generator(model)
    typed_batch = build_probe_batch(model, generator.generate_typed_rows() or [[]])
    if not model.input_indices:
        return BatchSuite([typed_batch], [], [], [])
    text_batch = build_probe_batch(model, generator.generate_text_rows())
    unusual_batch = build_probe_batch(model, generator.generate_unusual_text_rows())
    return BatchSuite([typed_batch], [text_batch], [], [unusual_batch])


def build_data_suite(model: Ensemble, table: Table, expected: Predictions) -> BatchSuite:
    """Return batches of the raw cells of `table`.

    Generated code may reject a cell that only the file reader parses, such as 12%. Such rows also run normalized.
    """
    raw_columns = {}
    normalized_columns = {}
    may_reject = np.zeros(table.n_rows, bool)
    example_rows: list[int] = []
    for index in model.input_indices:
        feature = model.schema.features[index]
        column = _read_raw_column(model, feature, table)
        raw_columns[feature.name] = column.values
        normalized_columns[feature.name] = _decode_column(feature, expected.columns[index])
        if column.needs_normalization.any():
            log_warning(
                f"Generated code does not take {feature.name!r} as this table formats it in "
                f"{format_plural(column.needs_normalization.sum(), 'row')}, and raises an error. "
                "Give it plain numbers, ISO dates and empty cells for missing values.",
                example=repr(column.values[column.example_rows[0]]),
            )
        may_reject |= column.needs_normalization
        example_rows += column.example_rows
    renamed = [feature.name for feature in model.inputs if table.normalizer and feature.name not in table.raw_names]
    if renamed:
        log_warning(f"Generated code needs the exact names {format_names(renamed)}, but the file's header differs.")

    raw_batch = TestBatch(raw_columns, expected, table, renamed_columns=tuple(renamed))
    normalized_batch = replace(raw_batch, columns=normalized_columns)
    if not may_reject.any():
        return BatchSuite([], [raw_batch], [normalized_batch], [])
    rejectable = [replace(raw_batch.take(np.array([row])), may_raise=True) for row in sorted(set(example_rows))]
    accepted = raw_batch.take(np.flatnonzero(~may_reject))
    normalized_rows = replace(normalized_batch.take(np.flatnonzero(may_reject)), is_normalized=True)
    return BatchSuite([], [accepted, normalized_rows, *rejectable], [normalized_batch], [])


class _RawInputColumn(NamedTuple):
    values: list[Any]
    needs_normalization: Array  # bool (n_rows,): whether the cell is invalid until it is normalized.
    example_rows: list[int]  # Some of those rows, each with a different digit pattern.


def _read_raw_column(model: Ensemble, feature: Feature, table: Table) -> _RawInputColumn:
    column = DictionaryColumn(table, feature.name, table.fetch_column(find_feature_column(table, feature)))
    distinct = _to_harness_values(feature, column.values)
    is_rejected = np.zeros(len(distinct) + 1, bool)
    shapes = dict[str, int]()
    markers = model.schema.get_missing_markers(feature)
    for index in _find_suspect_indices(feature, column.values):
        try:
            if isinstance(distinct[index], str):
                feature.encode(distinct[index], markers)
        except InvalidValueError:
            is_rejected[index] = True
            shapes.setdefault(re.sub("[0-9]", "9", distinct[index]), index)
    # Cells that resemble a plain number come first, because they are the most likely to be misparsed.
    example_shapes = sorted(shapes, key=lambda shape: not re.fullmatch(r"-?[9.]+", shape))[:_MAX_REJECTION_EXAMPLES]
    example_rows = [int(np.argmax(column.indices == shapes[shape])) for shape in example_shapes]
    values = np.array([*distinct, None], object)[column.indices].tolist()
    return _RawInputColumn(values, is_rejected[column.indices], example_rows)


def _find_suspect_indices(feature: Feature, values: Any) -> Iterable[int]:
    """Return the indices of the `values` that code might reject. A numeric column has too many to try them all."""
    if feature.value_type == "number" and not feature.should_reject_grouped:
        return np.flatnonzero(~numbers.is_plain_number(values)).tolist() if is_text(values) else []
    return range(len(values))


def _to_harness_values(feature: Feature, values: Any) -> list[Any]:
    """Convert the Arrow array `values` to the types that harnesses and engines take: text, doubles and booleans."""
    if is_text(values) or values.type == pa.float64():
        return to_numpy(values).tolist()
    return [_to_harness_value(feature, value) for value in values.to_pylist()]


def _to_harness_value(feature: Feature, value: Any) -> Any:
    if isinstance(value, str | bool | float):
        return value
    if isinstance(value, int) and feature.value_type != "text":
        return float(value)
    return format_clock(value.total_seconds()) if hasattr(value, "total_seconds") else to_text(value)


def _decode_column(feature: Feature, encoded: Array) -> list[Any]:
    if feature.kind == "number":
        return np.where(np.isnan(encoded), None, encoded).tolist()  # type: ignore[call-overload]
    distinct, inverse = np.unique(encoded, return_inverse=True)
    return np.array([decode_value(feature, value) for value in distinct.tolist()], object)[inverse].tolist()


def check_unseen_aliases(model: Ensemble, table: Table, encoded: dict[int, Array]) -> CheckResult | None:
    """Return a failed check if `table` has category aliases that only the file reader recognizes."""
    messages = []
    is_affected = np.zeros(table.n_rows, bool)
    for index, codes in encoded.items():
        feature = model.schema.features[index]
        is_alias, aliases = find_unseen_aliases(model.schema, feature, table, codes)
        if aliases:
            is_affected |= is_alias
            messages.append(f"Column {feature.name!r}: training never saw the spelling {format_names(aliases)}.")
    if not messages:
        return None
    remedy = "Generated code takes these for new categories. Clean the data, or train on rows that include them."
    n_affected = int(is_affected.sum())
    return CheckResult("spellings", "failed", rows=table.n_rows, differing=n_affected, details=(*messages, remedy))


def format_harness_input(columns: list[list[Any]], n_rows: int) -> str:
    """Return one line of tab-separated cells per row.

    An empty cell is a missing value. Otherwise its first letter is its type: `n` for a number, `b` for a boolean, and
    `s` for text, which is hex-encoded so that it can hold any character.
    """
    if not columns or not n_rows:
        return "\n" * n_rows
    cells = [list(map(_format_harness_cell, column)) for column in columns]
    return "\n".join(map("\t".join, zip(*cells, strict=True))) + "\n"


def _format_harness_cell(value: Any) -> str:
    if isinstance(value, str):
        return "s" + value.encode().hex()
    if value is None:
        return ""
    if isinstance(value, bool):
        return f"b{value:d}"
    return "n" + repr(value).replace("nan", "NaN").replace("inf", "Infinity")
