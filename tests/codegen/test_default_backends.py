"""Python, SQL and JSON rules match the model's predictions, and `verify` detects a mismatch."""

import csv
import json
import re
import sqlite3
import subprocess
import sys
from datetime import date
from decimal import Decimal
from enum import Enum
from importlib.resources import files
from pathlib import PurePath

import jsonschema
import numpy as np
import pandas as pd
import pytest
import sqlglot

import treegen
from tests import conformance
from tests.ensembles import make_ensemble_rows, make_random_ensemble
from tests.support import (
    PENGUINS,
    assert_verified,
    load_generated_python,
    make_random_table,
    read_csv,
    replace_tree_fields,
    slow,
)
from treegen.codegen.sql.dialects import DIALECTS
from treegen.errors import OptionError, UnsupportedModelError

RULES_SCHEMA = json.loads(files("treegen.codegen").joinpath("rules.schema.json").read_text())


def train_random_tree(seed):
    frame = make_random_table(seed, n_classes=0 if seed % 5 == 4 else 3)
    algorithm = "cart" if seed % 5 == 4 else ["cart", "id3", "c45"][seed % 3]
    return treegen.train(frame, "y", algorithm=algorithm, prune="none"), frame


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sampled
def test_default_backends_agree_on_random_trees_and_rows(seed):
    model, _ = train_random_tree(seed)
    unseen_rows = make_random_table(seed + 100)
    assert_verified(model.verify(data=unseen_rows, rule_number=seed % 2 == 0, probabilities=seed % 10 == 0))
    # Also call the code directly, with pandas' own scalar types.
    predict = load_generated_python(model)["predict"]
    records = unseen_rows.to_dict("records")
    assert (
        [predict(row) for row in records]
        == [model.predict(row) for row in records]
        == model.predict(unseen_rows).tolist()
    )
    jsonschema.validate(json.loads(model.emit("json")), RULES_SCHEMA)


@pytest.mark.parametrize("name", conformance.TABLES)
def test_default_backends_pass_conformance_table(name):
    model, frame = conformance.train_on_table(name)
    assert_verified(model.verify(data=frame, to=["python", "json"]))
    assert list(map(load_generated_python(model)["predict"], frame.to_dict("records"))) == model.predict(frame).tolist()


@pytest.mark.parametrize(
    "train_model", [pytest.param(conformance.train_deep_tree, marks=slow), conformance.train_wide_tree]
)
@slow
def test_default_backends_verify_large_trees(train_model):
    checks = train_model().verify(to=["python", "json"], rule_number=True)
    assert [(check.status, check.leaves_reached) for check in checks] == [("verified", train_model().n_leaves)] * 2


EDITS = {
    "predict.py": [
        ("206.5", "206.50000000000003"),
        ('return "Gentoo"', 'return "Adelie"'),
        ('not _number(row, "flipper_length_mm") <=', '_number(row, "flipper_length_mm") >'),
    ],
    "predict.sqlite.sql": [("206.5", "206.4"), ("'Gentoo'", "'Adelie'"), (" OR input.`flipper_length_mm` IS NULL", "")],
    "predict.duckdb.sql": [("> 206.5", ">= 206.5"), ("'Gentoo'", "'gentoo'"), (' OR "_flipper_length_mm" IS NULL', "")],
    "rules.json": [
        ("206.5", "206.6"),
        ('"prediction": "Gentoo"', '"prediction": "Adelie"'),
        ('206.5, "missing": true', '206.5, "missing": false'),
    ],
}


@pytest.mark.parametrize("edit_index", range(3), ids=["threshold", "label", "missing route"])
@pytest.mark.parametrize("file_name", EDITS)
@pytest.mark.sampled
def test_verify_detects_edit(file_name, edit_index, tmp_path):
    model = treegen.build(
        PENGUINS, "species", tmp_path, dialect=["sqlite", "duckdb"], algorithm="cart", criterion="entropy", prune="none"
    ).model
    path = tmp_path / file_name
    (before, after) = EDITS[file_name][edit_index]
    assert model.verify(path).ok
    assert before in path.read_text()
    path.write_text(path.read_text().replace(before, after, 1))
    (check,) = model.verify(path)
    assert check.status == "failed"
    assert "the model says" in check.details[0]


@pytest.mark.parametrize("seed", range(6))
def test_probes_detect_observable_threshold_or_routing_change(seed):
    from treegen.verification.batches import build_probe_suite

    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(0, 5, (60, 3)), columns=list("abc")).assign(y=rng.integers(0, 2, 60))
    model = treegen.train(frame, "y", algorithm="cart", prune="none")
    probes = build_probe_suite(model.ensemble).common[0].columns
    grid = pd.MultiIndex.from_product([[np.nan, *np.arange(0, 4.5, 0.25)]] * 3, names=list("abc")).to_frame()
    for node in np.flatnonzero(model.ensemble.tree.n_children):
        for field, change in (
            ("threshold", lambda t: t + 0.3),
            ("threshold", lambda t: t - 0.3),
            ("missing_branch", lambda m: 1 - m),
        ):
            values = getattr(model.ensemble.tree, field).copy()
            values[node] = change(values[node])
            altered = replace_tree_fields(model, **{field: values})
            if (altered.predict(grid) != model.predict(grid)).any():
                assert (altered.predict(probes) != model.predict(probes)).any(), (node, field)


