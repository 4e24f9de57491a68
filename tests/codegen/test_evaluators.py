"""Generated code under other runtimes and with other inputs than `verify` uses."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import treegen
from tests.codegen.backends import verify_backend
from tests.ensembles import make_ensemble_rows, make_random_ensemble
from tests.support import ROOT, require_installed
from treegen.codegen import ir

HARNESS = (ROOT / "templates" / "jsonlogic" / "harness.j2").read_text("utf-8")


def run_node(script):
    require_installed(shutil.which("node"), "node")
    return subprocess.run(["node", "-e", script], capture_output=True, encoding="utf-8")


@pytest.mark.parametrize("call", ["engine.run(logic, row)", "(compiled ??= engine.build(logic))(row)"])
@pytest.mark.parametrize("spec_name", ["tree", "scorecard", "boosted, three classes"])
def test_jsonlogic_verifies_under_json_logic_engine(spec_name, call, tmp_path):
    require_installed(run_node("require('json-logic-engine')").returncode == 0, "json-logic-engine")
    (tmp_path / "jsonlogic").mkdir()
    setup = 'const engine = new (require("json-logic-engine").LogicEngine)();\nlet compiled;\n'
    assert "jsonLogic.apply(logic, row)" in HARNESS
    Path(tmp_path, "jsonlogic/harness.j2").write_text(setup + HARNESS.replace("jsonLogic.apply(logic, row)", call))
    rows = make_ensemble_rows(0)
    model = (
        treegen.train(rows, "y", algorithm="cart", prune="none")
        if spec_name == "tree"
        else make_random_ensemble(spec_name)
    )
    verify_backend(model, "jsonlogic", templates=tmp_path, strict=spec_name == "scorecard")


@pytest.mark.parametrize("value", [[], [500]], ids=str)
def test_javascript_rejects_array_for_number(value, tmp_path):
    model = treegen.train({"amount": range(100), "flag": [False] * 50 + [True] * 50}, "flag")
    (tmp_path / "predict.mjs").write_text(model.emit("javascript"), "utf-8")
    module = json.dumps((tmp_path / "predict.mjs").as_uri())
    result = run_node(f"import({module}).then(({{ predict }}) => predict({{ amount: {value} }}))")
    assert "amount is not a number" in result.stderr


def test_internal_error_is_not_reported_as_template_error(penguins, tmp_path, monkeypatch):
    def lower_with_fault(*arguments, **options):
        return int("fault")

    monkeypatch.setattr(ir, "lower_tree", lower_with_fault)
    with pytest.raises(treegen.TreegenError, match="Internal error"):
        penguins.emit("python", templates=tmp_path)
