"""Months, times, grouped numbers and yes/no text in generated SQL, which must match the model or raise an error."""

import datetime as dt
import random
import re
import sqlite3
from contextlib import closing
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet
import pytest
import sqlglot

import treegen
from tests import conformance
from tests.database.test_engines import assert_sql_predictions, create_table, has_column_type, train_class_per_value
from treegen.codegen.sql.dialects import SQLITE
from treegen.codegen.sql.inputs import SqlInputReader
from treegen.model import values
from treegen.model.schema import ColumnFormat, Feature, Schema

MONTHS = ["0999-12", "2020-12", "2021-01", "2021-02", "2021-10", None]
MONTH_TEXTS = [*MONTHS, " 2021-01 ", "2021-01-31", "2021-02-01 00:00:00", "2020-12-31T00:00:00.000", ""]
INVALID_MONTHS = ["2021-13", "2021-3", "202103", "2021-03-01 10:00:00", "March"]
CLOCKS = [
    *["-00:30:00", "00:00:00", "00:00:59", "00:01:00", "18:00:00", "23:59:59"],
    *["24:00:00", "26:00:00", "49:00:00", "9999999:00:00", None],
]
CLOCK_TEXTS = [
    *CLOCKS,
    *["0:01", "-00:30", "26:00", " 18:00:00 ", "-00:29:59", "-100:00", ""],
    *["17:59:59.9", "00:00:59.9999999", "-0:00:00.5"],
    *["1 day 02:00", "1 day, 0:00:00", "2 days, 1:00:00", "0 days 18:00:00.5", "999999 days 1:00"],
]
INVALID_CLOCKS = ["18:60", "1800", "6:00 PM", "-1 day, 23:00:00", "18:00:00+02", "1 DAY 02:00"]
GROUPED_NUMBERS = ["9.500", " -120.000 "]
UNGROUPED_NUMBERS = ["9.5", "9.50", "0.500", "9.5000", "1200.500", "9500", None]


def replace_features(model, **changes):
    schema = model.ensemble.schema
    features = tuple(replace(feature, **changes) for feature in schema.features)
    return treegen.Model(model.ensemble.with_schema(replace(schema, features=features)))


def with_decimal_comma(model):
    return replace_features(model, column_format=ColumnFormat(decimal="comma"))


def assert_rejected(database, model, kind, texts, message="x is not"):
    """Assert that both the SELECT and the expression raise an error matching `message` for each of `texts`."""
    if not has_column_type(database, kind):
        return
    query = model.emit("sql", dialect=database.dialect, table="birds")
    expression = model.emit("sql", dialect=database.dialect, expression=True)
    for text in texts:
        create_table(database, kind, [text])
        for sql in (query, f"SELECT {expression} FROM birds"):
            with pytest.raises(Exception, match=message) as raised:
                database.run(sql)
            # An engine that cannot compile a query may quote it, with the message inside.
            assert not re.search("(?i)syntax error|unresolved|mismatch", str(raised.value).splitlines()[0])


def test_months_are_parsed_or_rejected(database):
    model = train_class_per_value(MONTHS)
    assert model.ensemble.tree.inputs[0].value_type == "month"
    assert_sql_predictions(database, model, "text", MONTH_TEXTS, MONTH_TEXTS)
    days = ["2020-12-31", "2021-01-01", "2021-02-28", None]
    assert_sql_predictions(database, model, "date", days, days)
    assert_rejected(database, model, "text", INVALID_MONTHS)
    assert_rejected(database, model, "zoned", ["2021-02-01 00:00:00-05:00", "2021-02-01 00:00:00+09:00"])


def test_times_and_durations_are_parsed_or_rejected(database):
    model = train_class_per_value(CLOCKS)
    assert model.ensemble.tree.inputs[0].value_type == "clock"
    assert_sql_predictions(database, model, "text", CLOCK_TEXTS, CLOCK_TEXTS)
    times = ["00:00:00", "00:00:59.999999", "18:00:00", "23:59:59", None]
    assert_sql_predictions(database, model, "time", times, times)
    assert_rejected(database, model, "text", INVALID_CLOCKS)
    assert_rejected(database, model, "integer", ["1800"])


@pytest.mark.parametrize("database", ["duckdb", "postgres", "spark"], indirect=True)
def test_intervals_are_parsed_or_rejected(database):
    model = train_class_per_value(CLOCKS)
    parsed_values = ["24:00", "26:00", "-24:00", "-00:30", "00:00:59", None]
    if database.dialect == "spark":
        texts = ["1 00:00:00", "1 02:00:00", "-1 00:00:00", "-0 00:30:00", "0 00:00:59.9", None]
    else:
        texts = ["1 day", "2 days -22:00:00", "-1 day", "-00:30:00", "00:00:59.9", None]
        assert_rejected(database, model, "interval", ["1 month"])
    assert_sql_predictions(database, model, "interval", texts, parsed_values)


