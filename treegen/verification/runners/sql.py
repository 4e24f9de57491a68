"""Execution of unmodified generated SQL on test rows."""

import math
from typing import Any

from treegen.codegen.escaping import reserve_unique_name
from treegen.codegen.render import GeneratedArtifact
from treegen.codegen.sql.dialects import SqlDialect, get_dialect
from treegen.codegen.sql.identifiers import build_reason_columns, build_sql_outputs, resolve_source_columns
from treegen.codegen.sql.inputs import SourceColumn, find_boolean_categories, get_typed_cast
from treegen.codegen.sql.query import get_probability_class
from treegen.data.encoding import DriftCounter
from treegen.database.engines.base import ColumnValues, Engine
from treegen.errors import TreegenError
from treegen.model.conditions import decode_value
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Feature
from treegen.model.values import to_text
from treegen.verification.batches import ArtifactOutputs, ArtifactRunError, TestBatch, predict_columns
from treegen.verification.reference_reasons import compute_expected_reasons
from treegen.verification.sql_rewriting import replace_source_table

MAX_SAMPLE_ROWS = 10_000


class FixtureTable:
    """A test batch as the table that an artifact expects, with its column names and any declared column types."""

    def __init__(self, model: Ensemble, artifact: GeneratedArtifact, dialect: SqlDialect, batch: TestBatch) -> None:
        self._dialect = dialect
        self._casts: dict[str, str] = {}
        self.columns: ColumnValues = {}
        text, double, _, boolean = dialect.type_names
        casts = {"text": text, "number": double, "integer": double, "boolean": boolean, "timestamp": "TIMESTAMP"}
        sources = _resolve_input_sources(model, artifact, dialect)
        for index, feature in zip(model.input_indices, model.inputs, strict=True):
            source = sources[feature.name]
            values = batch.columns[feature.name]
            if get_typed_cast(dialect, feature, source.type):
                self._casts[source.column] = casts[source.type]
                encoded = batch.expected.columns[index].tolist()
                values = [
                    _convert_to_column_type(source.type, feature, *cell) for cell in zip(values, encoded, strict=True)
                ]
            self.columns[source.column] = values

    def add_column(self, name: str, values: list[Any], output_names: list[str]) -> str:
        """Add a column and return its name: `name`, or a unique variant if a column or output already has it."""
        name = reserve_unique_name(name, {taken.casefold() for taken in (*self.columns, *output_names)})
        self.columns[name] = values
        return name

    def apply_casts(self, rows: str) -> str:
        """Return the table expression `rows`, whose alias is t, with its columns cast to their declared types."""
        if not self._casts:
            return rows
        select_list = []
        for column in self.columns:
            name = self._dialect.quote_identifier(column)
            value = f"CAST(t.{name} AS {self._casts[column]})" if column in self._casts else f"t.{name}"
            select_list.append(f"{value} AS {name}")
        return f"(SELECT {', '.join(select_list)} FROM {rows}) AS t"


def _convert_to_column_type(column_type: str, feature: Feature, value: Any, encoded: float) -> Any:
    """Return what a column of `column_type` would store for `value`, which the model encodes as `encoded`."""
    if column_type == "text":
        return to_text(value)
    if feature.value_type == "number" and isinstance(value, float):
        return None if math.isnan(value) and column_type == "integer" else value
    return decode_value(feature, encoded)


def run_query(engine: Engine, model: Ensemble, artifact: GeneratedArtifact, batch: TestBatch) -> ArtifactOutputs:
    output_names = list_output_columns(model, artifact)
    n_rows = len(batch)
    table = FixtureTable(model, artifact, engine.dialect, batch)
    row_id = table.add_column("treegen_row", list(range(n_rows)), output_names)
    results: ColumnValues = {name: [] for name in (row_id, *output_names)}
    projections = {name: engine.dialect.quote_identifier(name) for name in results}
    for rows in engine.stage_rows(table.columns):
        chunk = _select_from_artifact(engine, artifact, table.apply_casts(rows), projections, output_names[0])
        for name, values in chunk.items():
            results[name] += values
    if sorted(results[row_id]) != list(range(n_rows)):
        raise ArtifactRunError(f"The query returned {len(results[row_id]):,} rows for {n_rows:,}, or duplicate rows.")
    order = sorted(range(n_rows), key=results[row_id].__getitem__)
    results = {name: [values[row] for row in order] for name, values in results.items()}
    _check_reasons(results, model, artifact, batch)
    return _collect_outputs(results, model, artifact)


def run_on_table(
    engine: Engine, model: Ensemble, artifact: GeneratedArtifact, table: str
) -> tuple[TestBatch, ArtifactOutputs]:
    """Score a sample of the user's `table`, so that the query runs on the real column types."""
    quote = engine.dialect.quote_identifier
    expressions = engine.build_column_expressions(table)
    output_names = list_output_columns(model, artifact)
    sources = _resolve_input_sources(model, artifact, engine.dialect)
    names = {name: _resolve_column_name(engine.dialect, source, list(expressions)) for name, source in sources.items()}
    _check_column_types(engine, table, {names[name]: source.type for name, source in sources.items()})
    select_list = ", ".join(f"s.{quote(column)} AS {quote(column)}" for column in names.values()) or "1 AS one"
    rows = f"(SELECT {select_list} FROM {table} AS s LIMIT {MAX_SAMPLE_ROWS}) AS t"
    projections = {name: quote(name) for name in output_names} | {
        name: expressions[column] for name, column in names.items()
    }
    results = _select_from_artifact(engine, artifact, rows, projections, output_names[0])

    columns = {name: results[name] for name in names}
    for feature in model.inputs:
        # The SQL maps booleans to these category labels.
        if engine.dialect.boolean_to_category and (labels := find_boolean_categories(feature)):
            columns[feature.name] = [labels[v] if isinstance(v, bool) else v for v in columns[feature.name]]
    n_rows = len(results[output_names[0]])
    drift = DriftCounter()
    expected = predict_columns(model, columns, n_rows, drift)
    drift.log_warnings()
    for name, n_unseen in drift.unseen_counts.items():
        if n_unseen + drift.missing_counts[name] == n_rows:
            raise ArtifactRunError(f"No value of {name!r} in the table is a known category. Was it loaded as text?")
    batch = TestBatch(columns, expected, name="table row")
    _check_reasons(results, model, artifact, batch)
    return batch, _collect_outputs(results, model, artifact)


