"""Every command, backend and dialect reproduces a model's outputs or rejects the model with a specific error."""

import pytest
import sqlglot
from typer.testing import CliRunner

import treegen
from tests.codegen.backends import FAST_BACKENDS, SLOW_BACKENDS, verify_backend
from tests.invariants.models import CASES, REPRESENTATIVE_CASES, build_model, generate_rows, parametrize_cases
from tests.support import assert_verified, slow, with_trino
from treegen.cli.main import app
from treegen.codegen.backend import get_template_loader
from treegen.codegen.sql.dialects import DIALECTS
from treegen.utils.logging import logger

COMMANDS = {
    "sizes": "sizes model.json",
    "cutoff": "cutoff model.json 0.3 -o new.json",
    "refresh": "refresh model.json rows.csv -o new.json",
    "emit": "emit model.json --to policy -o model.policy",
    "compile": "compile model.policy --data rows.csv -o new.json",
    "verify": "verify model.json model.policy",
    "predict": "predict model.json rows.csv --reasons 2 -o scored.csv",
    "rules": "rules model.json --data rows.csv",
    "explain": "explain model.json rows.csv --row 3",
    "evaluate": "evaluate model.json rows.csv --by plan",
    "plot": "plot model.json -o model.svg",
    "report": "report model.json --data rows.csv --by plan -o report.html",
    "diff": "diff model.json model.json --data rows.csv",
    "monitor": "monitor model.json rows.csv --by plan",
    "prove": "prove model.json --file claims.txt",
    "bins": "bins model.json --data rows.csv",
}
DIAGRAM_BACKENDS = ["dot", "mermaid"]

CASES_FOR_SLOW_ENGINES = ["tree, multiclass", "lightgbm", "rule list, reasons", "policy", "scorecard, poisson"]


def list_refused_commands(model):
    refused = set()
    if not model.sizes:
        refused.add("sizes")
    if not model.classes or (len(model.classes) > 2 and not model.ensemble.scorer.is_standalone):
        refused.add("cutoff")
    if not (model.ensemble.scorer.has_points and model.classes):
        refused.add("bins")
    if model.kind == "ensemble":
        refused |= {"refresh", "emit", "compile", "verify", "rules"}
    if model.ensemble.scorer.kind == "ensemble":
        refused.add("refresh")
    return refused


def build_output_options(model):
    return {"probabilities": bool(model.classes), "rule_number": model.ensemble.is_standalone}


def test_suite_covers_every_command_and_backend():
    commands = {command.name for command in app.registered_commands}
    assert commands == {*COMMANDS, "build", "train", "gains", "import"}  # These four read no treegen model.
    assert set(get_template_loader(None).list_backends()) == {
        *FAST_BACKENDS,
        *SLOW_BACKENDS,
        *DIAGRAM_BACKENDS,
        "excel",
        "python",
        "sql",
        "json",
    }


@parametrize_cases(CASES)
@pytest.mark.sampled
def test_every_command_succeeds_or_rejects_model(name, tmp_path, monkeypatch):
    model = build_model(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger, "handlers", [])  # The command line installs its own handler.
    monkeypatch.setattr(logger, "propagate", True)
    model.save("model.json")
    generate_rows().to_csv("rows.csv", index=False)
    subject = "the probability is at least 0" if len(model.classes) == 2 else "the score is above -1e12"
    (tmp_path / "claims.txt").write_text(f"# A claim that holds for every model.\n{subject}\n")
    results = {command: CliRunner().invoke(app, line.split()) for command, line in COMMANDS.items()}
    failures = {command: result.exception for command, result in results.items() if result.exit_code}
    assert failures.keys() == list_refused_commands(model), failures
    assert all(isinstance(error, treegen.TreegenError) and "Internal" not in str(error) for error in failures.values())


@parametrize_cases(CASES)
@pytest.mark.sampled
def test_default_backends_match_all_outputs_on_supplied_rows(name):
    model = build_model(name)
    options = build_output_options(model) | {"reasons": 2}
    checks = model.verify(data=generate_rows(seed=1)[:200], **options)
    assert_verified(checks)
    assert [(check.rows, check.details) for check in checks] == [(200, ())] * 4


@slow
@pytest.mark.parametrize("backend", [*FAST_BACKENDS, *SLOW_BACKENDS])
@pytest.mark.parametrize("name", REPRESENTATIVE_CASES)
def test_every_language_matches_all_outputs(name, backend):
    model = build_model(name)
    if backend == "jsonlogic" and model.ensemble.transform.link == "exp":
        with pytest.raises(treegen.errors.UnsupportedModelError, match="no exp"):
            model.emit(backend)
        return
    options = {} if backend == "jsonlogic" and model.kind not in ("tree", "rule list") else build_output_options(model)
    options |= {} if backend == "jsonlogic" else {"reasons": 2}
    assert verify_backend(model, backend, data=generate_rows(seed=1)[:50], **options).rows == 50


@slow
@with_trino
def test_every_engine_matches_all_outputs(database):
    for name in CASES_FOR_SLOW_ENGINES if database.dialect in ("spark", "trino") else REPRESENTATIVE_CASES:
        model = build_model(name)
        options = build_output_options(model) | {"reasons": 2}
        assert_verified(model.verify(db=database.url, **options))


@slow
@pytest.mark.parametrize("name", REPRESENTATIVE_CASES)
def test_workbook_matches_all_outputs_or_is_refused(name):
    model = build_model(name)
    scorer = model.ensemble.scorer
    if scorer.is_standalone or scorer.has_integer_scores:
        assert verify_backend(model, "excel", data=generate_rows(seed=1)[:50]).rows == 50
    else:
        with pytest.raises(treegen.UnsupportedModelError, match="Excel"):
            model.emit("excel")


@parametrize_cases(CASES)
def test_every_dialect_and_diagram_is_emitted(name):
    model = build_model(name)
    for dialect in ("snowflake", "bigquery", "sqlserver"):
        source = model.emit("sql", dialect=dialect, **build_output_options(model))
        assert sqlglot.parse_one(source, read=DIALECTS[dialect].sqlglot_name or dialect).named_selects
    for backend in DIAGRAM_BACKENDS:
        if model.ensemble.is_standalone:
            assert model.fingerprint in model.emit(backend)
        else:
            with pytest.raises(treegen.TreegenError, match=backend):
                model.emit(backend)
