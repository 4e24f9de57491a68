import itertools

import numpy as np
import pytest

import treegen
from tests.analysis.test_drift import make_loans
from tests.support import assert_verified, run_cli
from treegen.errors import OptionError

ROWS = make_loans(1500, 0).drop(columns="town")
CLASSIFICATION_ROWS = ROWS.drop(columns="loss")
REGRESSION_ROWS = ROWS.drop(columns="default")


def predict_outputs(model, rows):
    return model.predict_proba(rows)[:, model.classes.index(model.event)] if model.classes else model.predict(rows)


def is_monotone(model, column, direction):
    """Check `direction` by brute force, sweeping `column` over a grid of values for each of 60 rows."""
    rows = make_loans(60, 1)
    values = np.unique(ROWS[column].dropna())[::10] if column != "owner" else [False, True]
    grid = rows.loc[rows.index.repeat(len(values))].assign(**{column: np.tile(values, len(rows))})
    steps = np.diff(predict_outputs(model, grid).reshape(len(rows), -1))
    return (steps >= 0).all() if direction == "up" else (steps <= 0).all()


@pytest.mark.parametrize(
    ("options", "target"),
    list(
        itertools.product(
            [{}, {"algorithm": "cart", "prune": "none", "max_leaves": 60}, {"algorithm": "scorecard"}],
            ["default", "loss"],
        )
    ),
    ids=str,
)
@pytest.mark.sampled
def test_monotone_constraints_hold_by_brute_force(options, target):
    # In the data, the target increases with `opened`.
    constraints = {"rate": "up", "income": "down", "opened": "down", "owner": "down"}
    rows = CLASSIFICATION_ROWS if target == "default" else REGRESSION_ROWS
    model = treegen.train(rows, target, monotone=constraints, **options)
    assert all(is_monotone(model, column, direction) for column, direction in constraints.items())
    assert model.monotone["rate"] == "up" and "never falls with a rise in rate" in str(model.rules())
    assert not is_monotone(treegen.train(rows, target, **options), "opened", "down")
    assert_verified(model.verify(to="python"))


@pytest.mark.parametrize(
    ("monotone", "message"),
    [({"region": "up"}, "no order"), ({"incom": "up"}, "income"), ({"rate": "rising"}, "up or down")],
)
def test_invalid_monotone_constraint_is_rejected(monotone, message):
    with pytest.raises(OptionError, match=message):
        treegen.train(CLASSIFICATION_ROWS, "default", monotone=monotone)


@pytest.mark.parametrize("algorithm", ["auto", "c45", "scorecard"])
def test_training_cutoff_determines_predictions_and_held_out_score(algorithm, tmp_path):
    model = treegen.build(CLASSIFICATION_ROWS, "default", tmp_path, cutoff=0.08, algorithm=algorithm).model
    assert np.array_equal(model.predict(ROWS) == "bad", predict_outputs(model, ROWS) >= 0.08)
    assert model.score.value < model.score.baseline


def test_cutoff_command_updates_saved_model(tmp_path):
    model = treegen.train(CLASSIFICATION_ROWS, "default")
    model.save(tmp_path / "old.json")
    assert run_cli("cutoff", tmp_path / "old.json", 0.2, "-o", tmp_path / "new.json").returncode == 0
    assert treegen.load(tmp_path / "new.json") == model.with_cutoff(0.2) != model


def test_start_rules_are_locked_and_remaining_rules_learned(tmp_path):
    (tmp_path / "start").write_text("predict default\nif region is east and rate is above 5 then good [rule 9]")
    model = treegen.build(
        CLASSIFICATION_ROWS, "default", tmp_path / "out", start=tmp_path / "start", cutoff=0.01, max_leaves=12
    ).model
    is_locked = (ROWS.region == "east") & (ROWS.rate > 5)
    assert set(model.predict(ROWS[is_locked])) == {"good"} and set(model.predict_rule(ROWS[is_locked])) == {9}
    assert 9 not in model.predict_rule(ROWS[~is_locked]) and 4 < model.n_leaves <= 12 and model.score.auc > 0.65
    assert sum(rule.training.support for rule in model.rules()) == len(ROWS)
    assert treegen.load(tmp_path / "out" / "model.json") == model


@pytest.mark.parametrize("options", [{"max_depth": 1}, {"algorithm": "scorecard", "max_rules": 2}], ids=str)
def test_training_resumes_from_emitted_policy(options, tmp_path):
    start_model = treegen.train(REGRESSION_ROWS, "loss", **options)
    (tmp_path / "start").write_text(start_model.emit("policy"), "utf-8")
    model = treegen.train(REGRESSION_ROWS, "loss", start=tmp_path / "start", algorithm=options.get("algorithm"))
    assert model.rules()[0].conditions[0].startswith(start_model.rules()[0].conditions[0])
    assert model.evaluate(REGRESSION_ROWS).scores["r2"] > start_model.evaluate(REGRESSION_ROWS).scores["r2"] + 0.05


def test_edit_changes_only_matching_rows_and_survives_cutoff(tmp_path):
    learned = treegen.train(CLASSIFICATION_ROWS, "default")
    path = tmp_path / "policy"
    path.write_text(learned.emit("policy").replace("\nif ", "\nif region is West then bad\nif ", 1), "utf-8")
    edited = treegen.compile(path, data=CLASSIFICATION_ROWS)
    is_west = ROWS.region == "West"
    assert np.array_equal(edited.predict_proba(ROWS[~is_west]), learned.predict_proba(ROWS[~is_west]))
    for model in (edited.with_cutoff(0.99), edited.refresh(CLASSIFICATION_ROWS, cutoff=0.99)):
        assert np.array_equal(model.predict(ROWS) == "bad", is_west | (predict_outputs(model, ROWS) >= 0.99))
        assert predict_outputs(model, ROWS[is_west]).max() < 0.99 and "cut-off is 0.99" in str(model)
    assert "never answers bad" in str(learned.with_cutoff(0.99))
