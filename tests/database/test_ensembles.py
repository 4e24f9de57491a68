"""Large ensembles, scorecards, strict inputs and reasons on real engines."""

import re

import pytest
import sqlglot

import treegen
from tests import conformance
from tests.database.large_ensembles import make_large_ensemble, make_numeric_rows
from tests.database.test_engines import create_table, train_class_per_value
from tests.ensembles import make_ensemble_rows, make_random_ensemble
from tests.support import assert_verified, make_random_table, with_trino
from treegen import LimitError
from treegen.codegen.sql.dialects import DIALECTS
from treegen.codegen.sql.values import format_inline_table
from treegen.model.reasons import compute_leaf_reasons

without_spark = pytest.mark.parametrize(
    "database", ["sqlite", "duckdb", "postgres", "mysql", "mariadb", "clickhouse"], indirect=True
)


def run_scoring_query(database, model, frame, outputs, **options):
    """Load `frame` into `database`, score it with generated SQL, and return the `outputs` columns."""
    columns = {"id": list(range(len(frame)))}
    for name in model.inputs:
        cells = frame[name].astype(object).where(frame[name].notna(), None)
        columns[name] = [cell if isinstance(cell, float | bool | None) else str(cell) for cell in cells]
    storage = {"clickhouse": "ENGINE = Log", "spark": "USING parquet"}.get(database.dialect, "")
    rows = format_inline_table(DIALECTS[database.dialect], columns, "t")
    query = model.emit("sql", dialect=database.dialect, table="birds", guards=True, **options)
    settings = ["SET max_query_size = 10000000, max_ast_elements = 1000000"] if database.dialect == "clickhouse" else []
    return database.run(
        *settings,
        "DROP TABLE IF EXISTS birds",
        f"CREATE TABLE birds {storage} AS SELECT * FROM {rows}",
        f"SELECT {outputs} FROM ({query}) AS scored ORDER BY id",
    )


@without_spark
def test_staged_scores_add_trees_in_order(database):
    model = make_large_ensemble(1_100, 1, n_columns=3)
    frame = make_numeric_rows(40, 3)
    rows = run_scoring_query(database, model, frame, "*", probabilities=True)
    assert [row[-4] for row in rows] == model.predict_score(frame).tolist()
    assert len(rows[0]) == 8  # The partial sums are not among the columns.


@pytest.mark.parametrize("database", ["sqlite", "duckdb", "postgres"], indirect=True)
def test_multiclass_scores_are_staged_per_class(database):
    model = make_large_ensemble(1_210, 1, n_columns=3, n_classes=3)
    frame = make_numeric_rows(40, 3)
    rows = run_scoring_query(database, model, frame, "score_0, score_1, score_2")
    assert list(map(list, rows)) == model.predict_score(frame).tolist()


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
@pytest.mark.parametrize(("n_trees", "depth", "n_columns"), [(401, 4, 3), (30, 5, 300)])
def test_postgres_scores_repeated_rows_with_cached_subquery(database, n_trees, depth, n_columns):
    model = make_large_ensemble(n_trees, depth, n_columns)
    row = {f"x{index}": 0.5 for index in range(n_columns)}
    cells = ", ".join(f"0.5::float8 AS {name}" for name in row)
    rows = database.run(
        f"CREATE TABLE birds AS SELECT {cells} FROM generate_series(1, 500)",
        "ANALYZE birds",
        "SET jit = off",
        f"SELECT DISTINCT score FROM ({model.emit('sql', dialect='postgres', table='birds')}) AS scored",
    )
    assert rows == [(model.predict_score(row),)]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_sqlite_parser_accepts_deep_trees_in_stages(database, monkeypatch):
    monkeypatch.setattr("treegen.codegen.sql.scores._MAX_TREES_PER_STAGE", 1)
    monkeypatch.setattr("treegen.codegen.sql.query._LARGE_ENSEMBLE_LEAVES", 100)
    model = make_large_ensemble(3, 8)
    frame = make_numeric_rows(40)
    assert [row[0] for row in run_scoring_query(database, model, frame, "score")] == model.predict_score(frame).tolist()
    view = model.emit("sql", dialect="sqlite", table="birds", view="scored", probabilities=True, strict=True)
    assert len(database.run(view, "SELECT * FROM scored")) == 40


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_class_count_may_exceed_function_argument_limit(database):
    model = make_large_ensemble(130, 1, n_columns=2, n_classes=130)
    frame = make_numeric_rows(20, 2)
    assert [row[0] for row in run_scoring_query(database, model, frame, "prediction")] == model.predict(frame).tolist()


@pytest.mark.parametrize(
    ("size", "options", "limit"),
    [
        ((1_000, 1), {"dialect": "sqlite", "expression": True}, "1,000 deep"),
        ((1_000, 1), {"dialect": "duckdb", "expression": True}, "max_expression_depth"),
        ((500, 1), {"dialect": "mysql", "expression": True}, "thread_stack"),
        ((1_001, 1), {"dialect": "spark"}, "JVM"),
        ((60, 8), {"dialect": "bigquery"}, "the length of a query"),
        ((15, 8), {"dialect": "bigquery", "view": "scored"}, "the length of a view"),
        ((100, 8), {"dialect": "sqlserver"}, "65,535"),
        ((900, 1, 3, 900), {"dialect": "postgres", "probabilities": True}, "target list"),
    ],
    ids=str,
)
def test_oversized_model_error_names_engine_limit(size, options, limit):
    with pytest.raises(LimitError, match=limit):
        make_large_ensemble(*size).emit("sql", **options)


