"""Tree refinement in the default algorithm."""

import itertools

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.support import PENGUINS, make_random_table, read_csv
from tests.training.tables import fit_model, score_options
from treegen.options import TrainOptions
from treegen.training.tree.fit import describe_method


def make_xor_table(n_rows=600):
    """Return a table where `y` is `a` XOR `b`, but `decoy` has the highest gain as a single split."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2, (n_rows, 2)), columns=["a", "b"])
    y = frame["a"] ^ frame["b"]
    return frame.assign(decoy=np.where(rng.random(n_rows) < 0.7, y, 1 - y), y=y)


def test_refinement_finds_smaller_tree_than_greedy_growth():
    frame = make_xor_table()
    greedy, refined = (treegen.train(frame, "y", algorithm=algorithm) for algorithm in ("cart", "auto"))
    assert (greedy.n_leaves, refined.n_leaves, refined.inputs) == (8, 4, ["a", "b"])
    assert (refined.predict(frame) == frame["y"]).all()


def test_lookahead_finds_split_pair_within_max_depth():
    assert treegen.train(make_xor_table(), "y", max_depth=2).inputs == ["a", "b"]


def test_max_leaves_yields_best_tree_instead_of_greedy_prefix():
    frame = make_xor_table()
    greedy, refined = (treegen.train(frame, "y", algorithm=algorithm, max_leaves=4) for algorithm in ("cart", "auto"))
    assert np.mean(greedy.predict(frame) == frame["y"]) < 0.9
    assert (refined.n_leaves, np.mean(refined.predict(frame) == frame["y"])) == (4, 1)


def test_tree_is_invariant_to_column_order():
    frame = read_csv(PENGUINS)
    assert str(treegen.train(frame, "species")) == str(treegen.train(frame[frame.columns[::-1]], "species"))


def test_explicit_criterion_is_used():
    models = [treegen.train(PENGUINS, "sex", criterion=criterion) for criterion in ("gini", "entropy", "gain-ratio")]
    assert len({model.fingerprint for model in models}) > 1
    assert describe_method(
        TrainOptions(criterion="gini"), fit_model(read_csv(PENGUINS), "sex", criterion="gini")
    ).startswith("auto with gini")


def test_regression_rules_predict_means_of_training_rows():
    frame = read_csv(PENGUINS).dropna()
    model = treegen.train(frame, "body_mass_g")
    targets_by_rule = frame.groupby(model.predict_rule(frame))["body_mass_g"]
    assert [rule.prediction for rule in model.rules()] == pytest.approx(targets_by_rule.mean().tolist())
    assert [rule.training.support for rule in model.rules()] == targets_by_rule.size().tolist()


def test_noiseless_step_is_recovered_exactly():
    x = np.arange(200)
    model = treegen.train({"x": x, "noise": x * 7 % 11, "y": np.where(x < 50, 0.5, 10.5)}, "y")
    assert model.to_dict() == {"x": {"<= 49": 0.5, "> 49": 10.5}}


@pytest.mark.parametrize(("seed", "n_classes"), list(itertools.product(range(5), (0, 3))))
def test_refined_trees_respect_limits_and_verify(seed, n_classes):
    frame = make_random_table(seed, n_rows=300, n_classes=n_classes)
    model = treegen.train(frame, "y", prune="none", max_leaves=9, max_depth=4, min_leaf=6)
    row_counts = np.bincount(model.predict_rule(frame))[1:]
    assert (1 < model.n_leaves <= 9, model.depth <= 4, row_counts.min() >= 6) == (True, True, True)
    assert row_counts.tolist() == [rule.training.support for rule in model.rules()]
    assert [size["leaves"] for size in model.sizes if size["chosen"]] == [model.n_leaves]
    assert model.verify(data=frame).ok


def test_reported_score_is_unbiased_on_noise():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 20))).assign(y=np.arange(400) % 2)
    model = treegen.train(frame, "y", prune="none", max_leaves=30)
    assert np.mean(model.predict(frame) == frame["y"]) > 0.8
    assert score_options(frame, prune="none", max_leaves=30).value == pytest.approx(0.5, abs=0.07)
