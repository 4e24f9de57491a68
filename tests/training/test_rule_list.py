"""Learning ordered rules, with and without a required precision."""

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.invariants.models import FEATURES, compile_text, generate_rows
from tests.support import run_cli
from treegen.errors import DataError, OptionError
from treegen.model.formulas import evaluate_formula, iter_atoms, list_conjuncts
from treegen.training.binned.binning import ColumnBins
from treegen.training.binned.rules import BinnedSample
from treegen.training.rule_list.search import build_search


def train_rules(rows=None, target="default", **options):
    rows = generate_rows(row_count=3000) if rows is None else rows
    return treegen.train(rows, target, algorithm="rules", features=FEATURES, **options)


def count_conditions(model):
    return sum(len(rule.conditions) for rule in model.rules())


def test_list_matches_tree_quality_with_fewer_conditions():
    rows = generate_rows(row_count=3000)
    new_rows = generate_rows(1, 20_000)
    tree = treegen.train(rows, "default", features=FEATURES)
    rules = train_rules()
    assert rules.kind == "rule list"
    assert rules.evaluate(new_rows).scores["auc"] > tree.evaluate(new_rows).scores["auc"] - 0.01
    assert count_conditions(rules) <= 0.6 * count_conditions(tree)


@pytest.mark.parametrize("target", ["default", "grade", "loss"])
@pytest.mark.sampled
def test_every_condition_excludes_a_row_that_reaches_it(target):
    rows = generate_rows(row_count=3000)
    model = train_rules(target=target).ensemble
    remaining = [model.encode_record(row) for row in rows.to_dict("records")]
    for rule in model.tree.rules[:-1]:
        conjuncts = list_conjuncts(rule.compute_formula())
        matches = np.array([[evaluate_formula(item, row) for item in conjuncts] for row in remaining])
        assert matches.all(axis=1).any()
        for position in range(len(conjuncts)):
            assert np.delete(matches, position, axis=1).all(axis=1).sum() > matches.all(axis=1).sum()
        remaining = [row for row, is_match in zip(remaining, matches.all(axis=1), strict=True) if not is_match]


@pytest.mark.parametrize("options", [{}, {"min_precision": 0.7}])
@pytest.mark.sampled
def test_result_is_independent_of_row_order_and_threads(options, monkeypatch):
    expected = train_rules(**options)
    monkeypatch.setenv("TREEGEN_THREADS", "1")
    assert train_rules(generate_rows(row_count=3000).sample(frac=1, random_state=0), **options) == expected


@pytest.mark.parametrize("options", [{}, {"min_precision": 0.5}])
def test_limits_bound_rules_and_conditions(options):
    model = train_rules(max_rules=4, max_depth=2, **options)
    assert 1 < model.n_rules <= 4
    assert all(len(list(iter_atoms(rule.compute_formula()))) <= 2 for rule in model.ensemble.tree.rules)


def test_start_rules_stay_on_top_as_written(tmp_path):
    rules = "".join(f"if age is {age} and income is below {age}000 then good\n" for age in range(20, 50))
    rules += 'if plan is top:\n  if debt is missing then bad because "No debt figure"\n  otherwise good\n'
    (tmp_path / "start.policy").write_text(rules)
    model = train_rules(start=tmp_path / "start.policy", cutoff=0.05)
    written = compile_text(f"predict default\n{rules}otherwise good\n", generate_rows())
    rows = generate_rows(1)
    is_given = written.predict_rule(rows) <= 32
    assert model.n_rules > 33
    assert (model.predict_rule(rows) <= 32).tolist() == is_given.tolist()
    assert model.predict(rows)[is_given].tolist() == written.predict(rows)[is_given].tolist()
    assert model.rules()[30].because == "No debt figure"


def test_min_precision_holds_on_new_rows():
    model = train_rules(generate_rows(row_count=8000), min_precision=0.8)
    rows = generate_rows(1, 40_000)
    is_flagged = model.predict(rows) == "bad"
    is_event = rows.default == "bad"
    assert [rule.prediction for rule in model.rules()] == ["bad"] * (model.n_rules - 1) + ["good"]
    assert is_event[is_flagged].mean() >= 0.78
    estimate = model.ensemble.metadata.precision[-1]
    assert estimate.recall == pytest.approx(is_flagged[is_event].mean(), abs=0.06)
    tree = treegen.train(generate_rows(row_count=8000), "default", features=FEATURES, cutoff=0.8)
    assert is_flagged[is_event].mean() >= max((tree.predict(rows) == "bad")[is_event].mean(), 0.05)


