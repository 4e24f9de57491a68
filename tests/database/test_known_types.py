"""SQL that omits the input checks that a known column type makes redundant."""

import datetime as dt
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import treegen
from tests.database.test_engines import create_table, has_column_type, train_class_per_value
from tests.support import assert_verified, make_random_table

NUMBERS = [-1e9, 0.1, np.nextafter(0.1, 1), 0.3, np.nextafter(0.3, 1), 2.0**53, 2.0**53 + 2, None]
TIMESTAMPS = [dt.datetime(2024, 1, 5), dt.datetime(2024, 1, 6), dt.datetime(2024, 1, 6, 3), None]
DECIMALS = ["0.1", "0.3", "0.300000000000000044"]
ZONED = ["2024-01-05 19:00:00-05:00", "2024-01-06 05:29:59+05:30"]
# Each case is (training values, {column kind: (stored texts, parsed values)}).
CASES = {
    "numbers": (
        NUMBERS,
        {
            "double": (["0.3", "NaN", "Infinity", None], [0.3, None, np.inf, None]),
            "float32": (["0.1"], [float(np.float32(0.1))]),
            "integer": ([str(2**53 + 1), str(2**53 + 2), None], [2**53 + 1, 2**53 + 2, None]),
            "decimal": (DECIMALS, list(map(Decimal, DECIMALS))),
            "text": (["9", "", "0.3"], [9, None, 0.3]),
        },
    ),
    "booleans": (
        [True, False, None],
        {"boolean": (["TRUE", "FALSE", None], [True, False, None]), "bit": (["1", "0"], [True, False])},
    ),
    "text": (["a", "A", "a ", None], {kind: (["A", "a ", "", "z"],) * 2 for kind in ("text", "caseless")}),
    "dates": (
        TIMESTAMPS,
        {
            "date": (["2024-01-05", "2024-01-06", None],) * 2,
            "timestamp": (["2024-01-06 02:59:59.5", "2024-01-06 03:00:00"],) * 2,
            "zoned": (ZONED, ZONED),
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_sql_specialized_to_table_matches_model(database, case, tmp_path):
    values, columns = CASES[case]
    model = train_class_per_value(values)
    if database.dialect == "spark":  # Spark is slow, and only these types change its SQL.
        columns = {kind: cells for kind, cells in columns.items() if kind in ("double", "integer", "boolean")}
    for kind, (texts, parsed_values) in columns.items():
        if not has_column_type(database, kind):
            continue
        if (database.dialect, kind) == ("mysql", "double"):  # MySQL has no NaN or infinity.
            texts = texts[::3]
            parsed_values = parsed_values[::3]
        create_table(database, kind, texts)
        query = model.emit("sql", db=database.url, table="birds")
        expected = [model.predict({"x": value}) for value in parsed_values]
        assert [row[-1] for row in sorted(database.run(query), key=lambda row: row[0])] == expected, kind
        if case == "numbers" and database.dialect != "sqlite":
            assert ("is not a number" in query) == (kind == "text")
        (tmp_path / "a.sql").write_text(query)
        assert_verified(model.verify(tmp_path / "a.sql", db=database.url, table="birds"))


@pytest.mark.parametrize("database", ["sqlite", "duckdb", "postgres", "mariadb"], indirect=True)
def test_typed_sql_passes_verification(database):
    frame = make_random_table(1, n_rows=60)
    model = treegen.train(frame, "y", algorithm="cart", prune="none")
    query = model.emit("sql", dialect=database.dialect, typed=True)
    assert "is not a number" not in query and "is not true" not in query
    assert_verified(model.verify(db=database.url, data=frame, typed=True))
    assert database.run(model.emit("sql", dialect=database.dialect, typed=True, tests=True)) == []


@pytest.mark.parametrize("database", ["duckdb"], indirect=True)
def test_verify_fails_after_column_type_changes(database, tmp_path):
    model = train_class_per_value(TIMESTAMPS)
    create_table(database, "timestamp", ["2020-01-01"])
    (tmp_path / "a.sql").write_text(model.emit("sql", db=database.url, table="birds"))
    create_table(database, "zoned", ["2020-01-01"])
    checks = model.verify(tmp_path / "a.sql", db=database.url, table="birds")
    assert "type timestamp for 'x'" in checks[0].details[0]


def test_typed_sql_detects_nan_omitted_from_parquet_statistics(tmp_path):
    model = train_class_per_value([1, 9, None])
    values = [1.0, np.nan, 2.0]
    pyarrow.parquet.write_table(pa.table({"x": values}), tmp_path / "a.parquet")
    query = model.emit("sql", dialect="duckdb", typed=True, table=f'"{tmp_path}/a.parquet"')
    assert [row[-1] for row in duckdb.connect().execute(query).fetchall()] == [model.predict({"x": x}) for x in values]


MISTYPED = {
    "numbers": {"text": ["9", "NA", ""]},
    "booleans": {"integer": ["1", "2"], "double": ["0.5"], "text": ["true", "yes"]},
    "dates": {"zoned": ZONED, "text": ZONED},
}


@pytest.mark.parametrize("database", ["sqlite", "duckdb", "postgres", "mariadb", "clickhouse"], indirect=True)
@pytest.mark.parametrize("case", MISTYPED)
def test_default_short_sql_never_gives_another_prediction_on_another_type(database, case):
    model = train_class_per_value(CASES[case][0], typed=True)
    query = model.emit("sql", dialect=database.dialect, table="birds")
    for kind, texts in MISTYPED[case].items():
        for text in texts if has_column_type(database, kind) else ():
            create_table(database, kind, [text])
            try:
                ((*_, actual),) = database.run(query)
            except Exception:  # The drivers share no base class.
                continue
            assert actual == model.predict({"x": text}), (kind, text)


def test_typed_training_source_gives_short_sql_unless_guards(tmp_path):
    frame = make_random_table(0)[["amount", "y"]]
    frame.to_csv(tmp_path / "rows.csv", index=False)
    frame.to_parquet(tmp_path / "rows.parquet")
    for source, is_short in ((frame, True), (tmp_path / "rows.parquet", True), (tmp_path / "rows.csv", False)):
        model = treegen.train(source, "y", algorithm="cart", prune="none")
        assert ("is not a number" not in model.emit("sql", dialect="postgres")) == is_short
        (tmp_path / "guarded.sql").write_text(model.emit("sql", dialect="duckdb", guards=True), "utf-8")
        assert "is not a number" in (tmp_path / "guarded.sql").read_text("utf-8")
        assert [(check.status, check.details) for check in model.verify(tmp_path / "guarded.sql")] == [("verified", ())]
