"""Probability estimates and rule support in the default tree."""

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.support import slow
from tests.training.tables import (
    count_rows_per_rule,
    fit_model,
    make_dataset,
    make_noise_table,
    make_smooth_table,
    make_step_table,
    sample_bernoulli,
    score_options,
)
from treegen.errors import DataError, OptionError


def make_two_factor_table(n_rows=4000):
    """Return a table where `big` determines the majority class and `small` shifts its probability, never across 0.5."""
    frame = (make_noise_table(n_rows, 2) > 0).set_axis(["big", "small"], axis=1)
    return frame.assign(y=sample_bernoulli(0.05 + 0.55 * frame["big"] + 0.25 * frame["small"]))


def test_split_that_changes_no_label_is_kept_unless_metric_is_accuracy():
    assert treegen.train(make_two_factor_table(), "y").n_leaves == 4
    assert treegen.train(make_two_factor_table(), "y", metric="accuracy").n_leaves == 2


def test_rare_events_are_ranked():
    channel = np.random.default_rng(0).choice(3, 150_000)
    frame = pd.DataFrame(
        {"channel": np.array(["mail", "shop", "web"])[channel], "x": make_noise_table(150_000, 1)["x0"]}
    )
    model = treegen.train(frame.assign(y=sample_bernoulli(np.array([0.0002, 0.0012, 0.0045])[channel])), "y")
    mail, shop, web = model.predict_proba({"channel": ["mail", "shop", "web"], "x": [0, 0, 0]})[:, 1]
    assert mail < shop < web
    assert "--cutoff" in model.notes[-1]


def test_short_run_of_events_gets_no_separate_rule():
    x = np.arange(6000.0)
    frame = pd.DataFrame({"x": x, "y": sample_bernoulli(np.where(x > 3000, 0.2, 0.02)) | ((x >= 5978) & (x < 5990))})
    assert count_rows_per_rule(treegen.train(frame, "y"), frame).min() >= 25


def test_noiseless_table_keeps_small_exception():
    x = np.arange(6000.0)
    frame = pd.DataFrame({"x": x, "y": (x > 3000) ^ (x < 7)})
    assert (treegen.train(frame, "y").predict(frame) == frame["y"]).all()


def test_smoothing_shrinks_probabilities_and_preserves_counts():
    frame = pd.DataFrame({"x": np.arange(40), "y": np.arange(40) < 8})
    tree = fit_model(frame, min_leaf=8).tree
    assert tree.counts[1].tolist() == [0, 8]
    assert tree.probabilities[1, 1] == pytest.approx((8 + 8 * 0.2) / (8 + 8))
    assert treegen.train(frame, "y").predict_proba(frame).max() < 1
    assert treegen.train(frame, "y", algorithm="cart").predict_proba(frame).max() == 1


@pytest.mark.parametrize("options", [{}, {"metric": "accuracy"}, {"costs": {(True, False): 2}}], ids=str)
def test_unpruned_tree_reaches_max_leaves_with_single_predicted_label(options):
    frame = make_noise_table(4000)
    frame["y"] = sample_bernoulli(np.where(frame["x0"] > 0, 0.08, 0.02))
    assert treegen.train(frame, "y", prune="none", max_leaves=10, min_leaf=100, **options).n_leaves == 10


@pytest.mark.parametrize("algorithm", ["auto", "id3", "cart"])
def test_min_leaf_accepts_percentage(algorithm):
    frame = make_step_table(400)
    by_percentage, by_count = (
        treegen.train(frame, "y", algorithm=algorithm, prune="none", min_leaf=n) for n in ("5%", 20)
    )
    assert str(by_percentage) == str(by_count)
    assert count_rows_per_rule(by_percentage, frame).min() >= 20


@pytest.mark.parametrize("algorithm", ["auto", "id3", "c45", "cart"])
def test_event_defaults_to_minority_of_two_classes(algorithm):
    def fit_event(labels, **options):
        frame = pd.DataFrame({"x": range(len(labels)), "y": list(labels), "w": [9] + [1] * (len(labels) - 1)})
        return fit_model(frame, algorithm=algorithm, **options).tree.schema.event

    assert [fit_event("abb"), fit_event("aab"), fit_event("aabb"), fit_event("abc")] == [0, 1, 1, None]
    assert [fit_event("abb", event="b"), fit_event("abc", event="c"), fit_event("abb", weight="w")] == [1, 2, 1]
    assert fit_event([True, False, False], event=False) == 0


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"event": "maybe"}, OptionError, "no class"),
        ({"metric": "auc"}, OptionError, "no metric"),
        ({"metric": "accuracy", "algorithm": "cart"}, OptionError, "--metric accuracy.*--algorithm cart"),
        ({"metric": "accuracy", "task": "regression"}, OptionError, "needs classes"),
        ({"min_leaf": "80%"}, OptionError, "up to 50%"),
        ({"min_leaf": 0.05}, OptionError, "such as '5%'"),
        ({"group": "y"}, OptionError, "cannot also be the group"),
        ({"group": "one"}, DataError, "fewer than two groups"),
        ({"weights_are": "counts"}, OptionError, "--weights-are counts.*--weight"),
    ],
    ids=str,
)
def test_invalid_options_are_rejected(options, error_type, message):
    with pytest.raises(error_type, match=message):
        treegen.train({"x": range(9), "one": [1] * 9, "y": [0, 1, 1] * 3}, "y", **options)


