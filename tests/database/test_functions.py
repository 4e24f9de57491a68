"""Models as SQL functions, created and called on real engines."""

import pytest

import treegen
from tests import conformance
from tests.support import ROOT, assert_verified, slow
from treegen.codegen.render import render_artifact
from treegen.codegen.sql.dialects import DIALECTS
from treegen.codegen.sql.values import format_inline_table
from treegen.options import EmitOptions
from treegen.verification.batches import build_probe_suite
from treegen.verification.runners.sql import FixtureTable

ENGINES = [
    "duckdb",
    "postgres",
    "mysql",
    "mariadb",
    "clickhouse",
    pytest.param("spark", marks=slow),
    pytest.param("trino", marks=slow),
]


def call_function(database, model, **options):
    """Create the function, and return its value on each probe with the model's predictions for them."""
    dialect = DIALECTS[database.dialect]
    artifact = render_artifact(model.ensemble, "sql", dialect.name, EmitOptions(function="score_row", **options))
    batch = build_probe_suite(model.ensemble).common[0]
    table = FixtureTable(model.ensemble, artifact, dialect, batch)
    row_id = table.add_column("row_id", list(range(len(batch))), [])
    rows = table.apply_casts(format_inline_table(dialect, table.columns, "t"))
    arguments = ", ".join(f"t.{dialect.quote_identifier(name)}" for name in model.inputs)
    drop = ["DROP FUNCTION IF EXISTS score_row"] if database.dialect in ("mysql", "postgres") else []
    results = database.run(*drop, artifact.source, f"SELECT score_row({arguments}) FROM {rows} ORDER BY t.{row_id}")
    return [value for (value,) in results], batch.expected


@slow
@pytest.mark.parametrize("database", ["duckdb", "postgres", "mysql", "mariadb"], indirect=True)
def test_conformance(database):
    for name in conformance.TABLES:
        actual, expected = call_function(database, conformance.train_on_table(name)[0])
        assert actual == expected.labels.tolist(), name


@pytest.mark.parametrize("database", ENGINES, indirect=True)
def test_function_gives_decision_or_score(database):
    model = treegen.compile(ROOT / "tests" / "golden" / "policy" / "decision.policy")
    actual, expected = call_function(database, model)
    assert actual == expected.labels.tolist()
    actual, expected = call_function(database, model, score=True)
    assert list(map(int, actual)) == expected.scores[:, 0].tolist()
    (check,) = checks = model.verify(db=database.url, function="score_row", score=True)
    assert_verified(checks)
    assert check.details[0].startswith("Body only")


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_function_defines_generated_column(database):
    source = conformance.train_on_table("boundary")[0].emit("sql", dialect="postgres", function="label_of")
    create = "CREATE TABLE birds (x numeric, label text GENERATED ALWAYS AS (label_of(x)) STORED)"
    rows = database.run(source, create, "INSERT INTO birds VALUES (92), (94)", "SELECT label FROM birds ORDER BY x")
    assert rows == [("a",), ("b",)]


def test_verify_detects_edited_function(tmp_path):
    model = conformance.train_on_table("boundary")[0]
    (tmp_path / "f.sql").write_text(model.emit("sql", dialect="duckdb", function="predict").replace("93", "93.5"))
    assert model.verify(tmp_path / "f.sql").failed


def test_dialect_without_functions_is_refused():
    with pytest.raises(treegen.OptionError, match="For sqlite, use --expression"):
        conformance.train_on_table("boundary")[0].emit("sql", dialect="sqlite", function="f")
