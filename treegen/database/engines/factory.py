"""Creation of an engine from a URL or a dialect name."""

from collections.abc import Callable

from treegen.database.engines.base import Engine, EngineError, format_redacted_error
from treegen.database.engines.embedded import ClickHouseEngine, DuckDBEngine, SQLiteEngine
from treegen.database.engines.servers import MySQLEngine, PostgresEngine, SparkConnectEngine, SparkEngine
from treegen.database.engines.trino import TrinoEngine
from treegen.database.url import DIALECT_BY_SCHEME, DatabaseUrl
from treegen.errors import TreegenError


class DependencyUnavailableError(TreegenError):
    """The engine or its driver is not installed."""


def parse_dialect_name(url: str) -> str:
    return DatabaseUrl.parse(url).dialect


def connect_engine(url: str) -> Engine:
    parsed = DatabaseUrl.parse(url)
    spark_class = SparkConnectEngine if parsed.scheme == "sc" else SparkEngine
    factories: dict[str, Callable[[], Engine]] = {
        "sqlite": lambda: SQLiteEngine(parsed.find_existing_path()),
        "duckdb": lambda: DuckDBEngine(parsed.find_existing_path(), sandboxed=False),
        "clickhouse": lambda: ClickHouseEngine(parsed.find_existing_path()),
        "postgres": lambda: PostgresEngine(parsed.to_postgres_uri()),
        "mysql": lambda: MySQLEngine(parsed.to_mysql_arguments()),
        "trino": lambda: TrinoEngine(parsed.to_trino_arguments()),
        "spark": lambda: spark_class.from_address(parsed.to_spark_address()),
    }
    return _open_engine(parsed.dialect, factories[parsed.dialect], parsed.secrets)


def create_local_engine(dialect: str) -> Engine:
    """Return a local engine for `dialect`, with an empty database."""
    factories: dict[str, Callable[[], Engine]] = {
        "sqlite": SQLiteEngine,
        "duckdb": DuckDBEngine,
        "clickhouse": ClickHouseEngine,
        "spark": lambda: SparkEngine.from_address(None),
    }
    if dialect in factories:
        return _open_engine(dialect, factories[dialect], ())
    remedy = "pass --db URL" if dialect in DIALECT_BY_SCHEME.values() else "run the query from `emit --tests` there"
    raise DependencyUnavailableError(f"{dialect} needs a server: {remedy}.")


def _open_engine(dialect: str, factory: Callable[[], Engine], secrets: tuple[str, ...]) -> Engine:
    try:
        engine = factory()
    except ImportError as error:
        # PySpark raises its own ImportError, without `name`, from the original one.
        name = error.name or getattr(error.__cause__, "name", None)
        requirement = f"the package {name}" if name else f"a newer package ({format_redacted_error(error, secrets)})"
        raise DependencyUnavailableError(
            f"{dialect} needs {requirement}: install treegen with its [{dialect}] extra."
        ) from None
    except TreegenError:
        raise
    except Exception as error:  # The drivers share no base class.
        raise EngineError(f"Cannot connect to {dialect}: {format_redacted_error(error, secrets)}") from None
    engine.secrets = secrets
    return engine
