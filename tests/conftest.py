import os
import shutil
import sqlite3
from collections import Counter
from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest

import treegen
from tests import servers
from tests.support import ENGINES, PENGUINS, require_installed, require_package, slow

SERVERS = ["spark", "postgres", "mysql", "mariadb", "trino"]
SAMPLE_INTERVAL = 8  # Outside CI, a test that is marked `sampled` runs one case in this many.

os.environ["SCIPY_ARRAY_API"] = "1"  # Without it, scikit-learn skips one of its estimator checks.


def pytest_collection_modifyitems(items):
    group_by_server(items)
    if not os.environ.get("CI"):
        skip_unsampled_cases(items)


def skip_unsampled_cases(items):
    case_counts = Counter()
    for item in items:
        if item.get_closest_marker("sampled"):
            if case_counts[item.function] % SAMPLE_INTERVAL:
                item.add_marker(slow)
            case_counts[item.function] += 1


def group_by_server(items):
    """Group the tests by server, so that each server starts in only one xdist worker."""
    for item in items:
        names = {*item.fixturenames, *map(str, getattr(getattr(item, "callspec", None), "params", {}).values())}
        for server in (*SERVERS, "spark_connect"):
            if server in names:
                item.add_marker(pytest.mark.xdist_group(server))
                break


@pytest.fixture(scope="session")
def penguins():
    return treegen.train(PENGUINS, "species", algorithm="cart", prune="none")


@pytest.fixture(scope="session")
def postgres():
    require_package("psycopg")
    require_installed(servers.find_executable("initdb"), "PostgreSQL")
    with servers.run_postgres() as url:
        yield url


@pytest.fixture(scope="session")
def mysql():
    require_package("pymysql")
    require_installed(servers.find_mysqld(), "MySQL (mysqld on PATH, or TREEGEN_MYSQLD)")
    with servers.run_mysql() as url:
        yield url


@pytest.fixture(scope="session")
def mariadb():
    require_package("pymysql")
    require_installed(servers.find_executable("mariadbd"), "MariaDB")
    with servers.run_mariadb() as url:
        yield url


@pytest.fixture(scope="session")
def trino():
    require_package("trino")
    require_installed(servers.find_trino(), "Trino (trino-server on PATH, or TREEGEN_TRINO)")
    with servers.run_trino() as url:
        yield url


@pytest.fixture(scope="session")
def spark():
    require_package("pyspark")
    require_installed(shutil.which("java"), "Java")
    with servers.run_spark() as session:
        yield session


@pytest.fixture(scope="session")
def spark_connect():
    require_package("pyspark")
    require_package("grpc")
    require_installed(shutil.which("java"), "Java")
    with servers.run_spark_connect() as url:
        yield url


class DatabaseFixture(NamedTuple):
    """A real engine that a test may write to."""

    dialect: str
    url: str
    run: object  # Executes statements through the engine's native driver and returns the last result's rows.


@pytest.fixture(params=ENGINES)
def database(request, tmp_path):
    engine = request.param
    path = tmp_path / "db"
    dialect = "mysql" if engine == "mariadb" else engine
    server = request.getfixturevalue(engine) if engine in SERVERS else None
    if dialect == "clickhouse":
        require_package("chdb")

    def run(*statements):
        with ExitStack() as stack:
            execute = _create_executor(dialect, server, path, stack)
            return [[tuple(row) for row in execute(statement)] for statement in statements][-1]

    urls = {
        "sqlite": f"sqlite:///{path}",
        "duckdb": f"duckdb:///{path}",
        "clickhouse": f"chdb:///{path}",
        "spark": "spark://local",
    }
    run("DROP VIEW IF EXISTS scored", "DROP TABLE IF EXISTS birds")
    return DatabaseFixture(dialect, urls.get(dialect, server), run)


def _create_executor(dialect, server, path, stack):
    if dialect == "spark":
        return lambda sql: server.sql(sql).collect()
    if dialect == "clickhouse":
        import json

        from chdb import session

        chdb_session = stack.enter_context(closing(session.Session(str(path))))
        return lambda sql: map(json.loads, chdb_session.query(sql, "JSONCompactEachRow").data().split("\n")[:-1])
    if dialect == "trino":
        from treegen.database.engines.factory import connect_engine

        cursor = stack.enter_context(connect_engine(server)).connection.cursor()
        return lambda sql: cursor.execute(sql).fetchall()
    if dialect == "sqlite":
        cursor = stack.enter_context(closing(sqlite3.connect(path, isolation_level=None))).cursor()
    elif dialect == "duckdb":
        import duckdb

        cursor = stack.enter_context(duckdb.connect(path))
        cursor.execute("SET TimeZone = 'America/New_York'")
    elif dialect == "postgres":
        import psycopg

        cursor = stack.enter_context(psycopg.connect(server, autocommit=True)).cursor()
    else:
        import pymysql

        socket = server.rpartition("=")[2]
        cursor = stack.enter_context(
            pymysql.connect(unix_socket=socket, user="root", database="scratch", autocommit=True)
        ).cursor()

    def execute(sql):
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else []

    return execute