@pytest.mark.parametrize("content", ["def predict(row:", "raise SystemExit", "def predict(row): return row['nope']"])
def test_verify_fails_on_broken_python(content, penguins, tmp_path):
    (tmp_path / "edited.py").write_text(content)
    assert penguins.verify(tmp_path / "edited.py").failed


def test_verify_accepts_query_wrapped_in_comments(penguins, tmp_path):
    source = "/* note */\n" * 40 + penguins.emit("sql", dialect="sqlite", view="v") + "; " + "-" * 60 + " end\n"
    (tmp_path / "edited.sql").write_text(source)
    assert penguins.verify(tmp_path / "edited.sql").ok


def test_build_writes_nothing_when_artifact_fails(tmp_path):
    (tmp_path / "templates" / "python").mkdir(parents=True)
    (tmp_path / "templates" / "python" / "main.j2").write_text("def predict(row): return 'Adelie'")
    result = treegen.build(PENGUINS, "species", tmp_path / "out", templates=tmp_path / "templates")
    assert result.checks.failed
    assert not (tmp_path / "out").exists()


def test_artifacts_parse_numeric_strings(penguins):
    expected = penguins.predict(PENGUINS).tolist()
    rows = list(csv.DictReader(PENGUINS.read_text().splitlines()))
    assert list(map(load_generated_python(penguins)["predict"], rows)) == penguins.predict(rows).tolist() == expected
    database = sqlite3.connect(":memory:")
    database.execute(f"CREATE TABLE penguins ({', '.join(f'{name} TEXT' for name in rows[0])})")
    database.executemany(
        f"INSERT INTO penguins VALUES ({', '.join('?' * len(rows[0]))})", [list(row.values()) for row in rows]
    )
    assert [row[-1] for row in database.execute(penguins.emit("sql", dialect="sqlite"))] == expected


def test_python_converts_numeric_types_like_model():
    model = treegen.train(
        {"x": [0.1, np.nextafter(0.1, 1), 0.3, np.nextafter(0.3, 1), 2**53, 2**53 + 2, None], "y": list("abcdefg")},
        "y",
        algorithm="cart",
        prune="none",
    )
    predict = load_generated_python(model)["predict"]
    cases = [
        (np.float32(0.1), "b"),
        (np.float64(0.1), "a"),
        (Decimal("0.3"), "c"),
        (2**53 + 1, "e"),
        (np.int64(2**53 + 1), "e"),
        (" 0.3 ", "c"),
    ]
    for value, label in [
        *cases,
        *((missing, "g") for missing in (None, pd.NA, pd.NaT, np.nan, np.float32("nan"), "", Decimal("NaN"))),
    ]:
        assert predict({"x": value}) == model.predict({"x": value}) == model.predict([{"x": value}])[0] == label, value
    for invalid in ("12,5", "1_0", "NA", "١٢", "0x10"):
        for function in (predict, model.predict, lambda row: model.predict([row])):
            with pytest.raises(ValueError, match=r"x.* is not a number"):
                function({"x": invalid})
    with pytest.raises(KeyError):
        predict({})


def test_python_returns_probabilities_and_rule_numbers(penguins):
    namespace = load_generated_python(penguins, probabilities=True, function="classify")
    row = read_csv(PENGUINS).iloc[7].to_dict()
    assert namespace["classify_proba"](row) == dict(zip(penguins.classes, penguins.predict_proba(row), strict=True))
    assert namespace["classify_rule"](row) == penguins.predict_rule(row)


