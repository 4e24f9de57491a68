"""Schema inference for a table in a database, run on the value counts of each column."""

from dataclasses import replace

import numpy as np

from treegen.data.arrow_arrays import ColumnArray
from treegen.data.parsing.normalizer import ValueNormalizer
from treegen.data.preparation import build_schema, infer_features, resolve_column_roles
from treegen.data.screening import is_id_name
from treegen.data.table import make_table, to_column
from treegen.data.target import EncodedTarget, infer_target, make_target_feature
from treegen.data.type_inference import InferredColumn
from treegen.database.engines.base import EngineError
from treegen.database.relation import Relation
from treegen.errors import DataError
from treegen.model.schema import Schema
from treegen.options import TrainOptions
from treegen.utils.logging import collect_warnings, report_progress

_INFERENCE_ROWS = 200_000
_MAX_DISTINCT_VALUES = 2_000


def infer_relation_schema(relation: Relation, target: str, options: TrainOptions) -> tuple[Schema, str | None]:
    """Return the schema, whose category lists are still incomplete, and the name of the weight column."""
    names = list(relation.columns)
    numeric = relation.engine.find_numeric_columns(relation.sql)
    cache: dict[int, ColumnArray] = {}

    def fetch_column_sample(index: int) -> ColumnArray:
        name = names[index]
        if index not in cache:
            report_progress("Looking at the columns", index, len(names))
            is_numeric = name in numeric and not is_id_name(name) and not options.kind
            if is_numeric:
                cache[index] = np.array([0.5, 1.5])
            else:
                cache[index] = _sample_column_values(relation, name, _INFERENCE_ROWS)
        return cache[index]

    # For CSV files, the normalizer runs only to detect columns that it would rewrite.
    normalizer = ValueNormalizer(options) if relation.csv_pattern else None
    table = make_table(names, relation.n_rows, fetch_column_sample)
    table = replace(table, locate_row=_format_unknown_location, normalizer=normalizer)
    roles = resolve_column_roles(table, target, options)
    target_index = roles.target

    def sample_target(max_rows: int | None) -> EncodedTarget:
        column = _sample_column_values(relation, names[target_index], max_rows)
        if not len(column):
            raise DataError(f"No row has a value for {names[target_index]!r}.")
        return infer_target(replace(table, n_rows=len(column), fetch_column=lambda _: column), target_index, options)

    with collect_warnings() as warnings:
        encoded = sample_target(_INFERENCE_ROWS)
        if encoded.classes and relation.n_rows > _INFERENCE_ROWS:  # A sorted table's first rows may lack a class.
            encoded = sample_target(None)
        # The first rows cannot show that a column is constant or empty.
        inferred = infer_features(table, roles, options, is_sample=True)
        rewritten = list(normalizer.rewritten_columns if normalizer else ())
        rewritten += [column.feature.name for column in inferred if column.feature.aliases]
        if rewritten:
            warnings.clear()
            raise DataError(
                f"Column {rewritten[0]!r} needs normalization, which pushed-down training does not do. Clean it, "
                "--ignore it, pass --keep-spellings if it holds categories, or pass --pushdown never."
            )
    if not inferred:
        raise DataError("There is no column to learn from.")
    target_column = InferredColumn(make_target_feature(Schema((), target, encoded.classes)), encoded.y, encoded.markers)
    schema = build_schema([*inferred, target_column], names[target_index], encoded.classes)
    schema = replace(schema, features=tuple(column.feature for column in inferred))
    return schema, None if roles.weight is None else names[roles.weight]


def _sample_column_values(relation: Relation, name: str, max_rows: int | None) -> ColumnArray:
    """Return the most frequent values of column `name`, repeated in proportion to their counts."""
    rows = f"SELECT {relation.columns[name]} AS v FROM {relation.sql}"
    if max_rows:
        rows += f" WHERE {relation.engine.dialect.quote_identifier(name)} IS NOT NULL LIMIT {max_rows}"
    try:
        value_counts = relation.engine.fetch_table(
            f"SELECT v, COUNT(*) AS n FROM ({rows}) AS s GROUP BY v ORDER BY n DESC, v LIMIT {_MAX_DISTINCT_VALUES}"
        )
    except EngineError:
        _ = relation.engine.run_query("SELECT 1")  # Raises if the connection has failed.
        return to_column([[]])  # A type that cannot be grouped, such as JSON.
    counts = np.asarray(value_counts.fetch_column(1), float)
    repeats = np.ceil(counts * min(1, _INFERENCE_ROWS / max(counts.sum(), 1))).astype(int)
    return value_counts.take(np.arange(value_counts.n_rows).repeat(repeats)).fetch_column(0)


def _format_unknown_location(row: int) -> str:
    return "in some row"
