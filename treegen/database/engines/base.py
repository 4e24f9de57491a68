"""The interface to a SQL engine. No operation modifies the user's data."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import pyarrow as pa

from treegen.codegen.sql.dialects import SqlDialect
from treegen.codegen.sql.values import format_inline_table
from treegen.data.table import Table, to_table
from treegen.errors import TreegenError

ColumnValues = dict[str, list[Any]]


class EngineError(TreegenError):
    """The engine rejected a query, or the connection to it failed."""


class Engine:
    dialect: SqlDialect
    version: str
    secrets: tuple[str, ...] = ()
    rows_per_query = 2_000
    max_fetch_cells = 20_000_000  # A table up to this size is trained on in memory.
    type_patterns: Mapping[str, str] = {}  # A regex of native type names for each of sql.inputs.COLUMN_TYPES.

    def _execute_sql(self, sql: str) -> tuple[list[str], list[Any]]:
        """Return the column names and the rows of the result of `sql`."""
        raise NotImplementedError

    def _reset_connection(self) -> None:
        """Make the connection usable again after an error, and cancel any running query."""

    def close(self) -> None:
        pass

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except TreegenError:
            raise
        except Exception as error:  # The drivers share no base class.
            self._reset_connection()
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise EngineError(f"{self.dialect.name}: {format_redacted_error(error, self.secrets)}") from None
        except KeyboardInterrupt:
            self._reset_connection()
            raise

    def run_query(self, sql: str) -> ColumnValues:
        with self.wrap_errors():
            names, rows = self._execute_sql(sql)
        columns = zip(*rows, strict=True) if rows else [()] * len(names)
        return {name: list(column) for name, column in zip(names, columns, strict=True)}

    def fetch_table(self, sql: str) -> Table:
        return to_table(self.run_query(sql))

    def stage_rows(self, columns: ColumnValues) -> Iterator[str]:
        """Yield the rows of `columns` in one or more batches, each as a FROM item with the alias `t`."""
        for start in range(0, len(next(iter(columns.values()))), self.rows_per_query):
            batch = {name: values[start : start + self.rows_per_query] for name, values in columns.items()}
            yield format_inline_table(self.dialect, batch, "t")

    def build_column_expressions(self, table: str) -> dict[str, str]:
        """Return, for each column of `table`, an expression whose values pass through the driver unchanged."""
        return {name: self.dialect.quote_identifier(name) for name in self.run_query(f"SELECT * FROM {table} LIMIT 0")}

    def query_column_types(self, table: str) -> dict[str, str]:
        """Return the type of each column of `table`, as one of `sql.inputs.COLUMN_TYPES`."""
        types = {}
        for name, declared in self._query_declared_types(table).items():
            matches = (kind for kind, pattern in self.type_patterns.items() if re.fullmatch(pattern, declared))
            types[name] = next(matches, "any")
        return types

    def _query_declared_types(self, table: str) -> dict[str, str]:
        """Return each column's native type name. It is empty for SQLite, whose columns are dynamically typed."""
        return dict.fromkeys(self.build_column_expressions(table), "")

    def _run_describe(self, statement: str) -> dict[str, str]:
        names, types, *_ = self.run_query(statement).values()
        return dict(zip(names, types, strict=True))

    def find_numeric_columns(self, table: str) -> set[str]:
        """Return the columns of `table` that have a numeric type."""
        empty = self.fetch_table(f"SELECT * FROM {table} LIMIT 0")
        types = {name: getattr(empty.fetch_column(index), "type", pa.null()) for index, name in enumerate(empty.names)}
        predicates = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        return {name for name, dtype in types.items() if any(predicate(dtype) for predicate in predicates)}

    @contextmanager
    def materialize_query(self, sql: str) -> Iterator[str]:
        """Yield a FROM item for reading the result of `sql` repeatedly. Engines that can cache it override this."""
        yield f"({sql} OFFSET 0) AS binned"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def format_redacted_error(error: BaseException, secrets: tuple[str, ...]) -> str:
    text = str(error)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return next((line.strip()[:400] for line in text.splitlines() if line.strip()), type(error).__name__)
