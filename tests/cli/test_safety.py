"""Commands preserve edits, file permissions and exit codes, and reject inapplicable options."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

import treegen
from tests.support import PENGUINS, run_cli
from treegen import TreegenError
from treegen.errors import FileError
from treegen.utils.output import open_atomic


@pytest.mark.parametrize("name", ["predict.py", "predict.sqlite.sql", "rules.json", "report.html", "model.json"])
@pytest.mark.sampled
def test_build_refuses_to_replace_edited_file(name, tmp_path):
    treegen.build(PENGUINS, "species", tmp_path, max_leaves=3)
    path = tmp_path / name
    edited = path.read_text("utf-8").replace("Adelie", "Emperor")
    path.write_text(edited, "utf-8")
    with pytest.raises(FileError, match=name):
        treegen.build(PENGUINS, "species", tmp_path, max_leaves=4)
    assert path.read_text("utf-8") == edited


def test_build_replaces_unedited_files(tmp_path):
    model = treegen.build(PENGUINS, "species", tmp_path, max_leaves=3).model
    (tmp_path / "predict.py").write_text(model.emit("python", probabilities=True), "utf-8", newline="\r\n")
    model.report(tmp_path / "report.html", data=PENGUINS)
    rebuilt = treegen.build(PENGUINS, "species", tmp_path, max_leaves=4).model
    assert rebuilt.fingerprint in (tmp_path / "predict.py").read_text("utf-8")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes")
@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_temporary_file_is_no_more_readable_than_target(mode, tmp_path):
    path = tmp_path / "scored.csv"
    path.touch()
    path.chmod(mode)
    with open_atomic(path) as stream:
        assert os.fstat(stream.fileno()).st_mode & 0o777 & ~mode == 0
    assert path.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("buffering", ["", "1"])
def test_closed_pipe_keeps_nonzero_exit_code_of_diff(buffering, penguins, tmp_path):
    penguins.save(tmp_path / "old.json")
    treegen.train(PENGUINS, "species", max_leaves=2).save(tmp_path / "new.json")
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "treegen", "diff", "old.json", "new.json"]
    result = subprocess.run(command, stdout=write_end, cwd=tmp_path, env=os.environ | {"PYTHONUNBUFFERED": buffering})
    os.close(write_end)
    assert result.returncode in (1, 141)


def test_extreme_statistic_in_model_file_is_clear_error(penguins, tmp_path):
    penguins.save(tmp_path / "model.json")
    document = json.loads((tmp_path / "model.json").read_text("utf-8"))
    document["nodes"][0]["rivals"][0][1] = 1e308
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(TreegenError, match="damaged"):
        treegen.load(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("call", "flag"),
    [
        (lambda model: model.predict(PENGUINS, missing=["year=999"]), "--missing"),
        (lambda model: model.predict(pd.read_csv(PENGUINS), missing=["unknown"]), "--missing"),
        (lambda model: model.predict(dict.fromkeys(model.inputs), decimal="comma"), "--decimal"),
        (lambda model: model.rules(encoding="cp1252"), "--encoding"),
        (lambda model: model.explain(dict.fromkeys(model.inputs), row=2), "--row"),
        (lambda model: model.emit("sql", dialect="sqlite", function="score"), "--function"),
        (lambda model: model.emit("python", package="zoo"), "--package"),
        (lambda model: model.emit("dot", probabilities=True), "--probabilities"),
        (lambda model: model.verify(class_name="Birds"), "--class-name"),
        (lambda model: treegen.train(PENGUINS, "species", bins=16), "--bins"),
    ],
)
def test_inapplicable_option_is_rejected(call, flag, penguins):
    with pytest.raises(TreegenError, match=flag):
        call(penguins)


def test_rules_output_follows_suffix(penguins, tmp_path):
    penguins.save(tmp_path / "model.json")
    assert run_cli("rules", "model.json", "-o", "rules.xlsx", cwd=tmp_path).returncode == 2
    assert not (tmp_path / "rules.xlsx").exists()
    run_cli("rules", "model.json", "-o", "rules.csv", cwd=tmp_path)
    assert len(pd.read_csv(tmp_path / "rules.csv")) == penguins.n_rules


def test_unknown_backend_error_lists_all_backends(penguins):
    with pytest.raises(TreegenError, match="'sql', 'typescript'"):
        penguins.emit("ts")


@pytest.mark.parametrize("command", [[], ["verify"], ["explain"]])
def test_help_shows_no_python_types(command):
    text = run_cli(*command, "--help").stdout
    assert "--help" in text
    assert not any(name in text for name in ("<bool>", "<list", "<str>", "<path>", "]......"))
