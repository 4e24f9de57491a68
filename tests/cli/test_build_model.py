"""`build` on a saved model or a policy, and flags from a --config file."""

import json

import pytest
from typer.testing import CliRunner

import treegen
from tests.support import PENGUINS, ROOT
from treegen.cli.main import app
from treegen.utils.logging import logger

GOLDEN = ROOT / "tests" / "golden"


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger, "handlers", [])  # The command line installs its own handler.
    monkeypatch.setattr(logger, "propagate", True)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("source", ["scorecard/model.json", "policy/decision.policy"])
def test_build_verifies_saved_model_on_rows(invoke, source, tmp_path):
    result = invoke("build", GOLDEN / source, "-o", "out", "--data", PENGUINS, "--dialect", "duckdb")
    assert result.exit_code == 0 and "0 differing of 344 rows" in result.stdout
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"model.json", "report.html", "predict.py", "predict.duckdb.sql", "rules.json"}
    assert all(check.status != "failed" for check in treegen.load("out/model.json").checks)


def test_build_leaves_its_input_unchanged(invoke, tmp_path):
    content = (GOLDEN / "tree" / "model.json").read_bytes()
    (tmp_path / "model.json").write_bytes(content)
    assert invoke("build", "model.json", "-o", ".").exit_code == 0
    assert (tmp_path / "model.json").read_bytes() == content and (tmp_path / "predict.py").exists()


def test_training_options_are_refused_for_saved_model(invoke):
    with pytest.raises(treegen.OptionError, match="already trained, so it takes no --max-depth"):
        invoke("build", GOLDEN / "tree" / "model.json", "-o", "out", "--max-depth", "2")
    with pytest.raises(treegen.OptionError, match="--target"):
        invoke("build", PENGUINS, "-o", "out")


def test_config_holds_flags_and_flags_win(invoke, tmp_path):
    (tmp_path / "treegen.toml").write_text(
        '[train]\ntarget = "sex"\nmax-leaves = 2\njson = true\nignore = ["year"]\nmonotone = {body_mass_g = "down"}\n'
        '[emit]\nto = "go"\n'
    )
    summary = json.loads(
        invoke("train", PENGUINS, "-o", "m.json", "--config", "treegen.toml", "--max-leaves", "3").stdout
    )
    assert summary["target"] == "sex" and "year" not in summary["features"]
    assert summary["options"]["max_leaves"] == 3 and summary["options"]["monotone"] == {"body_mass_g": "down"}
    assert "package model" in invoke("emit", "m.json", "--config", "treegen.toml").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[emit]\ndialekt = 'x'", "dialekt"),
        ("[emitt]\nto = 'go'", "emitt"),
        ("to = 'go'", "under the table of a command"),
        ("[emit]\nstrict = 'no'", "true or false"),
        ("[emit", "not valid TOML"),
    ],
)
def test_invalid_config_is_named(invoke, text, message, tmp_path):
    (tmp_path / "treegen.toml").write_text(text)
    with pytest.raises(treegen.OptionError, match=message):
        invoke("emit", GOLDEN / "tree" / "model.json", "--config", "treegen.toml")
