"""In-process engines: SQLite, DuckDB and ClickHouse's chdb."""

import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pyarrow as pa

from treegen.codegen.sql import dialects
from treegen.data.table import Table, to_table
from treegen.database.engines.base import ColumnValues, Engine
from treegen.jit.threads import get_thread_count

QUERY_TIMEOUT_SECONDS = 600  # For sandboxed engines only. The query in an edited file may never terminate.
_STAGING_TABLE = "treegen_rows"


class _InterruptibleEngine(Engine):
    connection: Any
    sandboxed: bool

    @contextmanager
    def _apply_timeout(self) -> Iterator[None]:
        timer = threading.Timer(QUERY_TIMEOUT_SECONDS, self.connection.interrupt)
        if self.sandboxed:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _execute_sql(self, sql: str) -> tuple[list[str], list[Any]]:
        with self._apply_timeout():
            cursor = self.connection.execute(sql)
            return [column[0] for column in cursor.description], cursor.fetchall()

    def _reset_connection(self) -> None:
        self.connection.interrupt()

    def close(self) -> None:
        self.connection.close()


class SQLiteEngine(_InterruptibleEngine):
    dialect = dialects.SQLITE
    version = f"SQLite {sqlite3.sqlite_version}"

    def __init__(self, path: Path | None = None) -> None:
        self.sandboxed = path is None
        self.connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro" if path else ":memory:", uri=True)

    def stage_rows(self, columns: ColumnValues) -> Iterator[str]:
        names = ", ".join(map(self.dialect.quote_identifier, columns))
        placeholders = ", ".join("?" * len(columns))
        rows = zip(*columns.values(), strict=True)
        with self.wrap_errors():  # A temporary table is stored outside the database file.
            self.connection.execute(f"DROP TABLE IF EXISTS temp.{_STAGING_TABLE}")
            self.connection.execute(f"CREATE TEMP TABLE {_STAGING_TABLE} ({names})")
            self.connection.executemany(f"INSERT INTO temp.{_STAGING_TABLE} VALUES ({placeholders})", rows)
        yield f"temp.{_STAGING_TABLE} AS t"


class DuckDBEngine(_InterruptibleEngine):
    dialect = dialects.DUCKDB
    max_fetch_cells = 100_000_000
    type_patterns = MappingProxyType(
        {
            "number": r"DOUBLE|FLOAT|DECIMAL\(\d+,\d+\)",
            "integer": "[A-Z]*INT(EGER)?",
            "boolean": "BOOLEAN",
            "text": "VARCHAR",
            "timestamp": "DATE|TIMESTAMP",
        }
    )

    def __init__(self, path: Path | None = None, *, sandboxed: bool = True) -> None:
        import duckdb

        self.sandboxed = sandboxed and path is None
        self.version = f"DuckDB {duckdb.__version__}"
        # Statistics propagation mishandles NaNs, which a Parquet writer may omit from the minimum and maximum.
        config: Any = {"disabled_optimizers": "statistics_propagation", "enable_external_access": not self.sandboxed}
        # Above `memory_limit`, DuckDB spills to this directory rather than next to the user's file.
        self._spill_directory = tempfile.TemporaryDirectory(prefix="treegen-")
        if not self.sandboxed:
            config["temp_directory"] = self._spill_directory.name
            config["memory_limit"] = f"{max(1000, 400 * get_thread_count())}MB"
        self.connection = duckdb.connect(path or ":memory:", read_only=path is not None, config=config)
        self.connection.execute("SET enable_progress_bar = false")

    def fetch_table(self, sql: str) -> Table:
        with self.wrap_errors():
            rows = pa.table(self.connection.sql(sql))
            for index, column in enumerate(rows.schema):
                if column.type == pa.month_day_nano_interval():
                    rows = rows.set_column(index, column.name, self._cast_to_duration(rows.column(index)))
            return to_table(rows)

    def _query_declared_types(self, table: str) -> dict[str, str]:
        return self._run_describe(f"DESCRIBE SELECT * FROM {table}")

    def _cast_to_duration(self, intervals: Any) -> Any:
        """Convert `intervals` in DuckDB, since Arrow cannot cast a type that stores days and seconds separately."""
        microseconds = self.connection.from_arrow(pa.table({"span": intervals})).project("epoch_us(span)")
        return pa.table(microseconds).column(0).cast(pa.duration("us"))

    @contextmanager
    def materialize_query(self, sql: str) -> Iterator[str]:
        self.run_query("SET preserve_insertion_order = false")
        self.run_query(f"CREATE OR REPLACE TEMP TABLE treegen_binned AS {sql}")  # Not in the database file.
        yield "treegen_binned"

    def close(self) -> None:
        super().close()
        self._spill_directory.cleanup()

    def stage_rows(self, columns: ColumnValues) -> Iterator[str]:
        arrays = [
            pa.array(values, None if any(v is not None for v in values) else pa.string()) for values in columns.values()
        ]
        with self.wrap_errors():
            self.connection.register(_STAGING_TABLE, pa.table(arrays, names=list(columns)))
        yield f"{_STAGING_TABLE} AS t"


class ClickHouseEngine(Engine):
    dialect = dialects.CLICKHOUSE
    type_patterns = MappingProxyType(
        {
            "number": r"(Nullable\()?(Float\d+|Decimal\(\d+, \d+\))\)?",
            "integer": r"(Nullable\()?U?Int(8|16|32|64)\)?",
            "boolean": r"(Nullable\()?Bool\)?",
        }
    )

    def __init__(self, path: Path | None = None) -> None:
        from chdb import session

        self.connection = session.Session(f"{path}?mode=ro") if path else session.Session()
        for setting in ("max_query_size", "max_ast_elements", "max_expanded_ast_elements"):
            self.connection.query(f"SET {setting} = 100000000")
        self.version = f"ClickHouse {self.run_query('SELECT version() AS v')['v'][0]}"

    def _execute_sql(self, sql: str) -> tuple[list[str], list[Any]]:
        result = pa.ipc.open_file(self.connection.query(sql, "Arrow").bytes()).read_all()
        return result.column_names, list(zip(*(column.to_pylist() for column in result.columns), strict=True))

    def _query_declared_types(self, table: str) -> dict[str, str]:
        return self._run_describe(f"DESCRIBE (SELECT * FROM {table})")

    def build_column_expressions(self, table: str) -> dict[str, str]:
        # Arrow would return these types as plain numbers.
        casts = {"Enum": "toString({})", "DateTime": "toDateTime64({}, 6)", "Date": "toDate32({})", "": "{}"}
        return {
            name: next(cast for key, cast in casts.items() if key in dtype).format(self.dialect.quote_identifier(name))
            for name, dtype in self._query_declared_types(table).items()
        }

    def close(self) -> None:
        self.connection.close()
