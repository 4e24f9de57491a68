"""Predicate pushdown through generated SQL, and compliance with each engine's documented limits."""

import re
import sqlite3
from fnmatch import fnmatchcase

import numpy as np
import pytest
import sqlglot
from sqlglot import expressions

import treegen
from tests.invariants.models import build_model, compile_text
from treegen import DataError, LimitError
from treegen.codegen.sql.dialects import SQLSERVER
from treegen.codegen.sql.inputs import SqlInputReader
from treegen.model.schema import Feature, Schema

AMOUNTS = np.arange(200.0)
ROWS = {"amount": AMOUNTS, "flag": np.where((AMOUNTS > 120) ^ (AMOUNTS % 9 == 0), 1.0, 0.0)}


def create_table(database, rows):
    text_type = {"clickhouse": "String", "spark": "STRING"}.get(database.dialect, "VARCHAR(20)")
    suffix = {"clickhouse": " ENGINE = MergeTree ORDER BY id", "spark": " USING parquet"}.get(database.dialect, "")
    key = "" if suffix else " PRIMARY KEY"
    values = ", ".join(f"({index}, '{text}')" for index, text in enumerate(rows))
    database.run(
        f"CREATE TABLE birds (id INTEGER{key}, amount {text_type}){suffix}", f"INSERT INTO birds VALUES {values}"
    )


@pytest.mark.parametrize("algorithm", ["cart", "scorecard"])
def test_filter_on_view_skips_other_rows(algorithm, database):
    """Scoring any row but the selected one would raise an error."""
    model = treegen.train(ROWS, "flag", algorithm=algorithm)
    create_table(database, ["bad"] * 42 + ["150"] + ["bad"] * 300)
    options = {"view": "scored", "probabilities": True, "reasons": 1, "guards": True}
    view = model.emit("sql", dialect=database.dialect, table="birds", **options)
    assert database.run(view, "SELECT prediction FROM scored WHERE id = 42") == [(1,)]


@pytest.mark.parametrize("algorithm", ["cart", "scorecard"])
def test_sqlite_scores_each_row_once(algorithm):
    source = treegen.train(ROWS, "flag", algorithm=algorithm).emit(
        "sql", dialect="sqlite", probabilities=True, guards=True
    )
    calls = []
    connection = sqlite3.connect(":memory:")
    connection.create_function("read_amount", 1, lambda amount: calls.append(amount) or amount)
    connection.execute("CREATE TABLE data (amount REAL)")
    connection.execute("INSERT INTO data VALUES (150)")
    connection.execute(source.replace("THEN CAST(t.`amount` AS REAL)", "THEN read_amount(t.`amount`)")).fetchall()
    connection.close()
    assert calls == [150]


def test_typed_sql_raises_on_text_column(database):
    create_table(database, ["129 EUR"])
    source = treegen.train(ROWS, "flag").emit("sql", dialect=database.dialect, table="birds", typed=True)
    with pytest.raises(Exception, match=r"amount|129 EUR|VARCHAR"):
        database.run(source)


def test_probability_expression_names_event():
    for name in ("tree", "lightgbm"):
        source = build_model(name).emit("sql", dialect="duckdb", expression=True, probabilities=True)
        assert "-- The value is the probability of bad.\n" in source


def test_output_name_conflict_suggests_working_remedy(tmp_path):
    url = f"sqlite:///{tmp_path / 'db'}"
    connection = sqlite3.connect(tmp_path / "db")
    connection.executescript("CREATE TABLE loans (amount, score); CREATE VIEW inputs AS SELECT amount FROM loans")
    connection.close()
    model = treegen.train(ROWS, "flag", algorithm="scorecard")
    with pytest.raises(DataError, match=r"Score a view that renames it or leaves it out\.$"):
        model.emit("sql", db=url, table="loans")
    assert "inputs" in model.emit("sql", db=url, table="inputs")


def test_bigquery_output_names_are_valid():
    source = treegen.train(ROWS, "flag").emit("sql", dialect="bigquery", probabilities=True)
    assert re.findall(r"AS `(probability[^`]*)`", source) == ["probability_0_0", "probability_1_0"]


def test_bigquery_view_limit_applies_to_dbt():
    rng = np.random.default_rng(0)
    model = treegen.train({"x": rng.random(3500), "y": rng.random(3500)}, "y", algorithm="cart", prune="none")
    assert len(model.emit("sql", dialect="bigquery")) > 256_000
    with pytest.raises(LimitError, match="256,000"):
        model.emit("sql", dialect="bigquery", dbt="rows")


def test_sqlserver_avoids_newer_functions_and_subnormals():
    source = build_model("scorecard, multiclass").emit("sql", dialect="sqlserver", probabilities=True)
    assert "2016 SP1" in source and not re.search("GREATEST|LEAST", source)
    model = compile_text("predict y\nif x is above 0 then a\nif x is at most -1e-320 then b\notherwise c\n")
    assert not re.search(r"e-3[12]\d", model.emit("sql", dialect="sqlserver", tests=True))


def test_sqlserver_view_column_limit():
    columns = ", ".join(f"c{index}" for index in range(1024))
    model = compile_text(f"predict y\ntable columns: {columns}\nif c0 is above 0 then a\notherwise b\n")
    assert model.emit("sql", dialect="sqlserver")
    with pytest.raises(LimitError, match="1,024"):
        model.emit("sql", dialect="sqlserver", view="scored")


def evaluate_tsql(node, text):
    """Evaluate the string functions that the date guard uses, with `text` as the column's value."""
    if isinstance(node, expressions.Literal):
        return node.this if node.is_string else int(node.this)
    if isinstance(node, expressions.Trim):
        return text
    if isinstance(node, expressions.Case):
        matches = (branch.args["true"] for branch in node.args["ifs"] if evaluate_tsql(branch.this, text))
        return evaluate_tsql(next(matches, node.args["default"]), text)
    if isinstance(node, expressions.Cast):
        return evaluate_tsql(node.this, text)
    functions = {
        "add": lambda left, right: left + right,
        "sub": lambda left, right: left - right,
        "and": lambda left, right: left and right,
        "gte": lambda left, right: left >= right,
        "neq": lambda left, right: left != right,
        "like": lambda value, pattern: fnmatchcase(value, pattern.replace("%", "*")),
        "length": len,
        "left": lambda value, count: value[:count],
        "replace": str.replace,
        "substring": lambda value, start, count: value[start - 1 :][:count],
        "stuff": lambda value, start, count, inserted: value[: start - 1] + inserted + value[start - 1 + count :],
    }
    return functions[node.key](*(evaluate_tsql(argument, text) for argument in node.iter_expressions()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-01-31", "2024-01-31"),
        ("2024-01-31 10:30", "2024-01-31T10:30:00"),
        ("2024-01-31T10:30Z", "2024-01-31T10:30:00Z"),
        ("2024-01-31T10:30+0530", "2024-01-31T10:30:00+05:30"),
        ("2024-01-31T10:30:15.25-08", "2024-01-31T10:30:15.25-08:00"),
        ("2024-01-31T10:30:15-08:00", "2024-01-31T10:30:15-08:00"),
    ],
)
def test_sqlserver_normalizes_iso_text_before_cast(text, expected):
    reader = SqlInputReader(SQLSERVER, Schema((), "y"), Feature("day", "timestamp"), "day")
    assert evaluate_tsql(sqlglot.parse_one(reader.value_sql, read="tsql").find(expressions.TryCast), text) == expected
