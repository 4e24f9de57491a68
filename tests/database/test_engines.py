"""Generated SQL on real engines."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import treegen
from tests import conformance
from tests.support import assert_verified, make_random_table, slow, with_trino
from treegen.codegen.sql.dialects import DIALECTS

DIALECT_ORDER = ["sqlite", "duckdb", "postgres", "mysql", "spark", "clickhouse", "trino"]
# For each kind of column, its type in each dialect of DIALECT_ORDER, or None if the dialect has no such type.
TYPES = {
    "integer": ["INTEGER", "BIGINT", "bigint", "BIGINT", "BIGINT", "Nullable(Int64)"],
    "float32": [None, "FLOAT", "real", "FLOAT", "FLOAT", "Nullable(Float32)"],
    "double": ["REAL", "DOUBLE", "float8", "DOUBLE", "DOUBLE", "Nullable(Float64)"],
    "decimal": ["NUMERIC", *["DECIMAL(38, 18)"] * 4, "Nullable(Decimal(38, 18))"],
    "boolean": ["BOOLEAN"] * 5 + ["Nullable(Bool)"],
    "text": ["TEXT", "VARCHAR", "text", "TEXT", "STRING", "Nullable(String)"],
    "caseless": [
        "TEXT COLLATE NOCASE",
        "VARCHAR COLLATE NOCASE",
        "citext",
        "VARCHAR(9)",
        "STRING COLLATE UTF8_LCASE",
        None,
    ],
    "latin1": [None, None, None, "VARCHAR(9) CHARACTER SET latin1", None, None],
    "padded": [None, "CHAR(5)", "char(5)", "CHAR(5)", "CHAR(5)", None],
    "enum": [
        None,
        "ENUM('a', 'z', '5')",
        "letter",
        "ENUM('a', 'z', '5')",
        None,
        "Nullable(Enum('a' = 1, 'z' = 2, '5' = 3))",
    ],
    "date": ["DATE"] * 5 + ["Nullable(Date32)"],
    "timestamp": ["TEXT", "TIMESTAMP", "timestamp", "DATETIME(6)", "TIMESTAMP_NTZ", "Nullable(DateTime64(6, 'UTC'))"],
    "time": [None, "TIME", "time", "TIME(6)", None, "Nullable(Time64(6))"],
    "interval": [None, "INTERVAL", "interval", None, "INTERVAL DAY TO SECOND", None],
    "bit": [None, None, None, "BIT(1)", None, None],
    "bytes": [None, None, None, "VARBINARY(9)", None, None],
    "zoned": ["TEXT", "TIMESTAMPTZ", "timestamptz", None, "TIMESTAMP", "Nullable(DateTime64(6, 'Asia/Tokyo'))"],
}
TRINO_TYPES = {"integer": "BIGINT", "float32": "REAL", "double": "DOUBLE", "decimal": "DECIMAL(38, 18)"}
TRINO_TYPES |= {"boolean": "BOOLEAN", "text": "VARCHAR", "padded": "CHAR(5)", "date": "DATE", "time": "TIME(6)"}
TRINO_TYPES |= {"timestamp": "TIMESTAMP(6)", "zoned": "TIMESTAMP(6) WITH TIME ZONE"}
TYPES = {kind: [*types, TRINO_TYPES.get(kind)] for kind, types in TYPES.items()}
POSTGRES_TYPES = (
    "CREATE EXTENSION IF NOT EXISTS citext; DROP TYPE IF EXISTS letter; CREATE TYPE letter AS ENUM ('a', 'z', '5')"
)


def train_class_per_value(values, *, typed=False, **options):
    """Return a tree that predicts a distinct class for each of `values`. Unless `typed`, its SQL has full guards."""
    frame = pd.DataFrame({"x": values, "y": [f"class {i}" for i in range(len(values))]})
    model = treegen.train(pd.concat([frame, frame]), "y", algorithm="cart", prune="none", **options)
    return model if typed else treegen.Model(model.ensemble.with_metadata(column_types={}))


def create_table(database, kind, texts, column="x"):
    """Create the table `birds`, whose `column` has the type for `kind` and holds `texts` cast to that type."""
    column_type = TYPES[kind][DIALECT_ORDER.index(database.dialect)]
    dialect = DIALECTS[database.dialect]

    def format_literal(text):
        if text is None:
            return "NULL"
        if kind in ("boolean", "bit") or (kind == "double" and database.dialect == "sqlite"):
            return {"Infinity": "9e999", "-Infinity": "-9e999", "NaN": "NULL"}.get(text, text)
        if database.dialect == "trino" or (database.dialect == "spark" and kind != "padded"):
            return f"CAST({dialect.quote_string(text)} AS {column_type.split(' COLLATE')[0]})"
        if database.dialect == "clickhouse" and kind == "zoned":
            return f"parseDateTime64BestEffort('{text}', 6)"
        return dialect.quote_string(text)

    storage = {"clickhouse": " ENGINE = Log", "spark": " USING parquet"}.get(database.dialect, "")
    rows = ", ".join(f"({index}, {format_literal(text)})" for index, text in enumerate(texts))
    database.run(
        "DROP TABLE IF EXISTS birds",
        *[POSTGRES_TYPES] * (database.dialect == "postgres"),
        f"CREATE TABLE birds (id INTEGER, {column} {column_type}){storage}",
        f"INSERT INTO birds VALUES {rows}",
    )


def has_column_type(database, kind):
    return TYPES[kind][DIALECT_ORDER.index(database.dialect)]


def assert_sql_predictions(database, model, kind, texts, parsed_values):
    """Assert that the SELECT, the expression and `verify` on `texts` agree with `model` on `parsed_values`."""
    if not has_column_type(database, kind):
        return
    create_table(database, kind, texts)
    expected = [model.predict({"x": value}) for value in parsed_values]
    query = model.emit("sql", dialect=database.dialect, table="birds")
    assert [row[-1] for row in sorted(database.run(query), key=lambda row: row[0])] == expected, kind
    expression = model.emit("sql", dialect=database.dialect, expression=True)
    assert [row[0] for row in database.run(f"SELECT {expression} FROM birds ORDER BY id")] == expected, kind
    (check,) = model.verify(db=database.url, table="birds")
    assert (check.status, check.rows) == ("verified", len(texts)), (kind, check)


@pytest.mark.parametrize("name", conformance.TABLES)
@with_trino
def test_conformance(database, name):
    model, frame = conformance.train_on_table(name)
    assert_verified(model.verify(db=database.url, data=frame))


@pytest.mark.parametrize("options", [{}, {"expression": True}, {"probabilities": True}], ids=str)
@with_trino
def test_random_trees_verify_with_each_output_option(database, options):
    for seed in range(1 if database.dialect in ("spark", "clickhouse", "trino") else 4):
        frame = make_random_table(seed, n_rows=60)
        model = treegen.train(frame, "y", algorithm=["cart", "c45", "id3", "cart"][seed], prune="none")
        assert_verified(model.verify(db=database.url, data=frame, **options))


@with_trino
def test_numbers_in_every_column_type(database):
    tenth = float(np.float32(0.1))
    model = train_class_per_value(
        [-1e9, 0.1, np.nextafter(0.1, 1), 0.3, np.nextafter(0.3, 1), 5, 2.0**53, 2.0**53 + 2, 1e300, None]
    )
    assert model.predict({"x": tenth}) != model.predict({"x": 0.1})
    assert_sql_predictions(database, model, "float32", ["0.1", "5", None], [tenth, 5, None])
    assert_sql_predictions(
        database, model, "integer", ["0", str(2**53 + 1), str(2**53 + 2), None], [0, 2**53 + 1, 2**53 + 2, None]
    )
    decimals = ["0.1", "0.3", "0.300000000000000001", "0.300000000000000044", "-12345678901234567890.5"]
    assert_sql_predictions(database, model, "decimal", decimals, list(map(Decimal, decimals)))
    doubles = ["0.3", None] + ["NaN", "Infinity", "-Infinity"] * (database.dialect != "mysql")
    assert_sql_predictions(database, model, "double", doubles, doubles)
    texts = ["9", "100", " 5 ", "-1e9", ".3", "+4.", "1E300", "", "  ", "NaN", "inf", "-Infinity", None]
    assert_sql_predictions(database, model, "text", texts, texts)
    if database.dialect != "postgres":  # PostgreSQL cannot cast an enum to a number.
        assert_sql_predictions(database, train_class_per_value([2, 5, 9]), "enum", ["5", None], [5, None])


@with_trino
def test_text_in_every_column_type(database):
    texts = ["a", "A", "á", "a ", "😀", "😁", "z", None]
    model = train_class_per_value(texts)
    assert_sql_predictions(database, model, "text", [*texts, "", "Z", " "], [*texts, None, "Z", " "])
    if database.dialect != "spark" or not database.run("SELECT version()")[0][0].startswith("3."):
        assert_sql_predictions(database, model, "caseless", texts, texts)  # Spark 3 has no collations.
    assert_sql_predictions(database, model, "latin1", texts[:4], texts[:4])
    assert_sql_predictions(database, model, "enum", ["a", "z", "5", None], ["a", "z", "5", None])
    assert_sql_predictions(database, model, "padded", ["a", "A", "z", None], ["a", "A", "z", None])
    mixed_model = train_class_per_value(["2", "3", "5more"])
    assert_sql_predictions(database, mixed_model, "integer", ["2", "3", "5", None], ["2", "3", "5", None])
    assert_sql_predictions(database, mixed_model, "double", ["2", "3", "2.5", None], ["2", "3", "2.5", None])


@with_trino
def test_numeric_categories_and_booleans_match_by_value(database):
    code_model = train_class_per_value([1, 2, 30], kind={"x": "category"})
    assert_sql_predictions(database, code_model, "text", ["1", "1.0", "02", "30", "7", ""], [1, 1, 2, 30, 7, None])
    assert_sql_predictions(database, code_model, "double", ["1", "2", "7"], [1, 2, 7])
    boolean_model = train_class_per_value([True, False, None])
    assert_sql_predictions(database, boolean_model, "boolean", ["TRUE", "FALSE", None], [True, False, None])
    assert_sql_predictions(database, boolean_model, "integer", ["1", "0", None], [True, False, None])
    assert_sql_predictions(database, boolean_model, "double", ["1", "0", None], [True, False, None])
    assert_sql_predictions(
        database, boolean_model, "text", ["true", "FALSE", "1", "0.0", ""], [True, False, True, False, None]
    )


@with_trino
def test_dates_in_every_column_type(database):
    timestamps = [
        dt.datetime(2024, 1, 5),
        dt.datetime(2024, 1, 5, 23, 59, 59),
        dt.datetime(2024, 1, 6),
        dt.datetime(2024, 1, 6, 3),
        None,
    ]
    model = train_class_per_value(timestamps)
    days = ["2024-01-05", "2024-01-06", "1969-12-31", None]
    assert_sql_predictions(database, model, "date", days, days)
    times = ["2024-01-05 23:59:59.5", "2024-01-06 00:00:00", "2024-01-06 03:00:00", None]
    assert_sql_predictions(database, model, "timestamp", times, times)
    zoned = ["2024-01-05 19:00:00-05:00", "2024-01-06 05:29:59+05:30", "2024-01-06 03:00:00Z", None]
    assert_sql_predictions(database, model, "zoned", zoned, zoned)
    texts = [
        *days,
        *times,
        *zoned,
        "2024-01-06T03:00",
        "2024-01-06T05:29+0530",
        "2024-01-05 22:00-05",
        "2024-01-05T23:30:00-00:30",
        "",
    ]
    assert_sql_predictions(database, model, "text", texts, texts)


@pytest.mark.parametrize(
    ("values", "invalid_texts"),
    [
        ([1, 2], ["12,5", "NA", "12abc", "1_0", "0x1p3"]),
        ([dt.date(2024, 1, 1), dt.date(2024, 3, 1)], ["01/02/2024", "now"]),
        ([True, False], ["maybe", "2"]),
    ],
    ids=["number", "date", "boolean"],
)
@with_trino
def test_invalid_text_raises_error_naming_column(database, values, invalid_texts):
    model = treegen.train({"income": values, "y": ["a", "b"]}, "y", prune="none")
    query = model.emit("sql", dialect=database.dialect, table="birds", guards=True)
    expression = model.emit("sql", dialect=database.dialect, expression=True, guards=True)
    for text in invalid_texts:
        create_table(database, "text", [text], "income")
        for sql in (query, f"SELECT {expression} FROM birds"):
            with pytest.raises(Exception, match="income is not"):
                database.run(sql)


@with_trino
def test_misspelled_column_raises_error(database):
    model = train_class_per_value(["a", "b"])
    create_table(database, "text", ["a"], "other")
    expression = model.emit("sql", dialect=database.dialect, expression=True)
    for sql in (model.emit("sql", dialect=database.dialect, table="birds"), f"SELECT {expression} FROM birds"):
        with pytest.raises(Exception, match=r"(?i)column|identifier"):
            database.run(sql)
    assert model.verify(db=database.url, table="birds").failed


@with_trino
def test_view_adds_only_output_columns(database):
    model = treegen.train({"x": [1, 1, 1, 2, 2], "y": list("aabbb")}, "y", algorithm="cart", prune="none")
    create_table(database, "integer", ["1", "2"])
    schema = {"sqlite": "main", "duckdb": "main", "postgres": "public", "mysql": "scratch"}.get(
        database.dialect, "default"
    )
    view = model.emit("sql", dialect=database.dialect, table=f"{schema}.birds", view="scored", probabilities=True)
    rules = model.predict_rule({"x": [1, 2]})
    rows = database.run(view, "SELECT * FROM scored ORDER BY id")
    assert rows == [(0, 1, rules[0], "a", 2 / 3, 1 / 3), (1, 2, rules[1], "b", 0, 1)]


@with_trino
def test_standalone_query_returns_rows_only_on_mismatch(database):
    model, _ = conformance.train_on_table("missing on the low side")
    query = model.emit("sql", dialect=database.dialect, tests=True)
    assert database.run(query) == []
    assert " 5 " in query
    assert database.run(query.replace(" 5 ", " 5.5 ", 1))


@pytest.mark.parametrize("database", ["sqlite", "duckdb", "postgres", "mysql", "mariadb"], indirect=True)
@pytest.mark.parametrize(
    "train_tree", [conformance.train_deep_tree, conformance.train_wide_tree, conformance.train_complete_tree]
)
@slow
def test_large_trees(database, train_tree):
    (check,) = train_tree().verify(db=database.url, rule_number=True)
    assert (check.status, check.leaves_reached) == ("verified", train_tree().n_leaves), check


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    "options", [{"view": "scored", "table": "birds", "probabilities": True}, {"expression": True}], ids=str
)
def test_sqlite_parser_accepts_wrapped_query_at_max_nesting(database, options):
    model = conformance.train_complete_tree()
    sql = model.emit("sql", dialect="sqlite", **options)
    database.run(f"CREATE TABLE birds AS SELECT {', '.join(f'1 AS {name}' for name in model.inputs)}")
    if "expression" in options:
        inner = f"SELECT * FROM (SELECT {sql} AS prediction FROM birds)"
        sql = f"CREATE VIEW scored AS WITH one AS ({inner}) SELECT * FROM one"
    assert database.run(sql, "SELECT prediction FROM scored") == [(0,)]


@pytest.mark.parametrize("database", ["duckdb"], indirect=True)
def test_duckdb_booleans_match_yes_no_categories(database):
    model = train_class_per_value(["no", "yes", None])
    assert_sql_predictions(database, model, "boolean", ["TRUE", "FALSE", None], ["yes", "no", None])


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_verify_fails_on_table_without_known_categories(database):
    create_table(database, "integer", ["7", "8"])
    checks = train_class_per_value(["007", "008"]).verify(db=database.url, table="birds")
    assert "No value of 'x'" in checks[0].details[0]