@pytest.mark.parametrize(
    ("kind", "examples"), [("month", MONTH_TEXTS + INVALID_MONTHS), ("duration", CLOCK_TEXTS + INVALID_CLOCKS)]
)
def test_sqlite_parsing_without_regex_matches_model(kind, examples):
    feature = Feature("x", kind)
    rng = random.Random(0)
    reader = SqlInputReader(SQLITE, Schema((feature,), "y"), feature, "x")
    query = f"SELECT {' '.join(reader.checked_lines)} FROM (SELECT ? AS x)"
    connection = sqlite3.connect(":memory:")
    for _ in range(20_000):
        text = rng.choice([example for example in examples if example])
        index = rng.randrange(len(text) + 1)
        text = text[:index] + rng.choice(["", *"0169:.-, Ts"]) + text[index + rng.randrange(2) :]
        try:
            expected = feature.encode(text, ())
        except values.InvalidValueError:
            with pytest.raises(sqlite3.Error):
                connection.execute(query, [text]).fetchall()
            continue
        expected = values.format_month(expected) if kind == "month" else expected
        assert connection.execute(query, [text]).fetchall() == [(expected,)], text
    connection.close()


@pytest.mark.parametrize("kind", ["date", "month", "duration"])
@pytest.mark.parametrize("options", [{"table": "birds", "probabilities": True}, {"expression": True}], ids=str)
def test_sqlite_parser_accepts_temporal_inputs_at_max_nesting(kind, options):
    model = replace_features(conformance.train_complete_tree(), kind=kind)
    sql = model.emit("sql", dialect="sqlite", **options)
    if "expression" in options:
        sql = f"SELECT {sql} AS prediction FROM birds"
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE birds ({', '.join(model.inputs)})")
        connection.execute(f"CREATE VIEW scored AS {sql}")
        assert connection.execute("SELECT prediction FROM scored").fetchall() == []


@pytest.mark.parametrize(("dialect", "parser"), [("snowflake", "snowflake"), ("sqlserver", "tsql")])
def test_dialects_without_local_engine_parse(dialect, parser):
    numbers = with_decimal_comma(train_class_per_value([1.5, 9.5]))
    for model in (*map(train_class_per_value, (MONTHS, CLOCKS, ["no", "yes"])), numbers):
        sqlglot.parse_one(model.emit("sql", dialect=dialect), parser)
        sqlglot.parse_one(f"SELECT {model.emit('sql', dialect=dialect, expression=True)} FROM birds", parser)


@pytest.mark.parametrize("database", ["duckdb", "postgres", "spark"], indirect=True)
@pytest.mark.parametrize("texts", [MONTHS, CLOCKS], ids=["month", "clock"])
def test_months_and_times_are_pushed_down(database, texts):
    rows = [text for text in texts for _ in range(2)]
    create_table(database, "text", rows)
    options = {"algorithm": "cart", "prune": "none", "max_depth": 3}
    model = treegen.train(db=database.url, table="birds", target="id", pushdown="always", **options)
    assert model.ensemble.tree.inputs[0].time_scale
    assert str(model) == str(treegen.train({"id": range(len(rows)), "x": rows}, "id", **options))


@pytest.mark.parametrize("kind", ["time", "interval"])
def test_typed_times_are_fetched_for_training(database, kind):
    if not has_column_type(database, kind):
        pytest.skip(f"{database.dialect} has no {kind} type")
    prefix = "0 " if database.dialect == "spark" else ""
    create_table(database, kind, [prefix + time for time in ("03:00:00", "03:00:01", "18:30:00")])
    for pushdown in ("never", "always") if has_column_type(database, "interval") else ("never",):
        model = treegen.train(db=database.url, table="birds", target="id", pushdown=pushdown, prune="none")
        assert model.predict({"x": ["03:00:00", "03:00:01", "18:30:00"]}).tolist() == [0, 1, 2]
        assert model.ensemble.tree.inputs[0].value_type == "clock"


def test_decimal_comma_rejects_possibly_grouped_numbers(database):
    model = with_decimal_comma(train_class_per_value([1.5, 9.5, 9500.5]))
    assert_rejected(database, model, "text", GROUPED_NUMBERS, "x is not a plain number")
    create_table(database, "text", ["9.500"])
    with pytest.raises(Exception, match=r"x is (not|text)|VARCHAR"):
        database.run(model.emit("sql", dialect=database.dialect, table="birds", typed=True))
    assert_sql_predictions(database, model, "text", UNGROUPED_NUMBERS, UNGROUPED_NUMBERS)
    for kind in ("double", "decimal"):
        assert_sql_predictions(database, model, kind, ["9.125", "9.500"], [9.125, 9.5])


