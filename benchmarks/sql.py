"""Generated SQL on a table of 20 doubles, compared with a CASE that checks neither types nor missing values."""

import io
import math
import sqlite3
import time
from contextlib import ExitStack

from sklearn.tree import DecisionTreeClassifier

import treegen
from benchmarks.measure import format_duration, make_table
from tests import servers
from tests.database.large_ensembles import make_large_ensemble
from treegen.codegen.sql.literals import format_scientific

ENSEMBLE_ROWS = 100_000
N_ROUNDS = 4


def format_nested_case(tree, node=0):
    """Return one CASE expression per split, without checks for missing values or types."""
    if not tree.n_children[node]:
        return str(tree.predictions[node])
    left, right = (format_nested_case(tree, child) for child in tree.get_children(node))
    return f"CASE WHEN {_format_condition(tree, node, 0)} THEN {left} ELSE {right} END"


def _format_condition(tree, node, side):
    column = tree.schema.features[tree.feature[node]].name
    return f"{column} {'>' if side else '<='} {format_scientific(tree.threshold[node])}"


def iter_connections(frame, stack):
    import duckdb

    sqlite_connection = sqlite3.connect(":memory:")
    frame.to_sql("birds", sqlite_connection, index=False)
    yield "sqlite", sqlite_connection
    duckdb_connection = duckdb.connect()
    duckdb_connection.execute("CREATE TABLE birds AS SELECT * FROM frame")
    yield "duckdb", duckdb_connection
    if servers.find_executable("initdb"):
        import psycopg
        import pyarrow as pa
        import pyarrow.csv

        postgres_connection = stack.enter_context(
            psycopg.connect(stack.enter_context(servers.run_postgres()), autocommit=True, prepare_threshold=None)
        )
        postgres_connection.execute(
            f"CREATE TABLE birds ({', '.join(f'{name} float8' for name in frame)}); SET jit = off"
        )
        pyarrow.csv.write_csv(pa.table(frame), csv_buffer := io.BytesIO())
        with postgres_connection.cursor().copy("COPY birds FROM STDIN (FORMAT csv, HEADER)") as copy:
            copy.write(csv_buffer.getvalue())
        postgres_connection.execute("VACUUM ANALYZE birds")
        yield "postgres", postgres_connection


def format_score_case(tree, cast, node=0):
    """Return the score of one tree of an ensemble, without checks for missing values or types."""
    if not tree.n_children[node]:
        return format_scientific(tree.value[node, 0]) + cast
    left, right = (format_score_case(tree, cast, child) for child in tree.get_children(node))
    return f"CASE WHEN {_format_condition(tree, node, 0)} THEN {left} ELSE {right} END"


def run_suite():
    frame = make_table(1_000_000)
    x = frame.drop(columns="y")
    estimator = DecisionTreeClassifier(max_leaf_nodes=64, random_state=0).fit(x[:50_000], frame["y"][:50_000])
    tree = treegen.from_sklearn(estimator)
    ensemble = make_large_ensemble(100, 6)
    with ExitStack() as stack:
        for dialect, connection in iter_connections(x, stack):
            case = format_nested_case(tree.ensemble.tree)
            yield compare_queries("64 leaves", tree, "prediction", case, dialect, connection)
            if dialect != "sqlite":
                cast = "::float8" if dialect == "postgres" else ""
                base = format_scientific(ensemble.ensemble.transform.base[0]) + cast
                terms = " + ".join([base, *(format_score_case(item, cast) for item in ensemble.ensemble.trees)])
                connection.execute(f"CREATE TABLE fewer AS SELECT * FROM birds LIMIT {ENSEMBLE_ROWS}; ANALYZE fewer")
                yield compare_queries("100 trees", ensemble, "score", terms, dialect, connection, "fewer")
            if dialect == "postgres":
                connection.execute("SET max_parallel_workers_per_gather = 0")
                yield compare_queries("100 trees, serial", ensemble, "score", terms, dialect, connection, "fewer")


def compare_queries(label, model, column, expression, dialect, connection, table="birds"):
    """Return the time of each generated form, as a multiple of that of `expression`. They take turns."""
    typed_expression = model.emit("sql", dialect=dialect, typed=True, expression=True, score=column == "score")
    queries = [
        f"SELECT {expression} AS {column} FROM {table}",
        model.emit("sql", dialect=dialect, table=table, typed=True),
        model.emit("sql", dialect=dialect, table=table, guards=True),
        f"SELECT\n{typed_expression}\nAS {column} FROM {table}",
    ]
    times = [math.inf] * len(queries)
    totals = []
    for _ in range(N_ROUNDS):
        for index, query in enumerate(queries):
            start = time.perf_counter()
            totals.append(connection.execute(f"SELECT SUM({column}) FROM ({query}) AS s").fetchone()[0])
            times[index] = min(times[index], time.perf_counter() - start)
    assert all(math.isclose(total, totals[0], rel_tol=1e-9) for total in totals)
    return {
        "model": f"{dialect}, {label}",
        "bare CASE": format_duration(times[0]),
        "typed": f"{times[1] / times[0]:.2f}",
        "`--guards`": f"{times[2] / times[0]:.2f}",
        "typed `--expression`": f"{times[3] / times[0]:.2f}",
    }
