"""Rules around the score of another model."""

import json
import re

import jsonschema
import numpy as np
import pytest

import treegen
from tests.invariants.models import build_model, compile_text, generate_rows
from tests.support import ROOT, assert_verified, run_cli


def compile_around(inner_name, *rules, data=None):
    return compile_text(
        "\n".join(["predict decision", 'use model "inner.json"', *rules]), data, build_model(inner_name)
    )


@pytest.mark.parametrize("name", ["tree", "scorecard", "scorecard, costs", "lightgbm", "rule list"])
@pytest.mark.parametrize(("phrase", "compare"), [("below", np.less), ("at most", np.less_equal), ("above", np.greater)])
def test_probability_condition_equals_comparison_of_probabilities(name, phrase, compare):
    inner = build_model(name)
    rows = generate_rows(seed=1)
    probabilities = inner.predict_proba(rows)[:, inner.classes.index(inner.event)]
    threshold = float(np.sort(probabilities[(probabilities > 0) & (probabilities < 1)])[100])
    model = compile_around(name, f"if the probability is {phrase} {threshold!r} then x", "otherwise y")
    assert ((model.predict(rows) == "x") == compare(probabilities, threshold)).all()
    assert (model.predict_score(rows) == inner.predict_score(rows)).all()
    assert (model.classes, model.target, model.decisions) == (inner.classes, "default", ["x", "y"])
    assert "exp" not in model.emit("sql", dialect="duckdb").lower().replace("regexp", "")


def test_reasons_are_reason_text_and_then_those_of_inner_model():
    model = build_model("policy")
    rows = generate_rows(seed=1)
    inner_reasons = model.inner.predict_reasons(rows, 3)
    texts = {rule.rule: rule.because for rule in model.rules()}
    for reasons, number, others in zip(
        model.predict_reasons(rows, 3), model.predict_rule(rows), inner_reasons, strict=True
    ):
        assert reasons.tolist() == [*filter(None, [texts[number]]), *others][:3]


def test_integer_score_bands_need_no_otherwise():
    model = compile_around("scorecard", "if the score is at least 0 then x", "if the score is at most -1 then y")
    assert model.n_rules == 2
    with pytest.raises(treegen.CorruptModelError, match="the score=0"):
        compile_around("scorecard", "if the score is above 0 then x", "if the score is at most -1 then y")


@pytest.mark.parametrize(
    ("name", "rule", "message"),
    [
        ("scorecard", "if the probability is below 8 then x", "line 3: '8' is not a probability"),
        ("scorecard", "if the score is missing then x", "never missing"),
        ("scorecard, multiclass", "if the probability is below 0.5 then x", "depends on all 3 scores"),
        ("tree, regression", "if the probability is below 0.5 then x", "no probability"),
        ("scorecard", "cutoff: 0.3", "belongs in that model"),
        ("policy", "if age < 30 then x", "line 2: That model is a policy"),
    ],
)
def test_invalid_policy_is_rejected(name, rule, message):
    with pytest.raises(treegen.CorruptModelError, match=message):
        compile_around(name, rule, "otherwise y")


def test_score_without_model_is_rejected():
    with pytest.raises(treegen.CorruptModelError, match="needs a model"):
        compile_text("predict d\nif the score is above 5 then x\notherwise y\n")


def test_inline_inner_model_can_be_edited():
    model = build_model("policy")
    text = model.emit("policy")
    base = int(re.search(r"start with (-?\d+)", text)[1])
    edited = compile_text(text.replace(f"start with {base}", f"start with {base + 7}"))
    rows = generate_rows(seed=1)
    assert (edited.predict_score(rows) == model.predict_score(rows) + 7).all()
    assert [change.part for change in model.diff(edited).changes] == ["In the inner model: The start"]


def test_policy_around_ensemble_round_trips_through_text():
    model = build_model("policy, lightgbm")
    assert compile_text(model.emit("policy")) == model


def test_rule_can_name_declared_category_that_inner_model_lacks():
    model = compile_around(
        "scorecard", "column region: category of overseas", "if region is overseas then x", "otherwise y"
    )
    rows = generate_rows(seed=1).assign(region=lambda frame: frame.region.replace("east", "overseas"))
    assert ((model.predict(rows) == "x") == (rows.region == "overseas")).all()
    assert (model.predict_score(rows) == build_model("scorecard").predict_score(rows)).all()
    assert model.monitor(generate_rows()).alarms == []


@pytest.mark.parametrize("shift", [-1, 1])
def test_verify_detects_score_threshold_that_is_off_by_one_point(shift, tmp_path):
    scores = set(build_model("scorecard").predict_score(generate_rows()).tolist())
    threshold = next(score for score in sorted(scores) if score - 1 in scores)
    model = compile_around("scorecard", "if age < 21 then x", f"if the score >= {threshold} then y", "otherwise x")
    source = model.emit("python")
    assert f"score >= {threshold}:" in source
    (tmp_path / "predict.py").write_text(source.replace(f"score >= {threshold}:", f"score >= {threshold + shift}:"))
    assert model.verify(tmp_path / "predict.py").failed


@pytest.mark.parametrize("name", ["policy", "policy, tree", "policy, regression"])
@pytest.mark.parametrize("options", [{"expression": True}, {"expression": True, "rule_number": True}, {"strict": True}])
def test_sql_variants_match_policy(name, options):
    assert_verified(build_model(name).verify(dialect=["sqlite", "duckdb"], **options))


def test_json_rules_of_policy_follow_schema():
    schema = json.loads((ROOT / "treegen/codegen/rules.schema.json").read_text())
    for name in ("policy", "policy, tree", "policy, rule list"):
        document = json.loads(build_model(name).emit("json"))
        jsonschema.validate(document, schema)
        assert len(document["rules"]) == 5


def test_rules_give_hits_and_event_rate():
    model = build_model("policy")
    rows = generate_rows(seed=1)
    minors = rows.query("age < 21")
    first = model.rules(rows)[0]
    assert (first.on_data.support, first.on_data.rate) == (len(minors), pytest.approx((minors.default == "bad").mean()))
    assert first.training.support == len(generate_rows().query("age < 21"))


def test_compile_does_not_overwrite_inner_model(tmp_path):
    build_model("scorecard").save(tmp_path / "card.json")
    (tmp_path / "p.policy").write_text('predict d\nuse model "card.json"\nif the score > 0 then x\notherwise y\n')
    result = run_cli("compile", tmp_path / "p.policy", "-o", tmp_path / "card.json")
    assert (result.returncode, treegen.load(tmp_path / "card.json").kind) == (2, "scorecard")
