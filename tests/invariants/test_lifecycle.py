"""Saving, policies, edits, refreshing and monitoring keep a model's outputs. See docs/meaning.md."""

import io
import pickle
from collections import Counter
from dataclasses import asdict, fields

import numpy as np
import pytest

import treegen
from tests.invariants.models import (
    CASES,
    EDITABLE_CASES,
    POLICY_CASES,
    TRAINED_CASES,
    build_model,
    compile_text,
    generate_rows,
    parametrize_cases,
)
from treegen.options import ReadOptions, TrainOptions


def assert_same_outputs(actual, expected, rows):
    if expected.decisions:
        assert actual.predict(rows).tolist() == expected.predict(rows).tolist()
    if expected.classes:
        np.testing.assert_allclose(actual.predict_proba(rows), expected.predict_proba(rows), rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(actual.predict_score(rows), expected.predict_score(rows), rtol=1e-9, atol=1e-12)
    if expected.ensemble.is_standalone:
        assert actual.predict_rule(rows).tolist() == expected.predict_rule(rows).tolist()
    assert actual.event == expected.event
    assert actual.predict_reasons(rows).tolist() == expected.predict_reasons(rows).tolist()


def generate_later_rows():
    """Return few rows, from a population with another event rate, so that some rules have no rows."""
    rows = generate_rows(seed=1)
    return rows[(rows.default == "bad") | (rows.index % 3 == 0)].query("age < 60")


def insert_rule(model, condition):
    """Return the compiled policy of `model` with a first rule for `condition`, and that rule's prediction."""
    prediction = model.classes[0] if model.classes else 12_345
    outcome = str(prediction)
    if model.kind == "scorecard":
        prediction = model.event
        outcome = f"add 1000 for {prediction}" if len(model.classes) > 2 else "add 1000 points"
        if model.ensemble.settings.bank_scale:
            outcome = "subtract 1000 points"
    text = model.emit("policy").replace("\nif ", f"\nif {condition} then {outcome}\nif ", 1)
    return compile_text(text, generate_rows()), prediction


def test_cases_cover_every_training_option():
    covered = {name for case in CASES.values() for name in case.options} | {"features", "start"}
    covered -= {"is_calibrated", "is_linear"}  # They describe an imported model.
    assert covered == {option.name for option in fields(TrainOptions)} - {option.name for option in fields(ReadOptions)}


@parametrize_cases(CASES)
def test_saving_and_pickling_keep_outputs_and_settings(name):
    model = build_model(name)
    model.save(file := io.BytesIO())
    for copy in (treegen.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model))):
        assert copy == model
        assert copy.ensemble.settings == model.ensemble.settings
        assert_same_outputs(copy, model, generate_rows(seed=1))


@parametrize_cases(EDITABLE_CASES)
@pytest.mark.parametrize("with_data", [False, True], ids=["without data", "with data"])
@pytest.mark.sampled
def test_policy_round_trip_keeps_outputs_before_and_after_refresh(name, with_data):
    model = build_model(name)
    compiled = compile_text(model.emit("policy"), generate_rows() if with_data else None)
    assert compiled == model
    assert_same_outputs(compiled, model, generate_rows(seed=1))
    assert_same_outputs(compiled.refresh(generate_later_rows()), model.refresh(generate_later_rows()), generate_rows())


@parametrize_cases(TRAINED_CASES)
def test_refresh_on_training_rows_changes_no_output(name):
    model = build_model(name)
    assert model.n_rules > 2
    assert model.refresh(generate_rows()) == model
    assert_same_outputs(compile_text(model.emit("policy")).refresh(generate_rows()), model, generate_rows(seed=1))


@parametrize_cases(TRAINED_CASES)
def test_refresh_in_database_equals_refresh_in_memory(name, tmp_path):
    model = build_model(name)
    rows = generate_rows(seed=1)
    if model.ensemble.settings.fractional_rows:
        rows = rows.dropna()  # A database counts whole rows only.
    rows.to_parquet(tmp_path / "rows.parquet")
    in_database = model.refresh(db="duckdb:///:memory:", table=str(tmp_path / "rows.parquet"))
    assert_same_outputs(in_database, model.refresh(rows), rows)


