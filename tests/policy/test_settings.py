"""Locked rules, settings and literals in a policy."""

import re

import numpy as np
import pytest

import treegen
from tests.invariants.models import FEATURES, build_model, compile_text, generate_rows
from treegen import TreegenError

HEADER = "predict default\nanswers: bad, good\n"
RULES = "if debt is above 0.6 then add 30 points\nif income is below 25000 then add 20 points\n"


def get_points(model):
    return {rule.rule: rule.points[0] for rule in model.rules()}


def test_refresh_keeps_override_in_written_scorecard():
    override = "start with -60 points\nif age is below 21 then add 1000 points\n"
    model = compile_text(f"{HEADER}{override}{RULES}answer bad if the total is at least 0\n")
    points = get_points(model.refresh(generate_rows()))
    assert points[1] == 1000
    assert (points[2], points[3]) != (30, 20)


@pytest.mark.parametrize("shift", [560, -100, 40])
def test_refresh_rejects_threshold_on_shifted_scale(shift):
    model = compile_text(
        f"{HEADER}start with {shift - 40} points\n{RULES}answer bad if the total is at least {shift}\n"
    )
    with pytest.raises(TreegenError, match="--cutoff"):
        model.refresh(generate_rows())
    refreshed = model.refresh(generate_rows(), cutoff=0.4)
    assert np.array_equal(
        refreshed.predict(generate_rows()) == "bad", refreshed.predict_proba(generate_rows())[:, 0] >= 0.4
    )


def test_locked_tag_keeps_points_and_changes_no_other_rule():
    model = build_model("scorecard")
    new_rows = generate_rows(seed=4, row_count=200)
    points = get_points(model)
    refreshed_points = get_points(model.refresh(new_rows))
    number = max(points, key=lambda rule: abs(points[rule] - refreshed_points[rule]))
    locked = compile_text(model.emit("policy").replace(f"[rule {number}]", f"[rule {number}] [locked]"))
    assert get_points(locked.refresh(generate_rows())) == points
    assert get_points(locked.refresh(new_rows))[number] == points[number] != refreshed_points[number]


def test_changed_outcome_locks_rule():
    text = build_model("tree, regression").emit("policy")
    refreshed = compile_text(re.sub(r"\S+  \[rule 1\]", "777  [rule 1]", text)).refresh(generate_rows())
    assert refreshed.rules()[0].prediction == 777
    assert "777  [rule 1] [locked]" in refreshed.emit("policy")


@pytest.mark.parametrize("points", [40, 500])
def test_learned_rules_do_not_cancel_start_rule(points, tmp_path):
    path = tmp_path / "start.policy"
    path.write_text(f"{HEADER}if age is above 70 then add {points} points\nanswer bad if the total is at least 0\n")
    model = treegen.train(generate_rows(), "default", algorithm="scorecard", start=path, features=FEATURES)
    rows = generate_rows(seed=1)
    assert (model.predict_score(rows.assign(age=71)) - model.predict_score(rows.assign(age=70))).min() >= points


def test_refresh_requires_weight_column():
    with pytest.raises(TreegenError, match="'cases'"):
        build_model("count weights").refresh(generate_rows().drop(columns="cases"))


def test_cutoff_line_must_agree_with_tree_predictions():
    with pytest.raises(TreegenError, match=r"cutoff=0\.9"):
        compile_text(build_model("cutoff").emit("policy").replace("cutoff: 0.2", "cutoff: 0.9"))


def test_cutoff_line_sets_threshold_of_scorecard():
    model = compile_text(f"{HEADER}event: bad\ncutoff: 0.2\nstart with -60 points\n{RULES}")
    rows = generate_rows()
    assert np.array_equal(model.predict(rows) == "bad", model.predict_proba(rows)[:, 0] >= 0.2)


def test_other_event_or_reasons_change_fingerprint():
    model = build_model("tree")
    text = model.emit("policy")
    assert compile_text(text.replace("event: bad", "event: good")) != model
    assert compile_text(re.sub(r"reasons for rule (\d+): .*", r"reasons for rule \1: (none)", text)) != model


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing values: 999999", "is a number"),
        ("smoothing: -1", "out of range"),
        ("clip outliers", "applies only"),
        ("monotone incom: up", "Did you mean 'income'"),
        ("class weights: 0 for bad", "above 0"),
        ("if account is null then bad", "is missing"),
        ("if account is not empty then bad", "is missing"),
        ("if account is bigger than 5 then bad", "not a supported comparison"),
        ("if account is one of 1,000, 2,000 then bad", "one number or a list"),
        ("if income is 1234567890123456789 then bad", "more digits"),
    ],
)
def test_ambiguous_line_is_rejected(line, message):
    with pytest.raises(TreegenError, match=message):
        compile_text(f"{HEADER}{line}\nif income is above 5 then bad\notherwise good\n")


@pytest.mark.parametrize(
    ("condition", "matching", "other"),
    [
        ("is equal to 5", 5, 6),
        ("is not equal to 5", 6, 5),
        ("is 1234567890123456789", 1234567890123456789, 1234567890123456788),
        ("is one of 1,2, 300", 300, 12),
        ('is "null"', "null", None),
    ],
)
def test_literal_matches_intended_value(condition, matching, other):
    model = compile_text(f"{HEADER}if account {condition} then bad\notherwise good\n")
    assert [model.predict({"account": value}) for value in (matching, other)] == ["bad", "good"]
