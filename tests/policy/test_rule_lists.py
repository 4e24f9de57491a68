"""Ordered rules: their meaning, their size, and the errors at compile time."""

import io
import json
import random
import re
from functools import cache

import jsonschema
import pandas as pd
import pytest

import treegen
from tests.codegen.backends import FAST_BACKENDS, SLOW_BACKENDS, verify_backend
from tests.invariants.models import compile_text
from tests.policy.random_policies import find_first_match, format_policy, generate_row, generate_rules
from tests.support import ROOT, assert_verified, load_generated_python, slow
from treegen.verification.rule_goals import GoalFinder

RULE_COUNTS = [1, 2, 7, 60, pytest.param(200, marks=slow), pytest.param(2000, marks=slow)]


@cache
def build_case(rule_count, seed=0):
    """Return a compiled random policy, its rules, and rows that reach every rule."""
    rules, witnesses = generate_rules(rule_count, seed)
    rng = random.Random(seed)
    return compile_text(format_policy(rules)), rules, witnesses + [generate_row(rng) for _ in range(300)]


@pytest.mark.parametrize("rule_count", RULE_COUNTS)
def test_random_policy_matches_first_match_evaluator(rule_count):
    model, rules, rows = build_case(rule_count)
    expected = [find_first_match(rules, row) for row in rows]
    assert len({number for number, _ in expected}) == rule_count + 1
    model.save(file := io.BytesIO())
    for copy in (model, treegen.load(io.BytesIO(file.getvalue())), compile_text(model.emit("policy"))):
        assert (copy.kind, copy.n_rules, copy) == ("rule list", rule_count + 1, model)
        assert list(zip(copy.predict_rule(rows), copy.predict(rows), strict=True)) == expected
    assert [(model.predict_rule(row), model.predict(row)) for row in rows[-100:]] == expected[-100:]
    predict = load_generated_python(model)["predict"]
    assert [predict(row) for row in rows] == [decision for _, decision in expected]


@pytest.mark.parametrize("rule_count", [7, 60])
def test_default_backends_match_random_policy(rule_count):
    model, _, rows = build_case(rule_count)
    checks = model.verify(data=rows)
    assert_verified(checks)
    assert {check.leaves_reached for check in checks} == {rule_count + 1}


@slow
@pytest.mark.xdist_group("long_rule_list")
@pytest.mark.parametrize("backend", ["python", "json", *FAST_BACKENDS, *SLOW_BACKENDS])
def test_every_language_matches_2000_rules(backend, monkeypatch):
    model, _, rows = build_case(2000)
    use_only_rule_probes(monkeypatch)
    if backend == "jsonlogic":  # Its interpreter needs 10 ms for each row.
        use_fewer_probes(monkeypatch)
        rows = rows[::20]
    check = verify_backend(model, backend, data=rows, rule_number=True)
    assert check.leaves_reached >= (100 if backend == "jsonlogic" else 2001)


@slow
def test_every_engine_matches_2000_rules(database, monkeypatch):
    model, _, rows = build_case(2000)
    use_only_rule_probes(monkeypatch)
    if database.dialect != "duckdb":
        use_fewer_probes(monkeypatch)
        rows = rows[::20]
    assert_verified(model.verify(db=database.url, data=rows, rule_number=True))


def use_fewer_probes(monkeypatch):
    """Probe only every twentieth rule, down to the last."""
    find_goals = GoalFinder.rule_goals.func
    monkeypatch.setattr(GoalFinder, "rule_goals", property(lambda self: dict(list(find_goals(self).items())[::20])))


def use_only_rule_probes(monkeypatch):
    """Leave out the probes for each condition and each overlap, which the tests of shorter lists run."""
    for method in ("find_condition_goals", "find_overlap_goals"):
        monkeypatch.setattr(f"treegen.verification.rule_goals.GoalFinder.{method}", lambda self: [])


def test_generated_code_has_one_branch_for_each_rule():
    model, _, _ = build_case(60)
    assert len(re.findall(r"return \S+  # rule", model.emit("python"))) == 61
    assert len(re.findall(r"WHEN .* -- rule", model.emit("sql", dialect="duckdb"))) == 60
    document = json.loads(model.emit("json"))
    jsonschema.validate(document, json.loads((ROOT / "treegen/codegen/rules.schema.json").read_text()))
    assert [rule["rule"] for rule in document["rules"]] == [rule.rule for rule in model.rules()] == list(range(1, 62))


def test_verify_detects_every_changed_threshold(tmp_path):
    model = compile_text(format_policy(generate_rules(5, seed=3)[0]))
    source = model.emit("python", rule_number=True)
    matches = list(re.finditer(r"x\d [<>]=? (\d+)\b", source))
    assert len(matches) >= 4
    for match in matches:
        (tmp_path / "predict.py").write_text(f"{source[: match.end()]}.001{source[match.end() :]}")
        assert model.verify(tmp_path / "predict.py").failed, match[0]


