"""Out-of-process engines: PostgreSQL, MySQL or MariaDB, and Spark."""

import secrets
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any

from treegen.codegen.sql import dialects
from treegen.data.table import Table, to_table
from treegen.database.engines.base import ColumnValues, Engine
from treegen.errors import OptionError

_CONNECT_TIMEOUT_SECONDS = 15
_CONNECT_RETRIES = 4  # About five seconds in all.
# Spark settings for aggregate queries. They affect only speed.
_SPARK_TUNING_SETTINGS = {
    "spark.sql.codegen.hugeMethodLimit": "8000",  # The JVM interprets any longer method, so Spark should split it.
    "spark.sql.codegen.aggregate.fastHashMap.capacityBit": "20",  # Deep levels have many groups.
    "spark.sql.inMemoryColumnarStorage.compressed": "false",  # Bin indices are already compact.
}
_SPARK_JOB_TAG = "treegen"  # Lets Ctrl-C cancel only treegen's Spark jobs.


class PostgresEngine(Engine):
    dialect = dialects.POSTGRES
    rows_per_query = 20_000  # A large model takes seconds to plan, so use few queries.
    type_patterns = MappingProxyType(
        {
            "number": "float[48]|numeric",
            "integer": "int[248]",
            "boolean": "bool",
            "text": "text|varchar",
            "timestamp": "date|timestamp",
        }
    )

    def __init__(self, url: str) -> None:
        import psycopg

        arguments = {"connect_timeout": _CONNECT_TIMEOUT_SECONDS} | psycopg.conninfo.conninfo_to_dict(url)
        self.connection = psycopg.connect(**arguments, prepare_threshold=None)  # Prepared statements break poolers.
        self.connection.read_only = True
        self.connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ  # All queries see one snapshot.
        self._begin_transaction()
        self.version = f"PostgreSQL {self.connection.info.parameter_status('server_version').split()[0]}"

    def _begin_transaction(self) -> None:
        self.connection.execute("SET LOCAL jit = off; SET LOCAL extra_float_digits = 3; SET LOCAL DateStyle = ISO")

    def _execute_sql(self, sql: str) -> tuple[list[str], list[Any]]:
        cursor = self.connection.execute(sql)
        return [column.name for column in cursor.description], cursor.fetchall()

    def _reset_connection(self) -> None:
        with suppress(Exception):  # The connection may be closed.
            self.connection.cancel_safe()
            self.connection.rollback()
            self._begin_transaction()

    def build_column_expressions(self, table: str) -> dict[str, str]:
        # The driver rounds a real to its shortest decimal, and pads a char(n).
        casts = {"float4": "::float8", "bpchar": "::text", "uuid": "::text"}
        types = self._query_declared_types(table)
        return {name: self.dialect.quote_identifier(name) + casts.get(dtype, "") for name, dtype in types.items()}

    def find_numeric_columns(self, table: str) -> set[str]:
        return {name for name, dtype in self.query_column_types(table).items() if dtype in ("number", "integer")}

    def _query_declared_types(self, table: str) -> dict[str, str]:
        with self.wrap_errors():
            columns = self.connection.execute(f"SELECT * FROM {table} LIMIT 0").description
        return {column.name: column.type_display.split("(")[0] for column in columns}

    def close(self) -> None:
        self.connection.close()


