"""Tables in a SQL engine: resolution of their names and column types, and opening them as data sources."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from treegen.codegen.escaping import escape_table_name
from treegen.codegen.sql import identifiers
from treegen.codegen.sql.dialects import SqlDialect, get_dialect
from treegen.codegen.sql.identifiers import fold_identifier, quote_table, split_qualified_name
from treegen.data.io.directories import reject_versioned_table
from treegen.data.io.reader import read_files
from treegen.data.table import Table
from treegen.database.engines.base import Engine, EngineError
from treegen.database.engines.embedded import DuckDBEngine
from treegen.database.engines.factory import connect_engine
from treegen.database.engines.servers import wrap_spark_session
from treegen.errors import DataError, OptionError, build_not_found_error, format_names
from treegen.model.ensemble import Ensemble
from treegen.options import EmitOptions, ReadOptions
from treegen.utils.paths import is_glob_pattern, list_input_files

_MAX_DIRECT_READ_BYTES = 100_000_000
_DUCKDB_SUFFIXES = (".csv", ".tsv", ".parquet", ".csv.gz", ".tsv.gz", ".csv.zst", ".jsonl", ".ndjson")


def resolve_table_name(engine: Engine, table: str) -> str:
    """Return `table`, or its case-folded name if no such table exists. The result is still in --table syntax."""
    dialect = engine.dialect
    if quote_table(dialect, table) == quote_table(dialect, table, fold=True):
        return table
    try:
        engine.run_query(f"SELECT * FROM {quote_table(dialect, table)} LIMIT 0")
    except EngineError:
        parts = split_qualified_name(table)
        return ".".join(_quote_identifier(text) if quoted else fold_identifier(dialect, text) for text, quoted in parts)
    return table


def resolve_table_options(
    model: Ensemble, db: str, dialect: str | None, options: EmitOptions
) -> tuple[str, EmitOptions]:
    """Return the dialect of `db`, and `options` with the actual names and column types of its table."""
    with connect_engine(db) as engine:
        if dialect and get_dialect(dialect) is not engine.dialect:
            raise OptionError(f"--db names a {engine.dialect.name} database, but --dialect is {dialect}.")
        table = resolve_table_name(engine, options.table or options.dbt or model.metadata.table)
        types = engine.query_column_types(quote_table(engine.dialect, table))

    column_map = dict(options.column_map or {})
    columns = {f.name: _resolve_column(column_map.get(f.name, f.name), list(types), engine) for f in model.inputs}
    column_types = {name: types[column] for name, column in columns.items()} | dict(options.column_types or {})
    options = replace(
        options, column_map=column_map | columns, column_types=column_types, fold_names=False, guards=True
    )
    if options.expression or options.function or options.dbt:  # None of these names the table.
        options = replace(options, table=None)
    else:
        options = replace(options, table=".".join(_quote_identifier(part.text) for part in split_qualified_name(table)))
    if not options.expression:
        _reject_shadowed_columns(model, engine.dialect, options, list(types))
    return engine.dialect.name, options


def _resolve_column(name: str, columns: list[str], engine: Engine) -> str:
    for candidate in (name, fold_identifier(engine.dialect, name)):
        if candidate in columns:
            return candidate
    matches = [column for column in columns if column.casefold() == name.casefold()]
    if len(matches) > 1:
        raise OptionError(f"Column {name!r} could be any of {format_names(matches)}. Choose one with --column-map.")
    if not matches:
        raise DataError(f"{build_not_found_error('column', name, columns)} --column-map maps an input to a column.")
    return matches[0]


def _reject_shadowed_columns(model: Ensemble, dialect: SqlDialect, options: EmitOptions, columns: list[str]) -> None:
    outputs = identifiers.build_sql_outputs(model, dialect, options)
    names = {name.casefold() for name in (*outputs.names, *identifiers.build_reason_columns(model, dialect, options))}
    for column in columns:
        if column.casefold() in names:
            remedy = "Score a view that renames it or leaves it out"
            if column.casefold() == outputs.prediction.casefold():
                remedy += ", or rename the output with --column"
            raise DataError(f"The table already has a column {column!r}, which is the name of an output. {remedy}.")


def _quote_identifier(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


class Relation:
    def __init__(self, engine: Engine, name: str, sql: str | None = None, csv_pattern: str | None = None) -> None:
        self.engine = engine
        self.name = name  # In --table syntax.
        self.sql = sql or quote_table(engine.dialect, name)
        self.csv_pattern = csv_pattern  # Set only if the relation reads CSV files.

    @cached_property
    def columns(self) -> dict[str, str]:
        """The SQL expression that reads each column, by name."""
        return self.engine.build_column_expressions(self.sql)

    @cached_property
    def n_rows(self) -> int:
        return int(self.engine.run_query(f"SELECT COUNT(*) AS n FROM {self.sql}")["n"][0])

    @property
    def fits_in_memory(self) -> bool:
        """Whether the cell count is within the engine's limit, which is fixed, so RAM never changes a model."""
        return self.n_rows * len(self.columns) <= self.engine.max_fetch_cells

    def fetch_table(self, options: ReadOptions) -> Table:
        if self.csv_pattern:
            return read_files(list_input_files(self.csv_pattern), options)
        options.reject_file_options("a database")
        return self.fetch_rows(None)

    def fetch_rows(self, max_rows: int | None) -> Table:
        limit = "" if max_rows is None else f" LIMIT {max_rows}"
        select_list = ", ".join(f"{sql} AS treegen_{index}" for index, sql in enumerate(self.columns.values()))
        table = self.engine.fetch_table(f"SELECT {select_list} FROM {self.sql}{limit}")
        return replace(table, names=tuple(self.columns), raw_names=tuple(self.columns))