@parametrize_cases(CASES)
def test_monitor_on_training_rows_raises_no_alarm(name):
    rows = generate_rows()
    assert build_model(name).monitor(rows).alarms == []
    assert build_model(name).monitor(rows.astype({"income": "float32", "debt": "float32"})).alarms == []


@parametrize_cases(TRAINED_CASES)
def test_edit_changes_only_matching_rows(name):
    model = build_model(name)
    edited, _ = insert_rule(model, "income is above 70000 and region is west")
    assert_same_outputs(edited, model, generate_rows(seed=1).query("income <= 70000 or region != 'west'"))


@parametrize_cases(TRAINED_CASES)
def test_added_rule_keeps_outcome_through_every_command(name):
    model = build_model(name)
    edited, prediction = insert_rule(model, "income is above 70000 and region is west")
    variants = [edited, edited.refresh(generate_later_rows())]
    variants.append(compile_text(variants[-1].emit("policy")).refresh(generate_rows()))
    if model.classes and (model.ensemble.is_standalone or len(model.classes) == 2):
        variants += [variant.with_cutoff(cutoff) for variant in variants for cutoff in (0.05, 0.95)]
    rows = generate_rows(seed=2).query("income > 70000 and region == 'west'")
    for variant in variants:
        if prediction is None:  # A regression scorecard.
            assert variant.rules()[0].points == [1000] or variant.rules()[-1].points == [1000]
        else:
            assert set(variant.predict(rows).tolist()) == {prediction}


@parametrize_cases([name for name in TRAINED_CASES if "monotone" in CASES[name].options])
def test_monotone_constraint_survives_policy_and_refresh(name):
    refreshed = compile_text(build_model(name).emit("policy")).refresh(generate_rows(seed=3, row_count=150))
    constraints = {
        key: direction for key, direction in CASES[name].options["monotone"].items() if key in refreshed.inputs
    }
    assert constraints
    assert constraints.items() <= refreshed.monotone.items()


@parametrize_cases([name for name in POLICY_CASES if name in EDITABLE_CASES])
def test_no_refresh_or_cutoff_changes_decision_rules(name):
    model = build_model(name)
    variants = [model.refresh(generate_later_rows()), compile_text(model.emit("policy")).refresh(generate_rows(seed=2))]
    assert all(variant.inner != model.inner for variant in variants)
    if model.classes:
        variants += [variant.with_cutoff(cutoff) for variant in (model, *variants) for cutoff in (0.05, 0.95)]
    minors = generate_rows(seed=2).query("age < 21")
    for variant in variants:
        assert variant.ensemble.rule_list.formulas == model.ensemble.rule_list.formulas
        assert set(variant.predict(minors)) == {"decline"}
        assert set(variant.predict_reasons(minors)[:, 0]) == {"R01 Under age"}


def test_no_refresh_or_cutoff_changes_written_prediction():
    model = build_model("rule list")
    rows = generate_rows(seed=2)
    for variant in (model, compile_text(model.emit("policy")).refresh(generate_later_rows())):
        for cutoff in (0.05, 0.95):
            assert variant.predict(rows, cutoff=cutoff).tolist() == model.predict(rows).tolist()


@parametrize_cases([name for name in POLICY_CASES if name in EDITABLE_CASES])
def test_policy_counts_same_decisions_in_database_and_in_memory(name, tmp_path):
    model = build_model(name)
    rows = generate_rows(seed=1)
    rows.to_parquet(tmp_path / "rows.parquet")
    database = {"db": "duckdb:///:memory:", "table": str(tmp_path / "rows.parquet")}
    in_memory = model.evaluate(rows).by_decision
    assert {item.decision: item.rows for item in in_memory if item.rows} == Counter(model.predict(rows).tolist())
    for result in (model.evaluate(**database), model.monitor(**database)):
        for actual, expected in zip(result.by_decision, in_memory, strict=True):
            assert asdict(actual) == pytest.approx(asdict(expected))
    assert_same_outputs(model.refresh(**database), model.refresh(rows), rows)
