"""Checks report only what they covered, and statistics are dropped when their model changes."""

import enum
import json
import os
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.support import PENGUINS, load_generated_python, make_random_table, read_csv, replace_tree_fields, run_cli
from treegen import TreegenError

UNPRUNED = {"algorithm": "cart", "prune": "none"}


def make_rare_event_table(seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.integers(0, 100, 3000), "z": rng.integers(0, 100, 3000)})
    return frame.assign(
        y=np.where(rng.random(3000) < 0.02 + 0.15 * (frame.x > 70) + 0.1 * (frame.z > 50), "bad", "good")
    )


def test_diff_compares_probabilities_unless_answers_only(tmp_path):
    old, new = (treegen.train(make_rare_event_table(seed), "y") for seed in (0, 1))
    assert set(old.predict(make_rare_event_table())) == set(new.predict(make_rare_event_table())) == {"good"}
    old.save(tmp_path / "old")
    new.save(tmp_path / "new")
    assert run_cli("diff", tmp_path / "old", tmp_path / "new").returncode == 1
    assert run_cli("diff", tmp_path / "old", tmp_path / "new", "--answers-only").returncode == 0


def test_single_label_model_emits_and_verifies_probabilities(tmp_path):
    model = treegen.train(make_rare_event_table(), "y")
    source = model.emit("sql", dialect="sqlite")
    assert model.n_leaves > 2 and "probability_bad" in source and "predict_proba" in load_generated_python(model)
    (tmp_path / "predict.sql").write_text(re.sub(r"(WHEN input\S+ (?:<=|>) )\d+", r"\g<1>12", source, count=1))
    assert model.verify(tmp_path / "predict.sql").failed


def test_label_expression_counts_only_distinguishable_leaves():
    model = treegen.train(make_rare_event_table(), "y")
    (check,) = model.verify(to="sql", dialect="sqlite", expression=True)
    assert check.status == "verified" and check.leaves_reached == 1 < model.n_leaves


def test_every_rule_shows_event_rate():
    model = treegen.train(make_rare_event_table(), "y")
    assert model.event == "bad" and str(model).count("bad in ") == model.n_leaves
    assert all("rate of bad" in str(rule) and "lift for bad" in str(rule) for rule in model.rules())


def test_label_only_code_merges_adjacent_leaves_with_equal_predictions():
    frame = pd.DataFrame({"x": np.arange(400)})
    frame["y"] = np.where(frame.x >= 300, "c", np.where(frame.x % 10 < 1 + 2 * (frame.x >= 150), "b", "a"))
    model = treegen.train(frame, "y", **UNPRUNED, max_leaves=3, min_leaf=90)
    assert model.n_leaves == 3 and model.emit("python").count('return "a"') == 1 and model.verify().ok


def test_boolean_in_yes_no_column_raises_in_model_and_generated_code():
    frame = pd.DataFrame({"owner": ["yes", "no", "no"] * 5, "y": list("abb") * 5})
    model = treegen.train(frame, "y", **UNPRUNED)
    with pytest.raises(TreegenError, match="'owner'"):
        model.verify(data=frame.assign(owner=frame.owner == "yes"))
    with pytest.raises(ValueError, match="owner"):
        load_generated_python(model)["predict"]({"owner": True})


class Consent(str, enum.Enum):  # noqa: UP042 - Unlike a StrEnum's, its str() is not its value.
    YES = "yes"


def test_model_and_generated_code_accept_and_reject_same_values():
    model = treegen.train({"owner": ["yes", "no", "no"] * 5, "y": list("abb") * 5}, "y", **UNPRUNED)
    predict = load_generated_python(model)["predict"]
    record = {"owner": Consent.YES}
    assert model.predict(record) == model.predict([record, record])[0] == model.explain(record).prediction == "a"
    assert predict(record) == "a"
    for value in (["yes"], enum.Enum("Plain", "yes").yes, {"yes": 1}):
        with pytest.raises(TreegenError, match="owner"):
            model.predict([{"owner": value}, {"owner": value}])
        with pytest.raises(ValueError, match="owner"):
            predict({"owner": value})


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("built")
    treegen.build(PENGUINS, "species", directory, probabilities=True)
    return directory


def test_edited_model_file_drops_stale_statistics(build_directory, tmp_path):
    document = json.loads((build_directory / "model.json").read_text("utf-8"))
    next(node for node in document["nodes"] if "threshold" in node)["threshold"] += 3
    (tmp_path / "model.json").write_text(json.dumps(document))
    before = treegen.load(build_directory / "model.json")
    after = treegen.load(tmp_path / "model.json")
    assert before.score and before.checks and all(rule.training for rule in before.rules())
    assert not (after.score or after.checks or any(rule.training for rule in after.rules()))
    assert "edited" in after.emit("python") and before.checks[0].sha256[:12] not in after.report()


