"""Quoting, case folding and mapping of table, column and view names."""

from dataclasses import replace

import pytest

import treegen
from tests.support import assert_verified
from treegen import OptionError

FAST_ENGINES = ["sqlite", "duckdb", "postgres", "mysql", "mariadb", "clickhouse"]
on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)


@pytest.fixture(scope="module")
def model():
    rows = {"Seniority": [1, 1, 9, 9], "Home": ["rent", "own", "rent", "own"], "y": list("abcc")}
    return treegen.train(rows, "y", algorithm="cart", prune="none")


def create_table(database, table, integer_column, text_column):
    text_type, storage = ("String", " ENGINE = Log") if database.dialect == "clickhouse" else ("TEXT", "")
    database.run(
        f"DROP TABLE IF EXISTS {table}",
        f"CREATE TABLE {table} ({integer_column} INTEGER, {text_column} {text_type}){storage}",
        f"INSERT INTO {table} VALUES (1, 'own'), (9, 'own')",
    )


def assert_predictions(database, query):
    assert sorted(database.run(query)) == [(1, "own", "b"), (9, "own", "c")]


@on_postgres
@pytest.mark.parametrize("columns", [("seniority", "home"), ('"Seniority"', '"Home"'), ('"Seniority"', "home")])
def test_query_reads_quoted_and_unquoted_columns(database, model, columns):
    create_table(database, "birds", *columns)
    assert_predictions(database, model.emit("sql", dialect="postgres", table="PUBLIC.BIRDS"))
    assert_predictions(database, model.emit("sql", db=database.url, table="Birds"))
    assert_verified(model.verify(db=database.url, table="Birds"))


@on_postgres
def test_typed_sql_reads_folded_columns(database, model, sql_file):
    create_table(database, "birds", "seniority", "home")
    sql_file.write_text(model.emit("sql", dialect="postgres", typed=True))
    assert_verified(model.verify(sql_file, db=database.url, table="birds"))


@on_postgres
def test_ensemble_sql_reads_folded_columns(database, model):
    create_table(database, "birds", "seniority", "home")
    forest = treegen.Model(replace(model.ensemble, kind="ensemble"))
    query = forest.emit("sql", dialect="postgres", table="birds")
    assert [row[-1] for row in sorted(database.run(query))] == ["b", "c"]


@on_postgres
def test_exact_column_name_takes_precedence_and_missing_column_raises(database, model):
    create_table(database, "birds", '"Seniority"', '"Home"')
    query = model.emit("sql", dialect="postgres", table="birds")
    assert sorted(row[-1] for row in database.run("ALTER TABLE birds ADD seniority int DEFAULT 0", query)) == ["b", "c"]
    create_table(database, "birds", "other", "home")
    with pytest.raises(Exception, match="no column Seniority"):
        database.run(query)


@on_postgres
def test_quoted_table_names_are_resolved(database, model):
    create_table(database, '"Loans"', "seniority", "home")
    create_table(database, '"LOANS"', '"SENIORITY"', "home")
    assert_predictions(database, model.emit("sql", dialect="postgres", table="Loans"))
    assert_predictions(database, model.emit("sql", db=database.url, table="LOANS"))
    assert_predictions(
        database, model.emit("sql", dialect="postgres", table='"LOANS"', column_map={"Seniority": "SENIORITY"})
    )
    assert "only 'SENIORITY'" in model.verify(db=database.url, table="LOANS")[0].details[0]


@on_postgres
def test_training_and_sql_resolve_folded_table(database):
    create_table(database, "birds", "seniority", "home")
    model = treegen.train(db=database.url, table="BIRDS", target="seniority")
    assert len(database.run(model.emit("sql", dialect="postgres"))) == 2


@on_postgres
def test_fold_names_applies_to_expression(database, model):
    create_table(database, "birds", "seniority", "home")
    expression = model.emit("sql", dialect="postgres", expression=True, fold_names=True)
    assert_predictions(database, f"SELECT *, {expression} FROM birds")