def test_booleans_are_not_treated_as_unseen_categories(database):
    model = train_class_per_value(["no", "yes", None])
    assert_sql_predictions(
        database, model, "text", ["yes", "no", "maybe", "", None], ["yes", "no", "maybe", None, None]
    )
    if database.dialect != "duckdb":  # DuckDB's SQL maps booleans to yes and no.
        assert_rejected(database, model, "boolean", ["TRUE", "FALSE"], "x is not yes or no")
        assert_rejected(database, model, "bit", ["1", "0"], "x is not yes or no")


@pytest.mark.parametrize("database", ["mysql", "mariadb"], indirect=True)
def test_mysql_bits_are_booleans_and_bytes_are_text(database):
    assert_sql_predictions(
        database, train_class_per_value([True, False, None]), "bit", ["1", "0", None], [True, False, None]
    )
    numbers = train_class_per_value([0, 1, 2.5])
    assert_sql_predictions(database, numbers, "bit", ["1", "0", None], [1, 0, None])
    assert_rejected(database, numbers, "bytes", ["oops"])
    assert_rejected(database, numbers, "date", ["2024-01-01"])
    database.run("DROP TABLE birds", "CREATE TABLE birds (x VARBINARY(9))", "INSERT INTO birds VALUES (X'ff')")
    with pytest.raises(Exception, match="x is not a number"):
        database.run(numbers.emit("sql", dialect="mysql", table="birds"))
    create_table(database, "bit", ["1", "1", "0", "0", None])
    model = treegen.train(db=database.url, table="birds", target="id", prune="none")
    assert model.ensemble.tree.inputs[0].kind == "boolean"


@pytest.mark.parametrize("database", ["mysql", "mariadb"], indirect=True)
def test_mysql_timestamp_is_read_in_utc_or_rejected(database, request):
    model = train_class_per_value([dt.datetime(2024, 1, 5, 22), dt.datetime(2024, 1, 6, 3)])
    set_utc = "SET time_zone = '+00:00'"
    query = model.emit("sql", dialect="mysql", table="birds")
    database.run(
        "CREATE TABLE birds (id INTEGER, x TIMESTAMP NULL)",
        set_utc,
        "INSERT INTO birds VALUES (0, '2024-01-05 22:00:00'), (1, '2024-01-06 03:00:00')",
    )
    assert [row[-1] for row in database.run(set_utc, query)] == ["class 0", "class 1"]
    if request.node.callspec.params["database"] == "mariadb":
        with pytest.raises(Exception, match="x may be a TIMESTAMP"):
            database.run(query)
    else:
        assert [row[-1] for row in database.run(query)] == ["class 0", "class 1"]
        assert not model.verify(db=database.url, table="birds").failed
    trained = treegen.train(db=database.url, table="birds", target="id", algorithm="cart", prune="none")
    assert trained.predict({"x": ["2024-01-05 22:00:00", "2024-01-06 03:00:00"]}).tolist() == [0, 1]


@pytest.mark.parametrize("database", ["duckdb"], indirect=True)
@pytest.mark.parametrize(
    ("training_values", "numbers"),
    [
        *[([1, 8], numbers) for numbers in ([1, 2], [1, 1], [7, 8], [1, 8], [7, None])],
        ([True, False], [1, 1]),
        (["1", "2", "5more"], [1, 1]),
    ],
    ids=str,
)
@pytest.mark.parametrize("arrow_type", [pa.float64(), pa.float32()], ids=str)
@pytest.mark.sampled
def test_duckdb_detects_nan_omitted_from_parquet_statistics(database, training_values, numbers, arrow_type, tmp_path):
    model = train_class_per_value([*training_values, None])
    cells = [*numbers, float("nan")] * 3
    pyarrow.parquet.write_table(pa.table({"x": pa.array(cells, arrow_type)}), tmp_path / "t.parquet", row_group_size=3)
    database.run(f"CREATE VIEW birds AS SELECT * FROM '{tmp_path / 't.parquet'}'")
    expected = [model.predict({"x": cell}) for cell in cells]
    query = model.emit("sql", dialect="duckdb", table="birds")
    for sql in (query, f"SELECT {model.emit('sql', dialect='duckdb', expression=True)} AS prediction FROM birds"):
        assert [row[-1] for row in database.run(sql)] == expected
        for label in set(expected):
            assert len(database.run(f"SELECT * FROM ({sql}) WHERE prediction = '{label}'")) == expected.count(label)