class MySQLEngine(Engine):
    dialect = dialects.MYSQL
    rows_per_query = 500
    # MySQL's BOOLEAN is a tinyint, which may hold 2.
    type_patterns = MappingProxyType(
        {"number": r"(double|float|decimal)\b.*", "integer": r"(tiny|small|medium|big)?int\b.*", "boolean": r"bit\(1\)"}
    )

    def __init__(self, arguments: dict[str, Any]) -> None:
        import pymysql

        tls = {name: value for name, value in arguments.items() if name.startswith("ssl_")}
        options: dict[str, Any] = {"charset": "utf8mb4", "connect_timeout": _CONNECT_TIMEOUT_SECONDS}
        options |= {name: value for name, value in arguments.items() if name not in tls}
        self.connection = pymysql.connect(**options, ssl=_build_tls_context(tls), ssl_disabled=tls.get("ssl_disabled"))
        self.connection.cursor().execute("SET SESSION TRANSACTION READ ONLY")
        version = self.run_query("SELECT VERSION() AS v")["v"][0]
        self.version = f"{'MariaDB' if 'MariaDB' in version else 'MySQL'} {version.split('-')[0]}"

    def _execute_sql(self, sql: str) -> tuple[list[str], list[Any]]:
        from pymysql.constants import FIELD_TYPE

        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            columns = cursor.description
            rows = list(cursor.fetchall())
        widths = {index: width for index, (_, dtype, _, width, *_) in enumerate(columns) if dtype == FIELD_TYPE.BIT}
        if widths:
            rows = [_decode_bit_columns(row, widths) for row in rows]
        return [column[0] for column in columns], rows

    def build_column_expressions(self, table: str) -> dict[str, str]:
        from pymysql.constants import FIELD_TYPE

        casts = {
            FIELD_TYPE.FLOAT: "CAST({} AS DOUBLE)",  # The server would send only six digits.
            # The server would send a TIMESTAMP in the session's time zone.
            FIELD_TYPE.TIMESTAMP: "TIMESTAMP '1970-01-01 00:00:00' + INTERVAL NULLIF(UNIX_TIMESTAMP({}), 0) SECOND",
        }
        # Generated SQL reads binary strings as UTF-8.
        string_types = FIELD_TYPE.STRING, FIELD_TYPE.VAR_STRING, FIELD_TYPE.BLOB
        casts |= dict.fromkeys(string_types, "CONVERT({} USING utf8mb4)")
        with self.wrap_errors(), self.connection.cursor() as cursor:
            cursor.execute(f"SELECT * FROM {table} LIMIT 0")
            columns = cursor.description
        return {name: casts.get(dtype, "{}").format(self.dialect.quote_identifier(name)) for name, dtype, *_ in columns}

    def _query_declared_types(self, table: str) -> dict[str, str]:
        return self._run_describe(f"SHOW COLUMNS FROM {table}")

    def close(self) -> None:
        with suppress(Exception):
            self.connection.close()


def _build_tls_context(options: dict[str, Any]) -> ssl.SSLContext | None:
    """Return the TLS context that `options` require, or None, with which PyMySQL uses TLS if the server offers it."""
    if not any(value for name, value in options.items() if name != "ssl_disabled"):
        return None
    if options.get("ssl_disabled"):
        raise OptionError("The URL has ssl_disabled=true with an option that needs TLS. Remove one of them.")
    verify_hostname = options.get("ssl_verify_identity", False)
    verify_certificate = options.get("ssl_verify_cert", verify_hostname or "ssl_ca" in options)
    if verify_hostname and not verify_certificate:
        raise OptionError("The URL has ssl_verify_identity=true, which conflicts with ssl_verify_cert=false.")
    if "ssl_key" in options and "ssl_cert" not in options:
        raise OptionError("The URL has ssl_key, which needs ssl_cert.")
    context = ssl.create_default_context(cafile=options.get("ssl_ca"))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # MySQL's auto-generated certificates fail strict checks.
    context.check_hostname = verify_hostname
    context.verify_mode = ssl.CERT_REQUIRED if verify_certificate else ssl.CERT_NONE
    if "ssl_cert" in options:
        context.load_cert_chain(options["ssl_cert"], options.get("ssl_key"), options.get("ssl_key_password"))
    return context


def _decode_bit_columns(row: tuple[Any, ...], widths: dict[int, int]) -> list[Any]:
    """Convert the bytes of each BIT column in `row` to a bool if its width is 1, and otherwise to an int."""
    cells = list(row)
    for index, width in widths.items():
        if cells[index] is not None:
            number = int.from_bytes(cells[index])
            cells[index] = bool(number) if width == 1 else number
    return cells


