"""Proofs, equivalence and counterfactuals, compared with brute force over every cell of small models."""

import itertools
import json
import math
import subprocess
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.invariants.models import compile_text
from tests.support import require_package, run_cli, slow
from treegen.errors import OptionError

SEEDS = [0, pytest.param(1, marks=slow), pytest.param(2, marks=slow)]
KINDS = ["tree", "rule list", "scorecard", "bank card", "multiclass card", "regression card", "lightgbm"]
KINDS += ["multiclass lightgbm", "forest", "policy, scorecard", "policy, tree", "policy, lightgbm"]
# Training values are the integers 0 to 4, so these values reach every cell of every model.
NUMBERS = [-1.0, 0.0, 0.25, 0.75, 1.0, 1.25, 1.75, 2.0, 2.25, 2.75, 3.0, 3.25, 3.75, 4.0, 9.0, None]
GRID = pd.DataFrame(itertools.product(NUMBERS, NUMBERS, ["a", "b", "c", "new", None]), columns=["x", "y", "c"])
CONDITIONS = {
    "": GRID.index >= 0,
    "if x is above 2 then ": GRID.x > 2,
    "if y is at most 1 and c is not a then ": (GRID.y <= 1) & (GRID.c != "a") & GRID.c.notna(),
    "if x is missing or c is b then ": GRID.x.isna() | (GRID.c == "b"),
}
POLICY = """predict decision
use model "inner.json"
if x is below 1 and c is b then decline
if the probability is below 0.3 then approve
if the probability is below 0.6 and y is above 2 then refer
otherwise decline
"""


@cache
def build_model(kind, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.integers(0, 5, 500), "y": rng.integers(0, 5, 500), "c": rng.choice([*"abc"], 500)})
    rows["y"] = rows.y.mask(rng.random(500) < 0.1)
    signal = rows.x * rng.normal(0.8) + rows.y.fillna(2).map(dict(enumerate(rng.normal(size=5)))) + (rows.c == "a")
    signal = signal - signal.median() + rng.normal(size=500)
    target = np.where(signal > 0.3, "bad", "good")
    if "multiclass" in kind:
        target = np.array(["good", "fair", "bad"])[np.digitize(signal, [-0.7, 0.7])]
    if kind.startswith("policy"):
        return compile_text(POLICY, inner=build_model(kind.removeprefix("policy, "), seed))
    if "lightgbm" in kind:
        require_package("lightgbm")
        import lightgbm

        inputs = rows.astype({"c": "category"})
        estimator = lightgbm.LGBMClassifier(n_estimators=4, num_leaves=4, learning_rate=0.5, verbose=-1, n_jobs=1)
        return treegen.from_lightgbm(estimator.fit(inputs, target), "t", data=inputs, event="bad")
    if kind == "forest":
        require_package("sklearn")
        from sklearn.ensemble import RandomForestClassifier

        estimator = RandomForestClassifier(4, max_depth=3, random_state=0).fit(rows[["x", "y"]], target)
        return treegen.from_sklearn(estimator, "t", data=rows[["x", "y"]], event="bad")
    if kind == "regression card":
        return treegen.train(rows.assign(t=signal), "t", algorithm="scorecard", max_rules=6)
    options = {"tree": {}, "rule list": {"algorithm": "rules"}, "bank card": {"algorithm": "scorecard", "pdo": 30}}
    return treegen.train(rows.assign(t=target), "t", event="bad", **options.get(kind, {"algorithm": "scorecard"}))


def compute_outputs(model, rows):
    """Return each subject of a claim, as an array with one value per row."""
    scores = np.asarray(model.predict_score(rows), float)
    if not model.classes:
        return {"the score": scores, "the prediction": model.predict(rows)}
    event = model.classes.index("bad")
    return {
        "the score": scores if scores.ndim == 1 else scores[:, event],
        "the probability": model.predict_proba(rows)[:, event],
    }


def list_conditions(model):
    return {text: np.asarray(mask) for text, mask in CONDITIONS.items() if " c " not in text or "c" in model.features}