def is_spark_frame(data: object) -> bool:
    return type(data).__module__.startswith("pyspark.sql") and hasattr(data, "sparkSession")


def _has_duckdb_suffix(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(_DUCKDB_SUFFIXES)


def _is_large_file_pattern(data: object) -> bool:
    """Return whether `data` is a glob of files that DuckDB can read and that may not fit in memory."""
    if not (isinstance(data, str | os.PathLike) and is_glob_pattern(data) and _has_duckdb_suffix(data)):
        return False
    return sum(map(os.path.getsize, list_input_files(data))) > _MAX_DIRECT_READ_BYTES


@contextmanager
def open_relation(data: Any, db: str | None, table: str | None, *, force_pushdown: bool) -> Iterator[Relation | None]:
    """Yield the relation for `data` or for `table` in `db`, or None if treegen reads `data` without an engine."""
    if (db is None) == (data is None) or (db and not table):
        raise OptionError("Pass either a table to read, or --db URL with --table NAME.")
    if db and table:
        with connect_engine(db) as engine:
            if engine.dialect.name == "duckdb" and _has_duckdb_suffix(table):
                yield _build_file_relation(engine, table)
            else:
                yield Relation(engine, resolve_table_name(engine, table))
    elif is_spark_frame(data):
        view = f"treegen_{secrets.token_hex(6)}"
        # Dropping a view evicts its plan from the cache. The filter makes that plan differ from the user's frame.
        data.where("TRUE").createTempView(view)
        try:
            yield Relation(wrap_spark_session(data.sparkSession), "data", view)
        finally:
            data.sparkSession.catalog.dropTempView(view)
    elif _is_large_file_pattern(data) or (force_pushdown and isinstance(data, str | os.PathLike)):
        if not _has_duckdb_suffix(data):
            raise OptionError(f"Files are pushed down to DuckDB, so {data} must end in .csv or .parquet.")
        with DuckDBEngine(sandboxed=False) as engine:
            yield _build_file_relation(engine, os.fspath(data))
    elif force_pushdown:
        raise OptionError("--pushdown=always requires a database, a Spark DataFrame, or CSV and Parquet files.")
    else:
        yield None


def _build_file_relation(engine: Engine, pattern: str) -> Relation:
    if is_glob_pattern(pattern):
        reject_versioned_table(pattern, list_input_files(pattern))
    if not re.search(r"(?i)\.[ct]sv(\.\w+)?$", pattern):
        return Relation(engine, escape_table_name(pattern))
    # By default, DuckDB would parse yes and no as booleans, and guess the order of day and month.
    types = "auto_type_candidates = ['BIGINT', 'DOUBLE', 'VARCHAR']"
    sql = f"(SELECT * FROM read_csv({engine.dialect.quote_string(pattern)}, header = true, {types}))"
    return Relation(engine, escape_table_name(pattern), sql, pattern)
