"""The other backends on their real toolchains, and user templates."""

import json
import shutil
import subprocess

import pytest

import treegen
from tests import conformance
from tests.codegen.backends import BACKENDS, select_supported_options, verify_backend
from tests.support import ROOT, load_generated_python, make_random_table, require_installed, run_generated_code, slow
from treegen.errors import OptionError, UnsupportedModelError


@pytest.mark.parametrize("name", conformance.TABLES)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.sampled
def test_backend_passes_conformance_table(backend, name):
    model, frame = conformance.train_on_table(name)
    verify_backend(model, backend, data=frame)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("backend", BACKENDS)
def test_backend_verifies_random_tree_with_each_output(backend, seed):
    frame = make_random_table(seed)
    model = treegen.train(frame, "y", algorithm=["cart", "c45", "id3", "cart"][seed], prune="none")
    name_options = select_supported_options(backend, function="classify", class_name="Birds")
    option_sets = [{}, {"probabilities": True}, {"rule_number": True}, name_options]
    verify_backend(model, backend, data=frame, **option_sets[seed])


@pytest.mark.parametrize("train_model", [conformance.train_deep_tree, conformance.train_wide_tree])
@pytest.mark.parametrize("backend", BACKENDS)
@slow
def test_backend_verifies_large_trees(backend, train_model):
    assert verify_backend(train_model(), backend, rule_number=True).leaves_reached == train_model().n_leaves


@pytest.mark.parametrize("backend", BACKENDS)
def test_verify_detects_edited_file(backend, tmp_path):
    model, _ = conformance.train_on_table("boundary")
    verify_backend(model, backend)
    (tmp_path / "deployed").write_text(model.emit(backend).replace(" 93", " 94"))
    assert model.verify(tmp_path / "deployed")[0].differing


@pytest.mark.parametrize(
    "backend", ["python", "javascript", *(pytest.param(name, marks=slow) for name in ("java", "pandas"))]
)
@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("boundary", [" 94 ", "9.2E1", "-inf", "Infinity", "nan", ".5"], ["12,5", "1_0", "0x10", "1d", "NA"]),
        ("months", ["2021-03", " 2021-04 ", "2021-03-31", "2021-04-01T00:00:00"], ["2021-13", "21-03", "202103"]),
        (
            "durations",
            ["1:30", "01:30:01.9", "-0:00:05", "1 day, 2:00:00", "3 days 00:00:00"],
            ["1:60", "90", "1:30 PM"],
        ),
        ("booleans", ["TRUE", "0", " false", "1.0"], ["yes", "2"]),
        (
            "timestamps",
            [
                "2024-01-05T10:00:00.999",
                "2024-01-05 05:00:01-05:00",
                "2024-01-05T15:30+0530",
                "2024-01-05 19:00:00+01",
                "2024-01-06",
            ],
            ["2024-02-30", "01/05/2024"],
        ),
    ],
)
def test_backend_parses_text_like_model(backend, name, valid, invalid):
    model, _ = conformance.train_on_table(name)
    verify_backend(model, backend)
    outputs = run_generated_code(model, backend, {"x": valid + invalid})
    assert outputs.predictions[: len(valid)] == [model.predict({"x": text}) for text in valid]
    assert all("x is not" in prediction for prediction in outputs.predictions[len(valid) :])


def test_missing_toolchain_is_reported_as_not_run(penguins, monkeypatch):
    monkeypatch.setenv("PATH", "")
    checks = penguins.verify(to=["c", "dot"])
    assert [check.status for check in checks] == ["not run"] * 2
    assert not checks


@pytest.mark.parametrize(("backend", "table"), [("jsonlogic", {"a.b": [1, 2]}), ("c", {"x": ["a\0", "b\0"]})])
def test_backend_rejects_unsupported_name_or_category(backend, table):
    with pytest.raises(UnsupportedModelError, match="cannot"):
        treegen.train(table | {"y": ["p", "q"]}, "y", prune="none").emit(backend)


def test_graphviz_parses_dot_file():
    require_installed(shutil.which("dot"), "Graphviz")
    model, _ = conformance.train_on_table("adversarial text")
    result = subprocess.run(["dot", "-Tjson"], input=model.emit("dot").encode(), capture_output=True, check=True)
    assert len(json.loads(result.stdout)["objects"]) == model.ensemble.tree.n_nodes


def test_mermaid_has_one_line_per_node_and_escapes_markup():
    model, _ = conformance.train_on_table("adversarial text")
    lines = model.emit("mermaid").splitlines()[2:]
    assert len(lines) == model.ensemble.tree.n_nodes
    assert all(line.count('"') in (2, 4) and "<" not in line.replace("<br>", "") for line in lines)


def test_user_directory_overrides_template(penguins, tmp_path):
    (tmp_path / "sql").mkdir()
    (tmp_path / "sql" / "inputs.j2").write_text("{{ pad }}-- {{ inputs | length }} inputs\n")
    assert f"-- {len(penguins.inputs)} inputs" in penguins.emit("sql", dialect="sqlite", templates=tmp_path)
    (tmp_path / "sql" / "inputs.j2").write_text("{{ nonsense }}")
    with pytest.raises(OptionError, match="'nonsense' is undefined"):
        penguins.emit("sql", dialect="sqlite", templates=tmp_path)


def test_user_directory_adds_backend(penguins):
    verify_backend(penguins, "perl", templates=ROOT / "examples" / "templates")


def test_user_python_template_can_include_builtin_templates(tmp_path):
    (tmp_path / "python").mkdir()
    (tmp_path / "python" / "main.j2").write_text(
        """# {{ stamp }}
from collections.abc import Mapping
from typing import Any, NamedTuple
{% set Row = "Mapping[str, Any]" %}
{% include "python/outputs.j2" %}
def predict_rule(row):
{% for line in model.lines %}
    {{ "if %s: " % line.test if line.test }}return {{ line.answer }}
{% endfor %}
{% include "python/readers.j2" %}
"""
    )
    model = treegen.train({"x": ["7", "p"], "y": ["a", "b"]}, "y", algorithm="cart", prune="none")
    assert load_generated_python(model, templates=tmp_path, rule_number=True)["predict"]({"x": 7}) == "a"
    with pytest.raises(OptionError, match="python cannot check its inputs"):
        model.emit("python", templates=tmp_path, strict=True)