def assert_status(model, claim, is_true):
    (result,) = model.prove(claim)
    assert result.status == ("proved" if is_true else "refuted"), claim
    return result


@pytest.mark.parametrize("seed", SEEDS[:2])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "regression card"])
def test_decision_claims_agree_with_brute_force(kind, seed):
    model = build_model(kind, seed)
    predictions = model.predict(GRID)
    for (prefix, mask), label in itertools.product(list_conditions(model).items(), model.decisions):
        assert_status(model, f"{prefix}not {label}", (predictions[mask] != label).all())
        result = assert_status(model, f"{prefix}{label}", (predictions[mask] == label).all())
        assert result.counterexample is None or model.predict(result.counterexample) != label


@pytest.mark.parametrize("seed", SEEDS[:2])
@pytest.mark.parametrize("kind", KINDS)
def test_bounds_are_exact_to_one_double(kind, seed):
    model = build_model(kind, seed)
    outputs = compute_outputs(model, GRID)
    if "multiclass" in kind:
        del outputs["the probability"]
    for (prefix, mask), (subject, values) in itertools.product(list_conditions(model).items(), outputs.items()):
        low = float(values[mask].min())
        high = float(values[mask].max())
        assert_status(model, f"{prefix}{subject} is at most {high!r}", True)
        assert_status(model, f"{prefix}{subject} is below {high!r}", False)
        assert_status(model, f"{prefix}{subject} is at least {low!r}", True)
        assert_status(model, f"{prefix}{subject} is at least {math.nextafter(low, math.inf)!r}", False)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_pair_claims_agree_with_brute_force(kind, seed):
    model = build_model(kind, seed)
    shape = (len(NUMBERS), len(NUMBERS), 5)
    for subject, values in compute_outputs(model, GRID).items():
        for axis, name in enumerate("xy"):
            steps = np.diff(np.delete(values.reshape(shape), -1, axis), axis=axis)
            assert_status(model, f"{subject} never falls with {name}", (steps >= 0).all())
            result = assert_status(model, f"{subject} never rises with {name}", (steps <= 0).all())
            if result.counterexample:
                assert result.counterexample[name] < result.other_row[name]
    outputs = model.predict_proba(GRID) if model.classes else model.predict(GRID)[:, None]
    outcomes = np.column_stack([outputs, np.unique(model.predict(GRID), return_inverse=True)[1]]).reshape(*shape, -1)
    assert_status(model, "y has no effect", not np.ptp(outcomes, axis=1).any())
    assert_status(model, "if x is 0 then y has no effect", not np.ptp(outcomes[1], axis=0).any())


@pytest.mark.parametrize(
    ("old_kind", "new_kind"), [*zip(KINDS, KINDS, strict=True), ("tree", "scorecard"), ("forest", "lightgbm")]
)
def test_diff_gives_real_example_and_largest_change(old_kind, new_kind):
    old = build_model(old_kind, 0)
    new = build_model(new_kind, 1)
    diff = old.diff(new)
    assert diff
    assert diff.example_outputs[0] != diff.example_outputs[1]
    if old.classes and (old.predict(GRID) != new.predict(GRID)).any():
        assert old.predict(diff.example) != new.predict(diff.example)
    if old_kind == new_kind and diff.max_score_change is not None:
        changes = compute_outputs(new, GRID)["the score"] - compute_outputs(old, GRID)["the score"]
        assert diff.is_change_exact
        assert diff.max_score_change == pytest.approx(np.abs(changes).max())


