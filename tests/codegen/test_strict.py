"""--strict: every input is validated first, and an unseen category is an error."""

import json
import runpy

import jsonschema
import pytest

import treegen
from tests.codegen.backends import verify_backend
from tests.codegen.test_default_backends import RULES_SCHEMA
from tests.ensembles import make_ensemble_rows, make_random_ensemble
from tests.support import ROOT, load_generated_python, slow
from treegen.errors import OptionError

FAST_BACKENDS = ["python", "json", "javascript", "c", "jsonlogic"]
SLOW_BACKENDS = [pytest.param(name, marks=slow) for name in ("typescript", "java", "go", "rust", "csharp", "pandas")]


@pytest.fixture(scope="module")
def model():
    """Return a tree whose first rule reads only `size`."""
    table = {"size": [1, 1, 1, 1, 9, 9, 9, 9], "colour": list("rgbbrgrr"), "age": [1, 9, 1, 9, 1, 1, 1, 9]}
    model = treegen.train(table | {"y": list("aaaabcbd")}, "y", algorithm="cart", prune="none")
    assert set(model.inputs) == set(table)
    return model


@pytest.mark.parametrize("backend", FAST_BACKENDS + SLOW_BACKENDS)
def test_strict_backend_verifies_tree_and_ensemble(backend):
    tree = treegen.train(make_ensemble_rows(1), "y", algorithm="cart", prune="none")
    verify_backend(tree, backend, strict=True, data=make_ensemble_rows(2))  # These rows hold unseen categories.
    verify_backend(make_random_ensemble("boosted, two classes"), backend, strict=True)


def test_strict_code_checks_inputs_off_decision_path(model):
    lenient = load_generated_python(model)["predict"]
    strict = load_generated_python(model, strict=True)["predict"]
    row = {"size": 1, "colour": "b", "age": 1}
    assert strict(row) == strict(row | {"colour": None}) == "a"
    for change, message in (({"colour": "B"}, "colour has a category .* 'B'"), ({"age": "old"}, "age is not a number")):
        assert lenient(row | change) == "a"
        with pytest.raises(ValueError, match=message):
            strict(row | change)
    with pytest.raises(KeyError):
        strict({"size": 1})


@pytest.mark.parametrize(
    ("backend", "check"),
    [
        ("python", '    _number(row, "age")\n'),
        ("python", "    _check(row)\n"),
        ("json", ', "categories": ["b", "g", "r"]'),
    ],
)
def test_verify_detects_check_removed_from_strict_file(model, backend, check, tmp_path):
    path = tmp_path / ("rules.json" if backend == "json" else "predict.py")
    source = model.emit(backend, strict=True)
    path.write_text(source)
    assert model.verify(path).ok
    assert check in source
    path.write_text(source.replace(check, ""))
    assert "must raise an error" in model.verify(path)[0].details[0]


def test_strict_rules_match_json_schema(model):
    jsonschema.validate(json.loads(model.emit("json", strict=True)), RULES_SCHEMA)


@pytest.mark.parametrize("backend", ["dot", "mermaid", "perl"])
def test_backend_without_input_checks_rejects_strict(model, backend):
    with pytest.raises(OptionError, match=f"{backend} cannot check its inputs"):
        model.emit(backend, strict=True, templates=ROOT / "examples" / "templates")


def test_standalone_tests_pass_on_strict_code(model, tmp_path):
    (tmp_path / "predict.py").write_text(model.emit("python", strict=True))
    (tmp_path / "test_predict.py").write_text(model.emit("python", strict=True, tests=True))
    runpy.run_path(tmp_path / "test_predict.py")["test_the_code_matches_the_model"]()
