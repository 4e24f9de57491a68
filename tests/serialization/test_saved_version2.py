"""Files that release 0.2.0 saved. Never regenerate them."""

import json
import pickle
from pathlib import Path

import pandas as pd
import pytest

import treegen
from tests.support import PENGUINS

SAVED = Path(__file__).parent / "saved"
DIRECTORIES = sorted(SAVED.glob("v2-*/"))


def assert_expected_outputs(model, directory):
    expected = json.loads((directory / "expected.json").read_text("utf-8"))
    rows = pd.read_csv(PENGUINS).iloc[::6]
    assert model.fingerprint == expected["fingerprint"]
    assert model.predict(rows).tolist() == expected["predictions"]
    if model.classes:
        for actual, probabilities in zip(model.predict_proba(rows).tolist(), expected["probabilities"], strict=True):
            assert actual == pytest.approx(probabilities, rel=1e-12)
    if model.kind == "tree":
        assert model.predict_rule(rows).tolist() == expected["rules"]
    else:
        assert model.predict_score(rows).tolist() == expected["scores"]


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_model_file_keeps_outputs_and_verifies_generated_files(directory, tmp_path):
    model = treegen.load(directory / "model.json")
    model.save(tmp_path / "migrated.json")
    migrated = treegen.load(tmp_path / "migrated.json")
    assert_expected_outputs(model, directory)
    assert_expected_outputs(migrated, directory)
    assert str(migrated) == json.loads((directory / "expected.json").read_text("utf-8"))["text"]
    assert migrated.verify(*(directory / name for name in ("predict.py", "predict.sqlite.sql", "rules.json"))).ok


@pytest.mark.parametrize(
    "name", ["tree", "constrained-tree", "regression-tree", "scorecard", "regression-scorecard"], ids=str
)
def test_emitted_policy_compiles_to_saved_model(name):
    directory = SAVED / f"v2-{name}"
    model = treegen.compile(directory / "model.policy")
    assert_expected_outputs(model, directory)
    assert "edited" not in str(model)


def test_written_policy_compiles_to_saved_predictions():
    directory = SAVED / "v2-written-policy"
    model = treegen.compile(directory / "model.policy", PENGUINS)
    assert not treegen.load(directory / "model.json").diff(model)


def test_pickle_keeps_outputs():
    directory = SAVED / "v2-tree"
    assert_expected_outputs(pickle.loads((directory / "model.pickle").read_bytes()), directory)