def test_diff_proves_rewritten_scorecard_equivalent():
    header = "predict t\nanswers: bad, good\nanswer bad if the total is above 0\nif c is a then add 3\n"
    old = compile_text(header + "if x is above 1 then add 5\nif x is above 3 then add 2\n")
    rules = "if x is above 1 and x is at most 3 then add 5\nif x is above 3 then add {}\n"
    assert not old.diff(compile_text(header + rules.format(7)))
    assert old.diff(compile_text(header + rules.format(8))).max_score_change == 1


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "regression card"])
def test_explain_changes_fewest_columns(kind):
    model = build_model(kind, 0)
    ordinary = GRID[GRID.notna().all(axis=1) & (GRID.c != "new")]
    predictions = model.predict(ordinary)
    for record, label in itertools.product(ordinary.sample(6, random_state=0).to_dict("records"), model.decisions):
        n_changes = sum(ordinary[name] != record[name] for name in model.inputs)[predictions == label]
        if label != model.predict(record) and len(n_changes):
            changes = model.explain(record, toward=label).alternative.changes
            assert len(changes) <= n_changes.min()
            assert model.predict(record | {change.column: change.value for change in changes}) == label


@pytest.mark.parametrize("kind", ["tree", "scorecard", "lightgbm", "policy, scorecard"])
def test_counterexample_is_plausible(kind):
    model = build_model(kind, 0)
    for label in model.decisions:
        row = model.prove(label)[0].counterexample
        assert {row["x"], row.get("y", 0)} <= {0, 1, 2, 3, 4}
        assert row.get("c", "a") in "abc"


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ("if x is above 3 and x is below 2 then bad", "No row can meet"),
        ("if the score is above 5000 then bad", "No row can meet"),
        ("if x is above 1 and z is 3 then bad", "column 21: There is no column 'z'"),
        ("if x is above 1 then bda", "column 22: The model never predicts 'bda'"),
        ("if x is above 1", "column 16: Expected 'and', 'or' or 'then'"),
        ("the probability never goes with x", "column 23: Expected 'rises' or 'falls'"),
        ("the probability never rises with c", "no order"),
        ('if c is "a then bad', "column 9: A quotation mark"),
    ],
)
def test_damaged_claim_names_column_and_cause(claim, message):
    with pytest.raises(OptionError, match=message):
        build_model("scorecard", 0).prove(claim)


def test_timeout_gives_unknown_with_valid_bound():
    model = build_model("lightgbm", 0)
    high = model.predict_score(GRID).max()
    (result,) = model.prove(f"the score is at most {high - 0.01}", timeout=1e-9)
    assert result.status == "unknown"
    assert result.bound >= high


def test_command_exit_status_json_and_report(tmp_path):
    model = build_model("policy, scorecard", 0)
    model.save(tmp_path / "model.json")
    (tmp_path / "claims.txt").write_text("# Legal\nif x is 0 and c is b then decline\n")
    assert run_cli("prove", tmp_path / "model.json", "--file", tmp_path / "claims.txt").returncode == 0
    result = run_cli("prove", tmp_path / "model.json", "x has no effect", "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["claims"][0]["status"] == "refuted"
    assert "Proved</b> if x is 0 and c is b then decline" in model.report(claims=tmp_path / "claims.txt")


def test_solvers_load_only_when_needed(tmp_path):
    build_model("scorecard", 0).save(tmp_path / "model.json")
    script = (
        "import sys, treegen; model = treegen.load(sys.argv[1]); model.predict([dict(x=1, y=1, c='a')] * 2); "
        "model.report(); model.emit('python'); assert not {'pysat', 'highspy'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "model.json"]).returncode == 0


def test_probability_bound_is_refuted_where_link_saturates_at_zero():
    model = compile_text(
        "predict y\nanswers: good, bad\nevent: bad\n"
        "scale: 600 points at odds of 50 to 1, 10 points to double the odds\n"
        "start with 500 points\nif x is above 5 then add 100 points\n"
    )
    assert model.prove("the probability is at least 0.99")[0].status == "refuted"


def test_diff_separates_policy_from_its_model_and_markers_from_values():
    text = "predict y\nanswers: any number\nif x is above 5 then add 10 points\n"
    model = compile_text(text)
    rules = 'predict decision\nuse model "inner.json"\nif the prediction is above 5 then decline\notherwise approve\n'
    assert model.diff(compile_text(rules, inner=model))
    assert model.diff(compile_text(f"{text}missing values: inf\n"))