def compute_reason_columns(model: Ensemble, artifact: GeneratedArtifact, batch: TestBatch) -> ColumnValues:
    if not artifact.options.reasons:
        return {}
    reasons = compute_expected_reasons(batch.expected, artifact.options.reasons)
    names = build_reason_columns(model, get_dialect(artifact.dialect), artifact.options)
    return dict(zip(names, reasons.T.tolist(), strict=True))


def _check_reasons(results: ColumnValues, model: Ensemble, artifact: GeneratedArtifact, batch: TestBatch) -> None:
    for name, reasons in compute_reason_columns(model, artifact, batch).items():
        for row, (actual, reason) in enumerate(zip(results[name], reasons, strict=True)):
            if actual != reason:
                inputs = {column: values[row] for column, values in batch.columns.items()}
                message = f"the model's {name} is {reason!r}, but this says {actual!r}"
                raise ArtifactRunError(f"{batch.format_location(row)}: {inputs}: {message}")


def _resolve_input_sources(
    model: Ensemble, artifact: GeneratedArtifact, dialect: SqlDialect
) -> dict[str, SourceColumn]:
    try:
        return resolve_source_columns(model, dialect, artifact.options)
    except TreegenError as error:
        raise ArtifactRunError(str(error)) from None


def _resolve_column_name(dialect: SqlDialect, source: SourceColumn, columns: list[str]) -> str:
    """Return the one of `columns` that the engine binds `source` to."""
    for name in (source.column, source.fallback):
        if name in columns:
            return name
    for column in columns:
        if column.casefold() == source.column.casefold():
            if dialect.case_insensitive_names:
                return column
            raise ArtifactRunError(f"The table has no column {source.column!r}, only {column!r}. Use --column-map.")
    raise ArtifactRunError(f"The table has no column {source.column!r}.")


def _check_column_types(engine: Engine, table: str, expected_types: dict[str, str]) -> None:
    """Raise if a column of `table` lacks its expected type, because a sample could still pass by chance."""
    if not engine.type_patterns or set(expected_types.values()) <= {"any"}:
        return
    actual_types = engine.query_column_types(table)
    for column, column_type in expected_types.items():
        is_compatible = actual_types[column] == "integer" and column_type in ("number", "boolean")
        if column_type not in ("any", actual_types[column]) and not is_compatible:
            raise ArtifactRunError(
                f"The SQL needs the type {column_type} for {column!r}, and the table's column has another. "
                "Emit it with --db, or with --guards."
            )


def _select_from_artifact(
    engine: Engine, artifact: GeneratedArtifact, rows: str, expressions: dict[str, str], output: str
) -> ColumnValues:
    select_list = ", ".join(f"{expression} AS treegen_{index}" for index, expression in enumerate(expressions.values()))
    query = replace_source_table(artifact, rows, engine.dialect.quote_identifier(output))
    results = engine.run_query(f"SELECT {select_list} FROM (\n{query}\n) AS scored")
    return dict(zip(expressions, results.values(), strict=True))


def list_output_columns(model: Ensemble, artifact: GeneratedArtifact) -> list[str]:
    """Return the names of the columns that `artifact` outputs. A bare expression has exactly one."""
    outputs = build_sql_outputs(model, get_dialect(artifact.dialect), artifact.options)
    if not artifact.options.expression:
        return [*outputs.names, *build_reason_columns(model, get_dialect(artifact.dialect), artifact.options)]
    if artifact.options.score:
        return [outputs.scores[model.scorer.event_score_index]]
    if outputs.probabilities:
        return [outputs.probabilities[get_probability_class(model)]]
    return [outputs.rule or outputs.prediction]


def _collect_outputs(results: ColumnValues, model: Ensemble, artifact: GeneratedArtifact) -> ArtifactOutputs:
    outputs = build_sql_outputs(model, get_dialect(artifact.dialect), artifact.options)

    def zip_columns(names: list[str]) -> list[Any] | None:
        columns = [results[name] for name in names if name in results]
        return list(zip(*columns, strict=True)) if columns else None

    class_index = get_probability_class(model) if artifact.options.expression and outputs.probabilities else None
    rules = results.get(outputs.rule) if outputs.rule else None
    scores = zip_columns(outputs.scores)
    probabilities = zip_columns(outputs.probabilities)
    texts = results.get(outputs.reason) if outputs.reason else None
    score_index = model.scorer.event_score_index if artifact.options.score else None
    predictions = results.get(outputs.prediction)
    return ArtifactOutputs(predictions, rules, scores, probabilities, class_index, texts, score_index)