@pytest.mark.parametrize(
    ("dialect", "reader"), [("snowflake", "snowflake"), ("bigquery", "bigquery"), ("sqlserver", "tsql")]
)
def test_dialects_without_local_engine_parse(dialect, reader, monkeypatch):
    monkeypatch.setattr("treegen.codegen.sql.scores._MAX_TREES_PER_STAGE", 6)
    query = make_random_ensemble("scorecard", 1).emit("sql", dialect=dialect, reasons=2, strict=True, typed=True)
    assert "part2" in query and sqlglot.parse_one(query, read=reader)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_scorecard_has_one_case_per_rule(dialect):
    scorecard = make_random_ensemble("scorecard", 1)
    rules = re.findall(
        r"^ *\+ CASE WHEN .* THEN -?\d+ ELSE 0 END  /\* rule", scorecard.emit("sql", dialect=dialect), re.M
    )
    assert len(rules) == scorecard.n_rules


@pytest.mark.parametrize("model_kind", ["tree", "scorecard"])
def test_sql_reasons_match_model(database, model_kind):
    frame = make_ensemble_rows(5, 30)
    if model_kind == "tree":
        model = treegen.train(make_random_table(2), "y", algorithm="cart", prune="none", max_leaves=8)
        tree = model.ensemble.tree
        by_rule = {tree.rule_numbers[leaf]: names for leaf, names in compute_leaf_reasons(model.ensemble, 3).items()}
        expected = [by_rule[rule] for rule in model.predict_rule(frame)]
    else:
        model = make_random_ensemble("scorecard", 1, leaves=4)
        expected = model.predict_reasons(frame, 3).tolist()
    assert len(set(map(tuple, expected))) > 2
    rows = run_scoring_query(database, model, frame, "reason_1, reason_2, reason_3", reasons=3)
    assert rows == [(*texts, None, None, None)[:3] for texts in expected]


@pytest.mark.parametrize("database", ["sqlite", "duckdb", "postgres", "mariadb"], indirect=True)
@pytest.mark.parametrize("model_kind", ["tree", "scorecard number", "empty scorecard"])
@pytest.mark.sampled
def test_verify_and_standalone_query_check_reasons(database, model_kind):
    model = conformance.train_on_table("boundary")[0] if model_kind == "tree" else make_random_ensemble(model_kind, 1)
    assert_verified(model.verify(db=database.url, reasons=7))
    assert database.run(model.emit("sql", dialect=database.dialect, reasons=7, tests=True)) == []


def test_verify_detects_wrong_reason(tmp_path):
    model = conformance.train_on_table("boundary")[0]
    (tmp_path / "a.sql").write_text(model.emit("sql", dialect="duckdb", reasons=1).replace("'x'", "'z'"))
    assert "reason_1 is 'x', but this says 'z'" in model.verify(tmp_path / "a.sql")[0].details[0]


@pytest.mark.parametrize(("categories", "unseen"), [(["a", "b"], "A"), ([1, 2], "3")], ids=["text", "codes"])
@with_trino
def test_strict_sql_raises_on_unseen_category(database, categories, unseen):
    model = train_class_per_value([*categories, None], kind={"x": "category"})
    query = model.emit("sql", dialect=database.dialect, table="birds", strict=True)
    expression = model.emit("sql", dialect=database.dialect, expression=True, strict=True)
    create_table(database, "text", [*map(str, categories), None, ""])
    expected = [model.predict({"x": value}) for value in (*categories, None, None)]
    assert [row[-1] for row in sorted(database.run(query))] == expected
    create_table(database, "text", [unseen])
    for sql in (query, f"SELECT {expression} FROM birds"):
        with pytest.raises(Exception, match="x is not a category that training saw"):
            database.run(sql)


@without_spark
def test_strict_sql_validates_inputs_off_decision_path(database):
    frame = {"a": [0, 0, 0, 1, 1], "b": [1, 1, 1, 1, 2], "y": list("pppqr")}
    model = treegen.train(frame, "y", algorithm="cart", prune="none")
    assert model.explain({"a": 0, "b": 1}).prediction == model.predict({"a": 0, "b": 2})
    with pytest.raises(Exception, match="b is not a number"):
        run_scoring_query(database, model, make_numeric_rows(1).assign(a=0.0, b="many"), "prediction", strict=True)


@without_spark
def test_strict_scorecard_raises_only_on_unseen_category(database):
    model = make_random_ensemble("scorecard", 1, leaves=4)
    frame = make_ensemble_rows(1, 120)[:20]
    rows = run_scoring_query(database, model, frame, "score", strict=True)
    assert [row[0] for row in rows] == model.predict_score(frame).tolist()
    name = next(name for name in model.inputs if model.features[name] == "category")
    with pytest.raises(Exception, match="is not a category"):
        run_scoring_query(database, model, frame.assign(**{name: "new"}), "prediction", strict=True)


def test_spark_staged_scores_match_model(spark, monkeypatch):
    monkeypatch.setattr("treegen.codegen.sql.scores._MAX_TREES_PER_STAGE", 2)
    model = make_large_ensemble(5, 1, n_columns=2)
    frame = make_numeric_rows(20, 2)
    table = spark.createDataFrame(frame)
    expected = model.predict_score(frame).tolist()
    assert model.predict(table).toPandas()["score"].tolist() == expected
    table.createOrReplaceTempView("some_rows")
    assert spark.sql(model.emit("sql", dialect="spark", table="some_rows")).toPandas()["score"].tolist() == expected
