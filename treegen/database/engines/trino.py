"""Trino, through its HTTP client."""

from collections.abc import Iterator
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from treegen.codegen.sql import dialects
from treegen.database.engines.base import ColumnValues, Engine

_REQUEST_TIMEOUT_SECONDS = 30


class TrinoEngine(Engine):
    dialect = dialects.TRINO
    rows_per_query = 1_000
    type_patterns = MappingProxyType(
        {"number": r"double|real|decimal\(.*\)", "integer": "(tiny|small|big)int|integer", "boolean": "boolean"}
    )

    def __init__(self, arguments: dict[str, Any]) -> None:
        import trino

        password = arguments.pop("password")
        auth = trino.auth.BasicAuthentication(arguments["user"], password) if password else None
        self.connection = trino.dbapi.connect(**arguments, auth=auth, request_timeout=_REQUEST_TIMEOUT_SECONDS)
        self._cursor = self.connection.cursor()
        self.version = f"Trino {self._execute_sql('SELECT version()')[1][0][0]}"

    def _execute_sql(self, sql: str) -> tuple[list[str], list[Any]]:
        rows = self._cursor.execute(sql).fetchall()
        return [column.name for column in self._cursor.description], rows

    def _reset_connection(self) -> None:
        with suppress(Exception):
            self._cursor.cancel()

    def stage_rows(self, columns: ColumnValues) -> Iterator[str]:
        for rows in super().stage_rows(columns):  # The filter keeps the planner from copying the query into each row.
            yield f"(SELECT * FROM {rows} WHERE rand() < 2) AS t"

    def _query_declared_types(self, table: str) -> dict[str, str]:
        self.run_query(f"SELECT * FROM {table} LIMIT 0")
        return {column.name: column.type_code for column in self._cursor.description}

    def build_column_expressions(self, table: str) -> dict[str, str]:
        # The client rounds a real to its shortest decimal, and pads a char(n).
        casts = {"real": "CAST({} AS DOUBLE)", "char": "rtrim(CAST({} AS VARCHAR), ' ')", "uuid": "CAST({} AS VARCHAR)"}
        return {
            name: casts.get(dtype.partition("(")[0], "{}").format(self.dialect.quote_identifier(name))
            for name, dtype in self._query_declared_types(table).items()
        }

    def find_numeric_columns(self, table: str) -> set[str]:
        return {name for name, dtype in self.query_column_types(table).items() if dtype in ("number", "integer")}

    def close(self) -> None:
        self.connection.close()