def test_generated_python_passes_ruff_and_mypy(tmp_path, penguins):
    models = [penguins, train_random_tree(1)[0], *(conformance.train_on_table(name)[0] for name in conformance.TABLES)]
    for index, model in enumerate(models):
        (tmp_path / f"plain_{index}.py").write_text(model.emit("python"), "utf-8")
    tree = treegen.train(make_ensemble_rows(0), "y", algorithm="cart", prune="none")
    spec_names = ("scorecard", "boosted, three classes")
    for index, model in enumerate([tree, *map(make_random_ensemble, spec_names)]):
        (tmp_path / f"strict_{index}.py").write_text(model.emit("python", strict=True), "utf-8")
    (tmp_path / "outputs.py").write_text(penguins.emit("python", probabilities=True))
    for tool in (
        ["ruff", "check", "--isolated", "--no-cache", "--output-format=concise"],
        ["mypy", "--strict", "--config-file="],
    ):
        result = subprocess.run([sys.executable, "-m", *tool, "."], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout


def test_mypy_checks_callers_against_generated_types(tmp_path, penguins):
    (tmp_path / "predict.py").write_text(penguins.emit("python"), "utf-8")
    (tmp_path / "app.py").write_text(
        "from predict import Row, predict\n"
        "def untyped(row: dict[str, object]) -> str: return predict(row)\n"
        "def typed(row: Row) -> str: return predict(row)\n"
        "def no_such_class(row: Row) -> bool: return predict(row) == 'Emperor'\n"
        "def no_such_column(row: Row) -> object: return row['wingspan']\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "app.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"app.py:(\d): error", output) == ["4", "5"], output


def test_python_converts_values_to_text_like_model():
    model = treegen.train({"x": ["7", "2024-01-05", "p"], "y": list("abc")}, "y", algorithm="cart", prune="none")
    predict = load_generated_python(model)["predict"]
    for value in (7, 7.0, np.int64(7), Decimal(7), date(2024, 1, 5), PurePath("p"), pd.NA):
        assert predict({"x": value}) == model.predict({"x": value}), value
    for value in (True, np.True_, ["p"], np.array([7]), b"p", Enum("Letter", "p").p, object()):
        with pytest.raises(ValueError, match="x is not text"):
            predict({"x": value})


def test_standalone_pytest_file_fails_after_code_edit(tmp_path):
    model, _ = conformance.train_on_table("missing on the low side")
    (tmp_path / "test_predict.py").write_text(model.emit("python", tests=True))
    for threshold, status in ((" 5:", 0), (" 5.5:", 1)):
        (tmp_path / "predict.py").write_text(model.emit("python").replace(" 5:", threshold))
        assert (
            subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True).returncode
            == status
        )


@pytest.mark.parametrize(
    ("dialect", "sqlglot_dialect"), [("snowflake", "snowflake"), ("bigquery", "bigquery"), ("sqlserver", "tsql")]
)
@pytest.mark.parametrize(
    "options", [{}, {"view": "a.b"}, {"probabilities": True}, {"expression": True}, {"tests": True}], ids=str
)
@pytest.mark.sampled
def test_dialect_without_local_engine_parses(dialect, sqlglot_dialect, options):
    for model in (
        train_random_tree(0)[0],
        conformance.train_on_table("adversarial text")[0],
        conformance.train_on_table("edge-case names")[0],
    ):
        (statement,) = sqlglot.parse(model.emit("sql", dialect=dialect, **options), read=sqlglot_dialect)
        assert set(model.inputs) <= {column.name for column in statement.find_all(sqlglot.exp.Column)}


@pytest.mark.parametrize("options", [{}, {"expression": True}], ids=str)
def test_sqlserver_case_depth_is_at_most_ten(options):
    def compute_case_depth(node):
        return (compute_case_depth(node.parent) if node.parent else 0) + isinstance(
            node, sqlglot.exp.Case | sqlglot.exp.Nullif
        )

    statement = sqlglot.parse_one(
        conformance.train_complete_tree().emit("sql", dialect="sqlserver", **options), read="tsql"
    )
    assert 6 < max(map(compute_case_depth, statement.find_all(sqlglot.exp.Case))) <= 10


@pytest.mark.parametrize("dialect", DIALECTS)
def test_sql_escapes_template_syntax_in_categories(dialect):
    source = conformance.train_on_table("adversarial text")[0].emit("sql", dialect=dialect, expression=True)
    assert "{{" not in source and "{%" not in source and "${" not in source


@pytest.mark.parametrize(
    ("dialect", "table", "error_type", "message"),
    [
        ("sqlite", {"x": ["a\0", "b\0"]}, UnsupportedModelError, "NUL"),
        ("postgres", {"x": ["a\0", "b\0"]}, UnsupportedModelError, "NUL"),
        ("spark", {"${x}": [1, 2]}, UnsupportedModelError, "cannot have a column"),
        ("duckdb", {"": [1, 2]}, UnsupportedModelError, "cannot have a column"),
        ("mysql", {"x ": [1, 2]}, UnsupportedModelError, "cannot have a column"),
        (None, {"x": [1, 2]}, OptionError, "--dialect"),
    ],
)
def test_sql_rejects_unsupported_text_or_missing_dialect(dialect, table, error_type, message):
    model = treegen.train(table | {"y": ["p", "q"]}, "y", algorithm="cart", prune="none")
    with pytest.raises(error_type, match=message):
        model.emit("sql", dialect=dialect)


def test_output_column_does_not_shadow_input():
    assert "AS `prediction_1`" in conformance.train_on_table("edge-case names")[0].emit("sql", dialect="sqlite")


def test_artifact_header_contains_fingerprint(penguins):
    for source in (penguins.emit("python"), penguins.emit("json"), penguins.emit("sql", dialect="duckdb")):
        assert penguins.fingerprint in source[:200]
