"""One test for each training step that the other files do not cover. Each fails if its step is disabled."""

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.training.tables import fit_model, make_noise_table, make_smooth_table, make_step_table, sample_bernoulli


def expand_rows(columns, *rows):
    """Return a DataFrame of `rows`, each repeated by the count in its last element."""
    return pd.DataFrame([row[:-1] for row in rows for _ in range(row[-1])], columns=columns)


def train_c45(frame, **options):
    return treegen.train(frame, "y", algorithm="c45", **options)


def get_root_feature(model):
    return next(iter(model.to_dict()))


def test_c45_raises_subtree_that_fits_parent_rows():
    rows = [("u", "x", "x", "p", 8), ("u", "x", "z", "n", 2), ("u", "z", "z", "p", 8), ("v", "x", "z", "n", 2)]
    frame = expand_rows(["decoy", "a", "b", "y"], *rows)
    assert get_root_feature(train_c45(frame, prune="none")) == "decoy"
    assert (train_c45(frame).inputs, train_c45(frame).n_leaves) == (["a", "b"], 3)


def test_c45_routes_missing_values_to_best_branch_instead_of_heaviest():
    frame = expand_rows(["x", "y"], ("big", "a", 60), ("small", "b", 30), (None, "b", 10))
    assert train_c45(frame).predict({"x": None}) == "b"


def test_c45_splits_rows_with_missing_values_fractionally():
    frame = expand_rows(["x", "y"], ("big", "a", 60), ("small", "b", 30), (None, "b", 9))
    assert train_c45(frame).predict_proba({"x": "big"}) == pytest.approx([60 / 66, 6 / 66])


def test_c45_collapses_split_without_error_reduction_even_unpruned():
    frame = expand_rows(["x", "y"], ("u", "a", 30), ("v", "a", 20), ("v", "b", 15))
    assert train_c45(frame, prune="none").n_leaves == 1


def test_c45_skips_high_gain_ratio_with_below_average_gain():
    frame = expand_rows(["broad", "y"], ("u", "a", 36), ("u", "b", 14), ("v", "a", 14), ("v", "b", 36))
    frame["narrow"] = np.arange(100) < 5
    assert get_root_feature(treegen.train(frame, "y", algorithm="id3", criterion="gain-ratio")) == "narrow"
    assert get_root_feature(train_c45(frame, prune="none")) == "broad"


def test_c45_penalizes_numeric_feature_for_threshold_count():
    frame = make_noise_table(100, 1).assign(y=np.arange(100) % 2)
    assert train_c45(frame, prune="none").n_leaves == 1


def test_c45_raises_min_leaf_for_thresholds_in_large_node():
    frame = pd.DataFrame({"x": np.arange(1000), "y": np.arange(1000) < 20})
    assert list(train_c45(frame, max_depth=1).to_dict()["x"]) == ["<= 24.5", "> 24.5"]


def test_c45_applies_min_leaf_to_only_two_branches():
    frame = expand_rows(["x", "y"], ("u", "a", 10), ("v", "b", 10), ("w", "a", 1))
    assert train_c45(frame).n_leaves == 3


def test_cart_prunes_by_brier_score_when_no_rule_changes_prediction():
    frame = make_noise_table(3000)
    frame["y"] = sample_bernoulli(np.where(frame["x0"] > 0, 0.3, 0.02))
    assert get_root_feature(treegen.train(frame, "y", algorithm="cart")) == "x0"


def test_auto_penalizes_feature_for_candidate_split_count():
    """Without the penalty, the best of twenty noise features has a higher gain than the informative `flag`."""
    roots = []
    for seed in range(20):
        frame = make_noise_table(200, 20, seed).assign(flag=np.arange(200) % 2 == 0)
        frame["y"] = sample_bernoulli(np.where(frame["flag"], 0.62, 0.38), seed)
        roots.append(get_root_feature(treegen.train(frame, "y", prune="none", max_depth=1)))
    assert roots.count("flag") >= 13


def test_auto_raises_subtree_that_lookahead_misses():
    """`a` and `b` have zero gain individually, so they are not lookahead candidates."""
    frame = pd.DataFrame([(a, b) for a in (0, 1) for b in (0, 1)] * 200, columns=["a", "b"])
    y = frame["a"] ^ frame["b"]
    for index in range(6):
        frame[f"hint{index}"] = np.where(sample_bernoulli(np.full(800, 0.56), index), y, 1 - y)
    model = treegen.train(frame.assign(y=y), "y", min_leaf=1, complexity=0.001)
    assert (model.inputs, model.n_leaves) == (["a", "b"], 4)


def test_forest_distillation_improves_splits_on_small_noisy_table():
    test_frame = make_smooth_table(5000, seed=99, noise_std=0)
    ratios = []
    for seed in range(8):
        frame = make_smooth_table(300, seed, noise_std=1)
        distilled = treegen.train(frame, "y", min_leaf=8)
        undistilled = treegen.train(frame, "y", min_leaf=8, prune="none", max_leaves=distilled.n_leaves)
        errors = [np.mean((model.predict(test_frame) - test_frame["y"]) ** 2) for model in (distilled, undistilled)]
        ratios.append(errors[0] / errors[1])
    assert np.mean(ratios) < 0.9


@pytest.mark.parametrize("kind", ["numbers", "probabilities", "labels"])
def test_auto_trades_small_score_loss_for_fewer_rules(kind):
    frame = make_smooth_table(3000, noise_std=0.5) if kind == "labels" else make_smooth_table(2000, noise_std=1)
    if kind != "numbers":
        frame["y"] = frame["y"] > 0
    path = fit_model(frame, metric="accuracy" if kind == "labels" else "auto").pruning_path
    selected = next(entry for entry in path if entry.chosen)
    validated = [entry for entry in path if entry.validation_score is not None]
    assert selected.complexity > max(validated, key=lambda entry: entry.validation_score).complexity


def test_auto_prefers_split_that_changes_predicted_label():
    """`rate` reduces log loss slightly more, but `label` reduces classification errors."""
    frame = make_noise_table(6000, 2).set_axis(["rate", "label"], axis=1)
    frame = pd.DataFrame({"rate": frame["rate"] > 0, "label": frame["label"] > 1.3})
    frame["y"] = sample_bernoulli(np.where(frame["label"], 0.72, np.where(frame["rate"], 0.44, 0.14)))
    assert treegen.train(frame, "y", algorithm="id3", max_depth=1).inputs == ["rate"]
    assert treegen.train(frame, "y", max_leaves=2).inputs == ["label"]


def test_noisy_step_yields_about_two_rules():
    assert np.mean([treegen.train(make_step_table(600, seed), "y").n_leaves for seed in range(0, 20, 2)]) < 3