@pytest.mark.parametrize(
    ("options", "table", "column"),
    [
        ({"table": "analytics.public.loans"}, '"ANALYTICS"."PUBLIC"."LOANS"', '"SENIORITY"'),
        ({"table": "LOANS"}, '"LOANS"', '"Seniority"'),
        ({"table": "Loans", "fold_names": True}, '"LOANS"', '"SENIORITY"'),
        ({"table": '"loans"'}, '"loans"', '"Seniority"'),
        ({"dbt": "loans"}, "{{ ref('loans') }}", '"SENIORITY"'),
    ],
)
def test_snowflake_folds_to_upper_case(model, options, table, column):
    query = model.emit("sql", dialect="snowflake", **options)
    assert f"FROM {table} AS t" in query and f"t.{column}" in query


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('a."b.c"', '"a"."b.c"'),
        ("[a.b].`c``d`", '"a.b"."c`d"'),
        ('2024.1."x""y"', '"2024"."1"."x""y"'),
        ("it's -- my table", '"it\'s -- my table"'),
    ],
)
def test_table_names_are_parsed_and_quoted(model, table, expected):
    assert f"FROM {expected} AS t" in model.emit("sql", dialect="duckdb", table=table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "a..b"}, "not the name of a table"),
        ({"table": '"a'}, "never closed"),
        ({"column_map": {"Senority": "x"}}, "Did you mean 'Seniority'"),
        ({"column_map": {"Seniority": "home"}}, "would both read"),
        ({"column_types": {"Home": "blob"}}, "no column type"),
        ({"table": "birds", "view": "BIRDS"}, "what it reads"),
        ({"replace": True}, "needs --view"),
    ],
)
def test_invalid_names_are_rejected(model, options, message):
    with pytest.raises(OptionError, match=message):
        model.emit("sql", dialect="duckdb", **options)


@pytest.mark.parametrize("database", FAST_ENGINES, indirect=True)
def test_mapped_columns_are_read_verified_and_tested(database, model, sql_file):
    create_table(database, "birds", "years", "prediction")
    options = {"dialect": database.dialect, "column_map": {"Seniority": "years", "Home": "prediction"}}
    sql_file.write_text(query := model.emit("sql", table="birds", **options))
    assert_predictions(database, query)
    assert_verified(model.verify(sql_file, db=database.url, table="birds"))
    assert database.run(model.emit("sql", tests=True, **options)) == []


@pytest.fixture
def sql_file(tmp_path):
    return tmp_path / "scored.sql"


@pytest.mark.parametrize("database", FAST_ENGINES, indirect=True)
def test_replace_drops_view_but_not_table(database, model, sql_file):
    create_table(database, "birds", "Seniority", "Home")

    def run_emitted_sql(**options):
        sql_file.write_text(sql := model.emit("sql", dialect=database.dialect, table="birds", **options))
        database.run(*sql.split(";\n"))

    run_emitted_sql(view="scored")
    if database.dialect not in ("sqlite", "clickhouse"):
        run_emitted_sql(view="scored")
    run_emitted_sql(view="scored", replace=True, rule_number=True)
    assert len(database.run("SELECT * FROM scored")[0]) == 4
    assert_verified(model.verify(sql_file, db=database.url))
    create_table(database, "others", "Seniority", "Home")
    with pytest.raises(Exception, match=r"(?i)view|table"):
        run_emitted_sql(view="others", replace=True)
    assert len(database.run("SELECT * FROM others")) == 2


def test_verify_finds_table_among_comments_and_strings(tmp_path):
    model = treegen.train({"x": ["\nFROM a AS t", "b"], "y": ["p", "q"]}, "y", algorithm="cart", prune="none")
    source = model.emit("sql", dialect="duckdb").replace('FROM "data" AS t', 'from /* here */ main . "data" T')
    (tmp_path / "a.sql").write_text(source + "/*\nFROM old AS t\n*/;\n/* The end. */")
    assert_verified(model.verify(tmp_path / "a.sql"))