def mutate_number(text, rng, start=0):
    """Return `text` with one random number after `start` changed, slightly or greatly."""
    matches = list(re.finditer(r"(?<![\w.])\d+(\.\d+)?(?![\w.])", text[start:]))
    match = matches[rng.integers(len(matches))]
    value = float(match[0]) * rng.choice([0.5, 1.001]) if match[1] else int(match[0]) + 1
    return text[: start + match.start()] + str(value) + text[start + match.end() :]


def compute_outputs(source, records):
    namespace = {}
    try:
        exec(source, namespace)
        return [(namespace["predict"](record), namespace["predict_proba"](record)) for record in records]
    except Exception:
        return None


def test_verify_detects_source_mutations_that_change_outputs(build_directory, tmp_path):
    rng = np.random.default_rng(0)
    source = (build_directory / "predict.py").read_text("utf-8")
    (tmp_path / "model.json").write_bytes((build_directory / "model.json").read_bytes())
    model = treegen.load(tmp_path / "model.json")
    frame = read_csv(PENGUINS).dropna()
    records = frame.to_dict("records") + frame.apply(lambda column: rng.permutation(column)).to_dict("records")
    expected = compute_outputs(source, records)
    n_detected = 0
    for _ in range(25):
        mutated = mutate_number(source, rng, source.index("import"))
        (tmp_path / "predict.py").write_text(mutated, "utf-8")
        if compute_outputs(mutated, records) != expected:
            n_detected += 1
            assert not model.verify(tmp_path / "predict.py").ok, mutated
            assert [check.status for check in model.checks if check.name == "predict.py"] == ["not run"]
    assert n_detected >= 5


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled
def test_verify_and_diff_detect_model_mutations_that_change_outputs(seed, tmp_path):
    rng = np.random.default_rng(seed)
    frame = make_random_table(seed)
    model = treegen.train(frame, "y", **UNPRUNED, max_leaves=12)
    (tmp_path / "rules.json").write_text(model.emit("json", probabilities=True), "utf-8")
    tree = model.ensemble.tree
    n_detected = 0
    for name in ("threshold", "missing_branch", "unseen_branch", "category_branches", "class_indices", "value") * 3:
        array = getattr(tree, name).copy()
        if not len(array):
            continue
        index = rng.integers(len(array))
        if name == "threshold":
            array[index] = array[index] - abs(array[index]) // 2
        elif name == "value":
            array[index] = np.roll(array[index], 1)
        else:
            array[index] = 0 if array[index] else 1
        mutant = replace_tree_fields(model, **{name: array})
        same_predictions = (mutant.predict(frame) == model.predict(frame)).all()
        if not (same_predictions and np.array_equal(mutant.predict_proba(frame), model.predict_proba(frame))):
            n_detected += 1
            assert model.diff(mutant) and mutant.fingerprint != model.fingerprint
            assert not mutant.verify(tmp_path / "rules.json").ok
    assert n_detected


def test_terminated_verify_stops_subprocesses_and_deletes_temporary_files(tmp_path):
    model = treegen.train(PENGUINS, "species")
    temp_directory = tmp_path / "scratch"
    pid_file = tmp_path / "started"
    temp_directory.mkdir()
    model.save(tmp_path / "model.json")
    blocking_code = f"import os, time\nopen({str(pid_file)!r}, 'w').write(str(os.getpid()))\ntime.sleep(600)\n"
    (tmp_path / "predict.py").write_text(model.emit("python") + blocking_code)
    command = [sys.executable, "-m", "treegen", "verify", "model.json", "predict.py", "--data", PENGUINS]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temp_directory)}) as process:
        while process.poll() is None and not (pid_file.exists() and pid_file.read_text()):
            time.sleep(0.05)
        process.terminate()
    assert (process.returncode, list(temp_directory.iterdir())) == (143, [])
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


@pytest.mark.parametrize("n_rows", [50, 10_050])
def test_database_check_reports_sampling(n_rows, tmp_path):
    frame = pd.DataFrame({"x": range(n_rows), "y": [x > 20 for x in range(n_rows)]})
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        frame.to_sql("birds", connection, index=False)
    (check,) = treegen.train(frame, "y").verify(db=f"sqlite:///{tmp_path / 'a.db'}", table="birds")
    assert (check.status, check.rows) == ("verified", min(n_rows, 10_000))
    assert any(detail.startswith("Sampled") for detail in check.details) == (n_rows > 10_000)


def test_diff_lists_regions_with_rows_first():
    def train_model(labels):
        frame = pd.DataFrame({"x": np.arange(len(labels)) // 3, "y": list(labels)})
        return treegen.train(frame, "y", algorithm="cart", prune="none")

    # The prediction changes only at x=0, which has no rows. Probabilities change at x=2 and where x is missing.
    regions = train_model("aaabbbaab").diff(train_model("abbbbbaaa"), pd.DataFrame({"x": [2]})).regions
    assert [(region.rows, region.old == region.new) for region in regions] == [(1, True), (0, False), (0, True)]