class SparkEngine(Engine):
    dialect = dialects.SPARK
    rows_per_query = 20_000
    type_patterns = MappingProxyType(
        {"number": r"double|float|decimal\(\d+,\d+\)", "integer": "(tiny|small|big)?int", "boolean": "boolean"}
    )

    def __init__(self, session: Any) -> None:
        self.session = session
        self.version = f"Spark {session.version}"

    @classmethod
    def from_address(cls, address: str | None) -> SparkEngine:
        """Use the active session, or else create one on the master at `address`, or locally if that is None."""
        from pyspark.sql import SparkSession

        if active := SparkSession.getActiveSession():
            return wrap_spark_session(active)
        builder = SparkSession.builder.config("spark.ui.showConsoleProgress", "false").config("spark.log.level", "OFF")
        if address is None:
            builder = builder.config("spark.ui.enabled", "false").config("spark.driver.host", "127.0.0.1")
        return cls(builder.master(address or "local[*]").getOrCreate())

    def _reset_connection(self) -> None:
        with suppress(Exception):
            self.session.sparkContext.cancelJobsWithTag(_SPARK_JOB_TAG)

    def run_query(self, sql: str) -> ColumnValues:
        return self._fetch_arrow(sql).to_pydict()

    def fetch_table(self, sql: str) -> Table:
        return to_table(self._fetch_arrow(sql))

    def build_column_expressions(self, table: str) -> dict[str, str]:
        description = self.run_query(f"DESCRIBE TABLE {table}")
        types = zip(description["col_name"], description["data_type"], strict=True)
        padded_columns = {name for name, dtype in types if dtype.startswith("char(")}
        expressions = super().build_column_expressions(table)
        return {name: f"RTRIM({sql})" if name in padded_columns else sql for name, sql in expressions.items()}

    def _query_declared_types(self, table: str) -> dict[str, str]:
        return self._run_describe(f"DESCRIBE QUERY SELECT * FROM {table}")

    @property
    def n_cores(self) -> int | None:
        """The number of tasks that the cluster runs concurrently, or None if unknown."""
        return int(self.session.sparkContext.defaultParallelism)

    @contextmanager
    def materialize_query(self, sql: str) -> Iterator[str]:
        view = f"treegen_{secrets.token_hex(6)}"
        with self.override_settings(_SPARK_TUNING_SETTINGS):
            try:
                with self.wrap_errors():
                    self.session.sql(sql).persist().createTempView(view)
                yield view
            finally:
                with suppress(Exception):
                    self.session.catalog.dropTempView(view)  # This frees the executors' copy too.

    @contextmanager
    def override_settings(self, settings: dict[str, str]) -> Iterator[None]:
        previous_settings = {name: self.session.conf.get(name) for name in settings}
        try:
            with self.wrap_errors():
                for name, value in settings.items():
                    self.session.conf.set(name, value)
            yield
        finally:
            with suppress(Exception):
                for name, value in previous_settings.items():
                    self.session.conf.set(name, value)

    def _fetch_arrow(self, sql: str) -> Any:
        with self.wrap_errors():
            self.session.sparkContext.addJobTag(_SPARK_JOB_TAG)
            try:
                return self.session.sql(sql).toArrow()
            finally:
                self.session.sparkContext.removeJobTag(_SPARK_JOB_TAG)


class SparkConnectEngine(SparkEngine):
    def __init__(self, session: Any, *, owns_session: bool = False) -> None:
        super().__init__(session)
        self._owns_session = owns_session

    @classmethod
    def from_address(cls, address: str | None) -> SparkEngine:
        """Create a session at `address`, without affecting any other session in this process."""
        from pyspark.sql.connect.session import SparkSession

        session = SparkSession(address)
        # By default, the client retries an unreachable server for ten minutes.
        for policy in session.client.get_retry_policies():
            policy.max_retries = _CONNECT_RETRIES
        return cls(session, owns_session=True)

    @property
    def n_cores(self) -> None:
        return None

    def _reset_connection(self) -> None:
        with suppress(Exception):
            self.session.interruptTag(_SPARK_JOB_TAG)

    def _fetch_arrow(self, sql: str) -> Any:
        with self.wrap_errors():
            self.session.addTag(_SPARK_JOB_TAG)
            try:
                return self.session.sql(sql).toArrow()
            finally:
                self.session.removeTag(_SPARK_JOB_TAG)

    def close(self) -> None:
        if self._owns_session:
            with suppress(Exception):  # The server may be unreachable.
                self.session.client.release_session()
            self.session.client.close()


def wrap_spark_session(session: Any) -> SparkEngine:
    is_connect = type(session).__module__.startswith("pyspark.sql.connect")
    return SparkConnectEngine(session) if is_connect else SparkEngine(session)