def test_score_includes_baseline_and_auc():
    frame = make_two_factor_table()
    score = score_options(frame)
    from sklearn.metrics import roc_auc_score

    assert score.baseline == pytest.approx(1 - frame["y"].mean(), abs=1e-6)
    assert score.auc == pytest.approx(roc_auc_score(frame["y"], 2 * frame["big"] + frame["small"]), abs=0.002)
    assert score_options(frame, max_depth=0).auc == 0.5


def test_integer_features_get_integer_thresholds():
    frame = pd.DataFrame({"x": np.arange(200) % 5 - 2, "y": np.arange(200) % 5 > 1})
    assert treegen.train(frame, "y").to_dict() == {"x": {"<= -1": False, "> -1": True}}
    assert treegen.train(frame, "y", algorithm="cart").to_dict() == {"x": {"<= -0.5": False, "> -0.5": True}}
    assert treegen.train(frame.assign(x=frame["x"] + 0.25), "y").predict({"x": [-0.6, 0.1]}).tolist() == [False, True]


@slow
def test_large_table_is_pruned_on_holdout_within_default_leaf_limit():
    frame = make_smooth_table(60_000, noise_std=0.2)
    model = treegen.train(frame, "y")
    assert 20 < model.n_leaves <= 120
    assert "holdout" in fit_model(frame).pruning_description
    assert "holdout" in score_options(frame).method
    means = frame.groupby(model.predict_rule(frame))["y"].transform("mean")
    np.testing.assert_allclose(model.predict(frame), means)  # The means include the holdout rows.
    (note,) = model.notes
    larger_model = treegen.train(frame, "y", max_leaves=int(note.rstrip(".").rpartition(" ")[2]))
    test_frame = make_smooth_table(20_000, seed=5, noise_std=0.2)
    errors = [np.mean((tree.predict(test_frame) - test_frame["y"]) ** 2) for tree in (model, larger_model)]
    assert errors[1] < 0.7 * errors[0]


def test_refinement_respects_default_leaf_limit():
    frame = make_smooth_table(12_000, noise_std=0.3)
    model = treegen.train(frame.assign(y=frame["y"] // 1), "y", task="classification")
    assert model.n_leaves <= 120
    assert "would raise the accuracy" in model.notes[0]


def test_wide_table_uses_three_folds():
    frame = make_noise_table(400, 2600)
    assert "3-fold" in fit_model(frame.assign(y=frame["x7"] > 0)).pruning_description


@slow
def test_peak_memory_is_bounded_with_many_classes():
    import tracemalloc

    frame = make_noise_table(10_000).assign(y=[f"c{n % 1000}" for n in range(10_000)])
    treegen.train(frame[:100], "y")  # Exclude JIT compilation from the measurement.
    tracemalloc.start()
    treegen.train(frame, "y")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600e6


def test_ambiguous_task_emits_warning():
    def collect_warnings(y, **options):
        return " ".join(treegen.train({"x": np.arange(600) % 300, "y": y}, "y", **options).notes)

    x = np.arange(600) % 300
    assert "--task classification" in collect_warnings(x // 10 * 10)
    assert "--task regression" in collect_warnings(x // 30)
    assert "--task" not in collect_warnings(x // 30, task="classification") + collect_warnings(
        x // 150
    ) + collect_warnings(x) + collect_warnings(x // 10 + 0.5)


def test_weight_interpretation_is_reported_and_configurable():
    frame = make_step_table(500).assign(w=np.random.default_rng(0).integers(500, 5000, 500))

    def train_weighted(frame, **options):
        return treegen.train(frame, "y", weight="w", algorithm="c45", **options)

    fractional = frame.assign(w=frame["w"] + 0.5)
    assert "--weights-are relative" in train_weighted(frame).notes[0]
    assert "--weights-are counts" in train_weighted(fractional).notes[0]
    assert train_weighted(frame, weights_are="relative").n_leaves == train_weighted(fractional).n_leaves < 20
    assert train_weighted(fractional, weights_are="counts").n_leaves > 50
    assert make_dataset(frame, weight="w", weights_are="relative").weights.mean() == pytest.approx(1)


@pytest.mark.parametrize("algorithm", ["auto", "cart"])
def test_pushdown_sets_event_and_keeps_auto_thresholds_and_smoothing(algorithm, tmp_path):
    from treegen.database.relation import open_relation
    from treegen.options import TrainOptions
    from treegen.training.pushdown.fit import fit_in_database

    make_two_factor_table(8000).astype({"big": int}).assign(x=make_noise_table(8000, 1, seed=9)["x0"]).to_parquet(
        tmp_path / "t.parquet"
    )
    with open_relation(tmp_path / "t.parquet", None, None, force_pushdown=True) as relation:
        result = fit_in_database(relation, "y", TrainOptions(algorithm=algorithm))
    tree = result.fitted.tree
    assert (tree.schema.event, result.score.auc > 0.75, 0.5 < result.score.baseline < 0.6) == (1, True, True)
    if algorithm == "auto":
        assert (tree.n_leaves, tree.threshold[0]) == (4, 0)
        assert (tree.totals[1:] != tree.counts[1:]).all()
    else:
        assert (tree.threshold[0], (tree.totals == tree.counts).all()) == (0.5, True)