def test_min_precision_prints_held_out_table(tmp_path):
    generate_rows(row_count=3000)[[*FEATURES, "default"]].to_csv(tmp_path / "rows.csv", index=False)
    options = ["--algorithm", "rules", "--min-precision", "0.7", "-o", tmp_path / "model.json"]
    result = run_cli("train", tmp_path / "rows.csv", "--target", "default", *options)
    assert "hits  precision   recall" in result.stdout


def test_unreachable_precision_gives_no_rules():
    rows = generate_rows(row_count=2000).assign(default=np.random.default_rng(5).random(2000) < 0.2)
    model = train_rules(rows, min_precision=0.9)
    assert model.n_rules == 1
    assert any("No rule reached" in note for note in model.notes)


@pytest.mark.parametrize(
    "options",
    [
        {"min_precision": 1.5},
        {"min_precision": 0.8, "cutoff": 0.3},
        {"min_precision": 0.8, "target": "loss"},
        {"min_precision": 0.8, "target": "grade"},
        {"monotone": {"age": "up"}},
        {"max_leaves": 4},
    ],
)
def test_inapplicable_options_are_rejected(options):
    with pytest.raises(OptionError):
        train_rules(**options)


def test_min_precision_needs_rows_to_validate():
    with pytest.raises(DataError, match="too few"):
        train_rules(generate_rows().head(20), min_precision=0.8)


@pytest.mark.parametrize("seed", range(5))
def test_kernel_gain_equals_recomputed_score(seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 7, (600, 3)).astype(np.uint8)
    classes = ((codes[:, 0] > 3) + (codes[:, 1] % 3 == 0) * (codes[:, 2] < 4) + (rng.random(600) < 0.2)) % 3
    sample = BinnedSample(codes, np.eye(3)[classes], rng.random(600) + 0.5, np.ones(600))
    ordered = ColumnBins(np.ones(7, bool), np.arange(5.0), np.zeros(5))
    search = build_search(sample, [ordered, ColumnBins(np.ones(7, bool)), ordered], 3, 5, 0.3)
    fit = search.grow_rules(3)

    def compute_score(rules):
        scores = search.build_fit(rules).scores
        return (scores[:-1] - scores[-1]).sum()

    insertions = search._extend_rule(fit, (), 6)
    assert insertions
    for net_gain, rule, index in insertions:
        gain = compute_score((*fit.rules[:index], rule, *fit.rules[index:])) - compute_score(fit.rules)
        assert net_gain == pytest.approx(search._compute_net_gain(fit, rule, gain))


@pytest.mark.parametrize("algorithm", ["auto", "rules", "scorecard", "cart", "c45", "id3"])
def test_indicator_column_prints_as_equality(algorithm):
    flag = np.arange(400) % 2
    rows = pd.DataFrame({"flag": flag, "y": np.where(np.arange(400) % 11 == 0, 1 - flag, flag)})
    model = treegen.train(rows, "y", algorithm=algorithm)
    for candidate in (model, compile_text(model.emit("policy"))):
        conditions = {text for rule in candidate.rules() for text in rule.conditions}
        assert conditions
        assert {text.removesuffix(" (or missing)") for text in conditions} <= {"flag is 0", "flag is 1"}
        assert candidate.predict({"flag": 2}) == 1


def test_written_equality_on_indicator_data_stays_exact():
    rows = pd.DataFrame({"flag": [0, 1, 1], "y": ["a", "b", "b"]})
    model = compile_text("predict y\nif flag is 1 then b\notherwise a\n", rows)
    assert model.predict({"flag": 2}) == compile_text(model.emit("policy")).predict({"flag": 2}) == "a"


def test_pure_rule_passes_high_cutoff_on_clean_table():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.integers(0, 10, 5000), "b": rng.integers(0, 12, 5000), "c": rng.random(5000)})
    is_pure = (rows.a == 9) & (rows.b == 11)
    rows["y"] = is_pure | ((rows.a == 0) & (rows.b < 2)) | ((rows.a == 4) & (rng.random(5000) < 0.4))
    assert treegen.train(rows, "y", cutoff=0.8).predict(rows)[is_pure].all()


@pytest.mark.parametrize("row_count", [9_900, 10_400, 51_000])
@pytest.mark.sampled
def test_default_tree_has_one_size_limit(row_count):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.integers(0, 80, row_count)})
    model = treegen.train(rows.assign(y=rows.x % 2 == 0), "y", kind={"x": "number"})
    assert model.n_leaves == 80
