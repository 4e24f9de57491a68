"""A refresh keeps the rules and rule numbers, and re-estimates their outputs from new rows."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.ensembles import make_random_ensemble
from tests.support import PENGUINS, assert_verified, read_csv, run_cli
from treegen.analysis.rule_changes import format_rule_changes
from treegen.analysis.scored_rows import open_source
from treegen.errors import DataError, UnsupportedModelError
from treegen.model.monotone import compute_directions
from treegen.options import ReadOptions
from treegen.training.refresh import refresh_model

RULES = "if x > 0 then add 1{0}\nif z > 0 and x > -1 then add 1{0}\nif x > 99 then add 7{0}"


def make_loans(seed, slope=2.0, n_rows=1500):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n_rows))
    log_odds = slope * (x > 0) + ((z > 0) & (x > -1)) - 2
    labels = np.where(log_odds + rng.logistic(size=n_rows) > 0, "bad", "good")
    return pd.DataFrame({"x": x, "z": z, "y": labels, "loss": 50 * log_odds + rng.normal(size=n_rows)})


def refresh_on(model, data):
    return treegen.Model(refresh_model(model.ensemble, data, ReadOptions()))


def train_model(target="y", **options):
    return treegen.train(make_loans(0), target, features=["x", "z"], **options)


def compile_policy(text, tmp_path):
    (tmp_path / "rules.policy").write_text(text)
    return treegen.compile(tmp_path / "rules.policy")


def get_points(model):
    ensemble = model.ensemble
    return np.array([ensemble.transform.base, *(tree.value[tree.rule_leaves[0]] for tree in ensemble.trees)])


@pytest.mark.parametrize(
    "options", [{}, {"algorithm": "cart"}, {"class_weight": "balanced"}, {"target": "loss", "max_leaves": 4}], ids=str
)
def test_refresh_on_training_rows_changes_nothing(options):
    model = train_model(**options)
    assert model.n_rules > 1 and refresh_on(model, make_loans(0)).fingerprint == model.fingerprint


def test_rule_keeps_prediction_and_gets_new_probabilities():
    model = train_model(algorithm="cart")
    new_rows = make_loans(1, slope=-2)
    refreshed = refresh_on(model, new_rows)
    rules = refreshed.predict_rule(new_rows)
    assert (rules == model.predict_rule(new_rows)).all() and (
        refreshed.predict(new_rows) == model.predict(new_rows)
    ).all()
    assert np.allclose(
        refreshed.predict_proba(new_rows)[:, 0], (new_rows["y"] == "bad").groupby(rules).transform("mean")
    )
    assert "though good is now likelier" in "\n".join(format_rule_changes(model.ensemble, refreshed.ensemble))
    assert not refreshed.ensemble.metadata.edited and not refreshed.sizes
    assert refreshed.ensemble.metadata.population != model.ensemble.metadata.population
    assert_verified(refreshed.verify(probabilities=True))


def test_predictions_follow_cutoff():
    model = train_model().with_cutoff(0.3)
    new_rows = make_loans(1, slope=-2)
    refreshed = refresh_on(model, new_rows)
    assert ((refreshed.predict(new_rows) == "bad") == (refreshed.predict_proba(new_rows)[:, 0] >= 0.3)).all()
    assert "no longer bad" in "\n".join(format_rule_changes(model.ensemble, refreshed.ensemble))


@pytest.mark.parametrize("target", ["y", "loss"])
def test_rule_without_new_rows_keeps_outputs_and_reports_zero_support(target):
    model = train_model(target, max_leaves=4)
    row = {"x": 2.0, "z": 2.0}
    refreshed = refresh_on(model, make_loans(1).query("x < -0.5"))
    assert np.array_equal(refreshed.predict_score(row), model.predict_score(row))
    tree = refreshed.ensemble.tree
    assert tree.statistics.support[tree.rule_numbers.index(refreshed.predict_rule(row))] == 0
    assert "No new row meets" in refreshed.notes[0]
    assert "nan" not in str(refreshed) + str(refreshed.rules()) + str(refreshed.explain(row)) and refreshed.report()


def test_regression_rules_get_new_means():
    new_rows = make_loans(1, slope=-1)
    refreshed = refresh_on(train_model("loss", max_leaves=4), new_rows)
    assert np.allclose(
        refreshed.predict(new_rows), new_rows["loss"].groupby(refreshed.predict_rule(new_rows)).transform("mean")
    )


def test_overlapping_rule_points_are_fitted_jointly(tmp_path):
    model = compile_policy("predict loss\n" + RULES.format(""), tmp_path)
    assert get_points(refresh_on(model, make_loans(1))).ravel().tolist() == [-100, 100, 50, 7]

    true_points = np.array([-2, 2, 1]) * 20 / np.log(2)
    model = compile_policy(
        "predict y\nanswers: bad, good\nanswer bad if the total is above 0\n" + RULES.format(""), tmp_path
    )
    refreshed = refresh_on(model, make_loans(1, n_rows=60_000))
    assert np.abs(get_points(refreshed)[:3, 0] - true_points).max() < 2.5 and get_points(refreshed)[3] == 7
    assert refreshed.ensemble.metadata.edited

    model = compile_policy("predict y\nanswers: bad, good\n" + RULES.format(" for bad"), tmp_path)
    margins = get_points(refresh_on(model, make_loans(1, n_rows=60_000))) @ [1, -1]
    assert np.abs(margins[:3] - true_points).max() < 3 and margins[3] == 7


def test_monotone_model_stays_monotone(tmp_path):
    for text in ("if x > 1 then 3.5\nif x > 0 then 2\notherwise 1", RULES.format("")):
        ensemble = compile_policy("predict loss\n" + text, tmp_path).ensemble
        assert compute_directions(refresh_on(treegen.Model(ensemble), make_loans(1, slope=-2)).ensemble)["x"] not in (
            "up",
            "flat",
        )
        constrained = treegen.Model(ensemble.with_settings(monotone={"x": "up"}))
        assert compute_directions(refresh_on(constrained, make_loans(1, slope=-2)).ensemble)["x"] in ("up", "flat")


@pytest.mark.parametrize("target", ["y", "loss"])
def test_database_counts_equal_in_memory_counts(target, tmp_path):
    model = train_model(target, max_leaves=4)
    with closing(sqlite3.connect(tmp_path / "bank.db")) as connection:
        make_loans(1).to_sql("loans", connection, index=False)
    with open_source(None, f"sqlite:///{tmp_path / 'bank.db'}", "loans") as source:
        database_tree = refresh_on(model, source).ensemble.tree
    assert np.allclose(database_tree.counts, refresh_on(model, make_loans(1)).ensemble.tree.counts)


def test_unknown_class_and_ensemble_are_rejected():
    with pytest.raises(DataError, match="'fine'"):
        refresh_on(train_model(), make_loans(1).replace("good", "fine"))
    with pytest.raises(UnsupportedModelError, match="ensemble"):
        refresh_on(make_random_ensemble("forest"), make_loans(1))


def test_refresh_command_lists_changes(tmp_path):
    (model := train_model()).save(tmp_path / "old.json")
    make_loans(1).to_csv(tmp_path / "new.csv", index=False)
    result = run_cli("refresh", "old.json", "new.csv", "-o", "new.json", "--json", cwd=tmp_path)
    changes = json.loads(result.stdout)["changes"]
    assert len(changes) == model.n_rules and sum(change["rows"] for change in changes) == 1500
    assert treegen.load(tmp_path / "new.json").fingerprint != model.fingerprint


@pytest.mark.parametrize("first_rule", ["", "if body_mass_g is above 6000 then male\n"])
def test_compiled_policy_is_refreshed_with_training_smoothing(first_rule, tmp_path):
    rows = read_csv(PENGUINS).dropna(subset="sex")
    policy = treegen.train(rows, "sex").emit("policy")
    (tmp_path / "p").write_text(policy.replace("\nif ", f"\n{first_rule}if ", 1), "utf-8")
    compiled = treegen.compile(tmp_path / "p", rows)
    unedited_rows = rows[rows["body_mass_g"] <= 6000]
    np.testing.assert_allclose(
        compiled.refresh(rows).predict_proba(unedited_rows), compiled.predict_proba(unedited_rows), atol=0.02
    )