def test_verify_detects_swap_of_rules_that_overlap_in_one_point(tmp_path):
    model = compile_text(
        "predict d\nif a >= 5 and b >= 5 then x\nif c > 9 and a < 0 then z\nif a <= 5 and b <= 5 and c is 3 then y\n"
        "otherwise z\n"
    )
    lines = model.emit("python").split("\n")
    first, _, third = (index for index, line in enumerate(lines) if re.match(r"    if [abc] ", line))
    lines[first : first + 2], lines[third : third + 2] = lines[third : third + 2], lines[first : first + 2]
    (tmp_path / "predict.py").write_text("\n".join(lines))
    assert model.verify(tmp_path / "predict.py").failed


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            "if a < 5 and b > 1 then x\nif c is 1 then y\nif a >= 5 and b > 1 then x\nif b > 2 and a > 0 then y",
            r"line 5: .* never fire: the rules on line 2 and line 4 match all",
        ),
        ("if a < 5 then x\nif a < 3 and b > 1 then y", "line 3: .* the rule on line 2 matches all"),
        ("if a < 5 and (b > 1 and b < 0) then x", "line 2: .* no row can meet"),
        ("if a < 5:\n  if a > 7 then x\n  otherwise y", "line 3: .* contradicts the 'if'"),
    ],
)
def test_unreachable_rule_error_names_shadowing_rules(rules, message):
    with pytest.raises(treegen.CorruptModelError, match=message):
        compile_text(f"predict d\n{rules}\notherwise z\n")


def test_coverage_error_gives_example_row():
    with pytest.raises(treegen.CorruptModelError, match=r"No rule covers .* as in the row a=5, b=2\. "):
        compile_text("predict d\nif a < 5 then x\nif a > 5 or b <= 1 then y\n")
    with pytest.raises(treegen.CorruptModelError, match="where a is missing"):
        compile_text("predict d\nif a < 5 then x\nif a >= 5 then y\n")


def test_reason_text_is_in_every_output(tmp_path):
    text = 'R01: "O\'Neil" */ -- {{x}}\nnext'
    model = compile_text(
        'predict d\nif a < 5 and b > 1 then x because "R01: \\"O\'Neil\\" */ -- {{x}}\\nnext"\notherwise y\n'
    )
    rows = [{"a": 1, "b": 2}, {"a": 9, "b": 2}]
    assert model.predict_reasons(rows, 2).tolist() == [[text, None], [None, None]]
    assert load_generated_python(model, reasons=1)["predict_reasons"](rows[0]) == [text]
    assert (model.rules()[0].because, model.explain(rows[0]).because) == (text, text)
    assert compile_text(model.emit("policy")) == model
    assert_verified(model.verify(to=["python", "sql", "json", "c", "javascript"]))
    (tmp_path / "predict.sql").write_text(model.emit("sql", dialect="sqlite").replace("'R01", "'R02"))
    assert model.verify(tmp_path / "predict.sql").failed


def test_explanation_says_why_earlier_rules_fail():
    model = compile_text(
        "predict d\nif a < 5 and b > 1 then x\nif a > 9 or b > 7 then y\nif b > 0 then z\notherwise x\n"
    )
    explanation = model.explain({"a": 6, "b": 2})
    assert (explanation.rule, [step.test for step in explanation.steps]) == (3, ["b > 0"])
    failures = [(rule.rule, [step.test for step in rule.failed]) for rule in explanation.skipped]
    assert failures == [(1, ["a < 5"]), (2, ["a > 9", "b > 7"])]


def test_diff_lists_added_removed_changed_and_moved_rules():
    lines = ["if a < 1 then x", "if b < 2 then y", "if c < 3 then x", "if d < 4 then y", "if e < 5 then x"]
    old = compile_text("\n".join(["predict t", *lines, "otherwise z"]))
    new_lines = ["if f < 6 then y", lines[4], lines[0], "if b < 2.5 then y", lines[3]]
    new = compile_text("\n".join(["predict t", *new_lines, "otherwise z"]))
    diff = old.diff(new, pd.DataFrame({name: [9, 2.2] for name in "abcdef"}))
    assert [(change.change, change.old, change.new) for change in diff.changes] == [
        ("added", None, "if f < 6 then y"),
        ("moved", lines[4], lines[4]),
        ("changed", "if b < 2 then y", "if b < 2.5 then y"),
        ("removed", lines[2], None),
    ]
    assert (diff.changed, bool(diff), bool(old.diff(old))) == (1, True, False)


def test_verify_detects_changed_threshold_in_long_list(tmp_path):
    model, _, _ = build_case(100)
    source = model.emit("python", rule_number=True)
    for match in random.Random(0).sample(list(re.finditer(r"x\d (?:>|<=) -?\d+[.]\d+", source)), 4):
        (tmp_path / "predict.py").write_text(f"{source[: match.end()]}001{source[match.end() :]}")
        assert model.verify(tmp_path / "predict.py").failed, match[0]


def test_list_that_was_saved_as_tree_still_opens():
    model = treegen.load(ROOT / "tests/serialization/saved/v2-ordered-rules.json")
    rows = [{"a": a, "b": b, "c": c} for a in (0, 2, None) for b in (0, 2) for c in (0, 2)]
    expected = ["x" if row["a"] and row["b"] else "y" if row["b"] and row["c"] else "z" for row in rows]
    assert model.n_leaves > model.n_rules == 3
    for copy in (model, compile_text(model.emit("policy"))):
        assert (copy.kind, copy.fingerprint, copy.predict(rows).tolist()) == ("tree", model.fingerprint, expected)
