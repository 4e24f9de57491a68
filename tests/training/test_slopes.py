"""Slopes in scorecards: their meaning at each step's edge, and when training uses them."""

import json
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.invariants.models import compile_text
from tests.support import assert_verified
from treegen.errors import CorruptModelError

HEADER = "predict y\nanswers: any number\n"


def make_incomes(row_count=6000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"income": rng.integers(5000, 120_000, row_count), "plan": rng.choice(list("abc"), row_count)})
    signal = 3 * frame.income.clip(20_000, 90_000) / 1000 + 40 * (frame.plan == "a")
    return frame.assign(y=signal + rng.normal(0, 30, row_count))


@pytest.mark.parametrize(
    ("step", "low", "high"), [("1000", "20000", "90500"), ("0.1", "0", "2"), ("0.05", "-0.35", "1"), ("3", "-10", "20")]
)
def test_each_step_counts_from_its_decimal_edge(step, low, high):
    model = compile_text(f"{HEADER}for each {step} of x above {low}, up to {high}, add 3 points\n")
    step, low, high = map(Decimal, (step, low, high))
    n_steps = int((high - low) / step)
    edges = [low + count * step for count in range(-2, n_steps + 3)]
    values = [*edges, *(edge - step / 1000 for edge in edges)]
    expected = [3 * max(math.floor((min(value, high) - low) / step), 0) for value in values]
    frame = pd.DataFrame({"x": [*map(float, values), math.inf, -math.inf, math.nan]})
    assert model.predict(frame).tolist() == [*expected, 3 * n_steps, 0, 0]
    assert_verified(model.verify(data=frame))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("for each 0 of x above 0, up to 5, add 1 point", "a step above 0"),
        ("for each 1 of x above 0, up to 5000, add 1 point", "1,000 whole steps"),
        ("for each 1 of x above 0, add 1 point", "up to"),
        ("for each 1 of x above 0, up to 5, approve", "add 3 points"),
        ("if x is below 0.5 then for each 1 of x above 0, up to 5, add 1 point", "line 3"),
    ],
)
def test_invalid_slope_raises_error_with_cause(line, message):
    with pytest.raises(CorruptModelError, match=message):
        compile_text(f"{HEADER}{line}\n")


def test_slope_that_contradicts_its_tree_does_not_load(tmp_path):
    path = tmp_path / "model.json"
    compile_text(f"{HEADER}for each 2 of x above 0, up to 10, add 3 points\n").save(path)
    document = json.loads(path.read_text())
    document["trees"][0]["slope"][-1] = 1
    path.write_text(json.dumps(document))
    with pytest.raises(CorruptModelError, match="does not match its tree"):
        treegen.load(path)


def test_training_recovers_slope_as_one_line():
    model = treegen.train(make_incomes(), "y", algorithm="scorecard")
    assert model.n_rules == 2
    assert "for each 1000 of income above 20000, up to 90000, add 3 points" in model.emit("policy")
    assert model.evaluate(make_incomes()).importance["income"] > 0.7
    assert "3 * int((min(income, 90000) - 20000) / 1000)" in model.emit("python")


@pytest.mark.parametrize("options", [{"max_depth": 1}, {"monotone": {"income": "down"}}])
def test_options_exclude_rising_slope(options):
    model = treegen.train(make_incomes(), "y", algorithm="scorecard", **options)
    assert model.n_rules and not any(tree.slope for tree in model.ensemble.trees)


def test_reason_of_slope_is_ranked_by_all_its_steps():
    model = compile_text(
        f'{HEADER}for each 1 of x above 0, up to 9, add 2 points because "High x"\n'
        'if z is above 0 then add 7 points because "High z"\n'
    )
    reasons = model.predict_reasons(pd.DataFrame({"x": [3, 4], "z": [1, 1]}), 2)
    assert [list(row) for row in np.asarray(reasons)] == [["High z", "High x"], ["High x", "High z"]]


def test_card_of_counts_is_non_negative_and_balanced():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.integers(0, 5, 10_000) for name in "abcd"})
    frame["y"] = rng.poisson(0.01 * np.exp(frame.sum(axis=1) * 0.35))
    model = treegen.train(frame, "y", algorithm="scorecard", task="regression", max_depth=1)
    predictions = model.predict(frame)
    assert predictions.min() == 0 > model.predict_score(frame).min()
    assert predictions.sum() == pytest.approx(frame.y.sum(), rel=0.006)
