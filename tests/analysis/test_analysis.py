"""Rules, explanations, metrics and diffs."""

import csv
import itertools
import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import treegen
from tests.support import PENGUINS, make_random_table, read_csv, replace_tree_fields, run_cli, slow
from treegen.metrics.intervals import compute_wilson_interval

UNPRUNED = {"algorithm": "cart", "prune": "none"}
GRID = {
    "a": [None, *np.arange(-0.5, 4, 0.25)],
    "b": [None, -1, 0.5, 0.75, 1, 1.5, 2, 9],
    "c": [None, *"pqrstu", "other"],
    "d": [None, True, False],
}
GRID_ROWS = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]


def train_small_model(seed, n_rows=60, **options):
    """Train a tree in which every region contains a point of `GRID`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "a": rng.integers(0, 4, n_rows),
            "b": rng.integers(0, 3, n_rows),
            "c": rng.choice(list("pqrstu")[: 2 + seed % 5], n_rows),
            "d": rng.random(n_rows) < 0.5,
        }
    )
    frame = frame.astype(object).mask(rng.random(frame.shape) < 0.1 * (seed % 3)).assign(y=rng.integers(0, 3, n_rows))
    return treegen.train(frame, "y", **{"algorithm": ["cart", "id3", "c45"][seed % 3], "prune": "none"} | options)


def evaluate_condition(text, row, *models):
    """Evaluate the printed condition `text` on `row`, using only its wording."""
    predicate, alternatives = re.fullmatch(r"(.*?)(?: \((or .*)\))?", text).groups("")
    name = re.search(r"\b[abcd]\b", predicate)[0]
    value = row[name]
    if value is None:
        return "missing" in alternatives or predicate.endswith("is missing")
    if " is " not in predicate:
        return eval(predicate.replace("≤", "<="), {name: value})
    operand = predicate.split(" is ", 1)[1]
    if operand in ("missing", "not missing"):
        return operand != "missing"
    is_unseen = name == "c" and not any(value in f.categories for model in models for f in model.ensemble.tree.inputs)
    is_listed = str(value) in re.sub("^(not |any known value but )?(one of )?", "", operand).split(", ")
    return (
        (not is_listed and not is_unseen)
        if operand.startswith("any known")
        else is_listed != operand.startswith("not ") or (is_unseen and "new" in alternatives)
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled
def test_printed_rules_partition_all_rows(seed):
    model = train_small_model(seed)
    rules = replace_tree_fields(
        model, follows_majority=False
    ).rules()  # Each rule then states its missing and unseen values explicitly.
    rows = GRID_ROWS[seed % 7 :: 7]
    for row, number in zip(rows, model.predict_rule(rows), strict=True):
        assert [
            rule.rule for rule in rules if all(evaluate_condition(text, row, model) for text in rule.conditions)
        ] == [number]
    assert all(
        len({re.search(r"\b[abcd]\b", text)[0] for text in rule.conditions}) == len(rule.conditions) for rule in rules
    )


def test_rule_merges_intervals_and_reports_metrics():
    model = treegen.train({"age": [20, 20, 40, 40, 40, 50, 50, 50], "y": list("aabbaaaa")}, "y", **UNPRUNED)
    (rule,) = model.rules(predicting="b")
    assert rule.conditions == ["30 < age ≤ 45"]
    assert (rule.training.support, rule.training.confidence, rule.training.lift) == (3, 2 / 3, pytest.approx(8 / 3))
    assert rule.training.interval == pytest.approx((0.2077, 0.9385), abs=1e-4)
    assert compute_wilson_interval(1, 10) == pytest.approx((0.7225, 1), abs=1e-4)
    held_out = model.rules({"age": [35, 35, 60, 60], "y": ["b", "a", "a", "a"]}, sort="confidence")
    assert [(r.on_data.support, r.on_data.confidence) for r in held_out] == [(2, 1), (2, 0.5), (0, None)]


def test_rule_tables_escape_formulas_and_markup():
    rules = treegen.train({"=cmd": ["a|b", "<i>*x*"], "y": ["@SUM(1)", "-1"]}, "y", **UNPRUNED).rules()
    rows = list(csv.DictReader(rules.format("csv").splitlines()))
    assert [row["prediction"] for row in rows] == ["'@SUM(1)", "-1"]
    assert all(row["conditions"].startswith("'=cmd") for row in rows)
    assert r"a\|b" in rules.format("markdown") and r"\<i>\*x\*" in rules.format("markdown")


@pytest.mark.parametrize("seed", range(12))
def test_explanation_and_counterfactual_match_predict(seed):
    frame = make_random_table(seed, n_classes=3 * (seed % 4 != 3))
    model = treegen.train(frame, "y", algorithm=["cart", "id3", "c45", "cart"][seed % 4], prune="none")
    rows = make_random_table(seed + 50, n_rows=40)
    for number, row in enumerate(rows.to_dict("records"), 1):
        explanation = model.explain(row)
        assert (explanation.prediction, explanation.rule) == (model.predict(row), model.predict_rule(row))
        changed = row | {change.column: change.value for change in explanation.alternative.changes}
        assert model.predict(changed) == explanation.alternative.prediction != explanation.prediction
        if number % 10 == 0:
            assert str(model.explain(rows, row=number)) == str(explanation)


@pytest.mark.parametrize("seed", range(6))
def test_counterfactual_changes_minimum_feature_count(seed):
    model = train_small_model(seed, max_leaves=7)
    predictions = model.predict(GRID_ROWS)
    cells = np.array([[repr(value) for value in row.values()] for row in GRID_ROWS])
    for index in range(0, len(GRID_ROWS), 97):
        min_changes = (cells != cells[index]).sum(axis=1)[predictions != predictions[index]].min()
        assert len(model.explain(GRID_ROWS[index]).alternative.changes) == min_changes


def test_explanation_marks_missing_and_unseen_values():
    model = treegen.train({"colour": ["red", "red", "blue"], "y": list("aab")}, "y", **UNPRUNED)
    assert "it is missing" in str(model.explain({"colour": None}))
    assert "never saw it, so it goes with the most rows; did you mean 'blue'?" in str(model.explain({"colour": "Blue"}))
    assert model.explain({"colour": "blue"}).steps[0].remark is None


@pytest.mark.parametrize("target", ["species", "sex"])
def test_classification_metrics_match_sklearn(target):
    frame = read_csv(PENGUINS).dropna()
    model = treegen.train(frame[::2], target, **UNPRUNED, max_depth=2)
    holdout = frame[1::2]
    result = model.evaluate(holdout, by="island")
    y_true = holdout[target]
    y_pred = model.predict(holdout)
    probabilities = model.predict_proba(holdout)
    auc = metrics.roc_auc_score(y_true, probabilities[:, 1] if target == "sex" else probabilities, multi_class="ovr")
    baseline = y_true.value_counts(normalize=True).max()
    assert dict(list(result.scores.items())[:4]) == pytest.approx(
        {
            "accuracy": np.mean(y_pred == y_true),
            "baseline": baseline,
            "auc": auc,
            "log_loss": metrics.log_loss(y_true, probabilities),
        }
    )
    assert result.confusion == metrics.confusion_matrix(y_true, y_pred).tolist()
    assert [record["precision"] for record in result.by_class] == pytest.approx(
        metrics.precision_score(y_true, y_pred, average=None)
    )
    assert [record["recall"] for record in result.by_class] == pytest.approx(
        metrics.recall_score(y_true, y_pred, average=None)
    )
    assert {g["group"]: g["accuracy"] for g in result.by_group} == pytest.approx(
        (y_true == y_pred).groupby(holdout["island"]).mean().to_dict()
    )
    assert sum(result.importance.values()) == pytest.approx(1)


def test_regression_metrics_match_sklearn():
    frame = read_csv(PENGUINS).dropna()
    model = treegen.train(frame[::2], "bill_length_mm")
    holdout = frame[1::2]
    pair = holdout["bill_length_mm"], model.predict(holdout)
    expected = {
        "rmse": metrics.root_mean_squared_error(*pair),
        "mae": metrics.mean_absolute_error(*pair),
        "r2": metrics.r2_score(*pair),
    }
    assert model.evaluate(holdout).scores == pytest.approx(expected)


def test_evaluation_detects_training_rows():
    frame = read_csv(PENGUINS).sample(frac=1, random_state=0)
    model = treegen.train(frame[:250], "species")
    for rows, expected in (
        (frame[:250], True),
        (frame[:100], True),
        (frame, True),
        (frame[:250][[*model.inputs, "species"]], True),
        (frame[250:], False),
    ):
        assert model.evaluate(rows).on_training_rows == ("training rows" in str(model.evaluate(rows))) == expected


@pytest.mark.parametrize("seed", range(12))
def test_diff_regions_cover_exactly_changed_rows(seed):
    old = train_small_model(seed, max_leaves=6)
    new = train_small_model(seed + 1, max_leaves=6)
    diff = old.diff(new, GRID_ROWS, answers_only=True)
    before = old.predict(GRID_ROWS)
    after = new.predict(GRID_ROWS)
    assert diff.changed == sum(region.rows for region in diff.regions) == (before != after).sum()
    assert all(region.rows for region in diff.regions)  # No region is empty.
    for row, a, b in list(zip(GRID_ROWS, before, after, strict=True))[::11]:
        matches = [
            (r.old, r.new) for r in diff.regions if all(evaluate_condition(t, row, old, new) for t in r.conditions)
        ]
        assert matches == [(a, b)] * int(a != b)


@pytest.mark.parametrize("seed", range(12))
def test_diff_is_empty_iff_models_are_equivalent(seed):
    model = train_small_model(seed)
    assert not model.diff(model)
    for node in np.flatnonzero(model.ensemble.tree.n_children)[:12]:
        missing = model.ensemble.tree.missing_branch.copy()
        missing[node] = (missing[node] + 1) % model.ensemble.tree.n_children[node]
        other = replace_tree_fields(model, missing_branch=missing)
        assert (
            bool(model.diff(other, answers_only=True))
            == (model.predict(pd.DataFrame(GRID_ROWS)) != other.predict(pd.DataFrame(GRID_ROWS))).any()
        )


def test_diff_is_empty_for_equivalent_trees_of_different_shape():
    table = pd.DataFrame({"a": [0, 0, 0, 1, 1], "b": [0, 0, 1, 0, 1], "y": [0, 0, 0, 0, 1]})
    first, second = (treegen.train(table[[*order, "y"]], "y", **UNPRUNED) for order in ("ab", "ba"))
    assert first.to_dict() != second.to_dict()
    assert not first.diff(second)


@slow
def test_analysis_commands_run_end_to_end(tmp_path, penguins):
    penguins.save(tmp_path / "m")
    treegen.train(PENGUINS, "species", max_leaves=2).save(tmp_path / "old")

    def run_command(*arguments, status=0):
        process = run_cli(*arguments, cwd=tmp_path)
        assert process.returncode == status, process.stderr
        return process.stdout

    assert {rule["prediction"] for rule in json.loads(run_command("rules", "m", "--class", "gentoo", "--json"))} == {
        "Gentoo"
    }
    assert run_command("rules", "m", "--format", "tree") == f"{penguins}\n"
    assert (
        run_command("explain", "m", *(f"{name}=" for name in penguins.inputs))
        == f"{penguins.explain(dict.fromkeys(penguins.inputs))}\n"
    )
    assert json.loads(run_command("explain", "m", PENGUINS, "--row", "344", "--json"))["prediction"] == "Chinstrap"
    assert json.loads(run_command("evaluate", "m", PENGUINS, "--json"))["on_training_rows"]
    assert "← " in run_command("sizes", "old")
    assert "agree on every" in run_command("diff", "m", "m")
    assert "of 344 rows change" in run_command("diff", "old", "m", "--data", PENGUINS, status=1)
    run_command("plot", "m", "-o", "t.png", "--depth", "2")
    run_command("report", "m", "-o", "r.html", "--data", PENGUINS)
    assert (tmp_path / "t.png").read_bytes()[:4] == b"\x89PNG"
    assert "Confusion matrix" in (tmp_path / "r.html").read_text("utf-8")
