import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treegen
from tests.support import make_random_table
from treegen import CorruptModelError, LimitError, TreegenError, UnsupportedModelError, limits
from treegen.serialization import model_file

SAVED = Path(__file__).parent / "saved"


@pytest.fixture(scope="module")
def content():
    model = treegen.train(make_random_table(0), "y", algorithm="cart", complexity=0.015)
    return model_file.dumps(model.ensemble)


@pytest.mark.parametrize(
    "options", [{"algorithm": "c45"}, {"algorithm": "id3", "class_weight": "balanced"}, {"classes": 0}], ids=str
)
def test_model_round_trips_through_file(options, tmp_path):
    frame = make_random_table(4, n_classes=options.get("classes", 3))
    model = treegen.train(frame, "y", **({"prune": "none"} if "classes" in options else options))
    model.save(tmp_path / "first")
    loaded = treegen.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert loaded.emit("python") == model.emit("python")
    assert (loaded.predict(frame) == model.predict(frame)).all()


@pytest.mark.parametrize("name", ["v1-classes", "v1-regression"])
def test_released_formats_keep_rules_and_fingerprint(name):
    """Add a pair of files for each new format version, and never regenerate the old ones."""
    model = treegen.load(SAVED / f"{name}.json")
    assert f"{model.fingerprint}\n{model}\n" == (SAVED / f"{name}.txt").read_text("utf-8")
    assert model.verify().ok


@pytest.mark.parametrize("directory", sorted(SAVED.glob("v1-*/")), ids=lambda directory: directory.name)
def test_version1_build_keeps_predictions_and_verifies(directory, tmp_path):
    """Each directory is the output of `build` in release 0.1.0, with its predictions for v1-rows.csv."""
    expected = json.loads((directory / "expected.json").read_text())
    rows = SAVED / "v1-rows.csv"
    treegen.load(directory / "model.json").save(tmp_path / "migrated.json")
    for model in map(treegen.load, (directory / "model.json", tmp_path / "migrated.json")):
        assert model.fingerprint == expected["fingerprint"] and model.score and model.rules()[0].training
        assert model.predict(rows).tolist() == expected["answers"]
        assert model.predict_rule(rows).tolist() == expected["rules"]
        assert not model.classes or model.predict_proba(rows).tolist() == expected["probabilities"]
    assert model.verify(*(directory / name for name in ("predict.py", "predict.sqlite.sql", "rules.json"))).ok


def test_newer_format_is_rejected(content):
    with pytest.raises(UnsupportedModelError, match=r"format 4.*newer treegen"):
        model_file.loads(content.replace(b'"version": 3', b'"version": 4').replace(b'"nodes"', b'"other"'), "m")


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "m").open("wb") as file:
        file.truncate(limits.MAX_MODEL_BYTES + 1)
    with pytest.raises(LimitError, match=f"{limits.MAX_MODEL_BYTES + 1:,}"):
        treegen.load(tmp_path / "m")


@pytest.mark.parametrize("children", [[0, 1], [1, 1], [1, 99999], [-1, 2], [2, 1], [1], []])
def test_cycles_and_invalid_child_indices_are_rejected(content, children):
    file = json.loads(content)
    file["nodes"][0]["children"] = children
    with pytest.raises(CorruptModelError):
        model_file.loads(json.dumps(file).encode(), "m")


def test_truncated_file_is_rejected(content):
    for length in range(0, len(content) - 2, 37):
        with pytest.raises(CorruptModelError):
            model_file.loads(content[:length], "m")


INVALID_NUMBERS = [-1, 0, 1, 2, 7, 10**30, 1e308, -0.5]
INVALID_STRINGS = ["", "x", "amount", "class", "day", "boolean", "date"]
INVALID_VALUES = st.sampled_from([None, True, *INVALID_NUMBERS, *INVALID_STRINGS, [], [[]], [0], ["a"], {}])


@settings(derandomize=True, max_examples=700, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_corrupted_file_raises_one_line_error_or_loads_working_model(content, data):
    file = json.loads(content)
    container = file
    key = data.draw(st.sampled_from([*file, *["nodes", "features"] * 8]))
    while isinstance(container[key], dict | list) and container[key] and data.draw(st.integers(0, 5)):
        container = container[key]
        key = data.draw(st.sampled_from(list(container) if isinstance(container, dict) else range(len(container))))
    if data.draw(st.integers(0, 4)):
        container[key] = data.draw(INVALID_VALUES)
    else:
        del container[key]
    try:
        model = treegen.Model(model_file.loads(json.dumps(file).encode(), "m"))
        texts = [str(model), model.emit("python"), model.emit("json"), model.emit("sql", dialect="duckdb")]
    except TreegenError as error:
        assert "\n" not in str(error)
    else:
        assert all(texts)
        assert model.predict([dict.fromkeys(model.inputs)])[0] == model.predict(dict.fromkeys(model.inputs))
