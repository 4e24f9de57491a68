"""Training on edge-case tables and with each option."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.conformance import TABLES, train_deep_tree, train_on_table
from tests.support import PENGUINS, assert_verified, make_random_table, read_csv
from treegen.errors import DataError, OptionError

ALGORITHMS = ["auto", "id3", "c45", "cart"]
UNPRUNED_CART = {"algorithm": "cart", "prune": "none"}


@pytest.mark.parametrize("name", sorted(set(TABLES) - {"equal rows with different labels"}))
def test_unpruned_tree_fits_training_rows(name):
    model, frame = train_on_table(name)
    assert model.predict(frame).tolist() == frame["y"].tolist()
    assert [model.predict(row) for row in frame.to_dict("records")] == frame["y"].tolist()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("name", ["constant target", "one row", "an empty column", "equal rows with different labels"])
def test_degenerate_tables_build(name, algorithm, tmp_path):
    assert_verified(treegen.build(pd.DataFrame(TABLES[name]), "y", tmp_path, algorithm=algorithm).checks)


def test_threshold_next_to_infinity_is_finite():
    model = treegen.train({"x": [1, 2, np.inf], "y": list("aab")}, "y", **UNPRUNED_CART)
    assert model.to_dict() == {"x": {"<= 4": "a", "> 4": "b"}}


@pytest.mark.parametrize("name", ["only missing matters", "only missing category matters"])
def test_rule_can_check_for_missing_value(name):
    model, _ = train_on_table(name)
    assert "x is missing → b" in str(model)
    assert model.predict({"x": 1e300 if name == "only missing matters" else "new"}) == "a"


@pytest.mark.parametrize("algorithm", ["id3", "cart"])
def test_unseen_category_takes_heaviest_branch(algorithm):
    rows = (
        [("left", "red", "a")] * 3
        + [("left", "blue", "b")] * 2
        + [("right", color, "c") for color in ("red", "blue", "pink") * 4]
    )
    model = treegen.train(pd.DataFrame(rows, columns=["side", "colour", "y"]), "y", algorithm=algorithm, prune="none")
    assert model.predict([{"side": "left", "colour": color} for color in ("green", "pink", None)]).tolist() == ["a"] * 3


def test_columns_bind_by_name(penguins):
    frame = read_csv(PENGUINS)
    assert (penguins.predict(frame[penguins.inputs[::-1]]) == penguins.predict(frame)).all()
    with pytest.raises(DataError, match="no column 'island'"):
        penguins.predict(frame.drop(columns="island"))
    with pytest.raises(DataError, match="matched by name"):
        penguins.predict(frame.to_numpy())


@pytest.mark.parametrize(
    "labels", [[0, 2, 5], [0, 1, 1], [True, False, True], ["0", "1", "1"], [1.0, 2.0, 2.0]], ids=str
)
def test_predicted_labels_keep_original_type(labels, tmp_path):
    treegen.train({"x": [1, 2, 3], "y": labels}, "y", **UNPRUNED_CART).save(tmp_path / "m")
    model = treegen.load(tmp_path / "m")
    assert model.task == "classification"
    assert repr(model.predict({"x": [1, 2, 3]}).tolist()) == repr(labels)


def test_task_is_inferred_and_can_be_overridden():
    x = np.arange(200)
    assert treegen.train({"x": x, "y": x // 2}, "y").task == "regression"
    assert treegen.train({"x": x, "y": x // 2}, "y", task="classification").task == "classification"
    assert treegen.train({"x": x, "y": x % 2 + 0.5}, "y").task == "regression"
    assert treegen.train({"x": x, "y": x // 100}, "y", task="regression").task == "regression"


@pytest.mark.parametrize(
    ("target", "options", "error_type", "message"),
    [
        ("bill_depth_mm", {"algorithm": "id3"}, OptionError, "ID3 needs classes"),
        ("bill_depth_mm", {"criterion": "gini"}, OptionError, "gini needs classes"),
        ("bill_depth_mm", {"class_weight": "balanced"}, OptionError, "needs classes"),
        ("bill_depth_mm", {"prune": "pessimistic"}, OptionError, "needs classes"),
        ("species", {"task": "regression"}, DataError, "Regression needs numbers"),
        ("species", {"criterion": "squared-error"}, DataError, "squared-error|needs numbers"),
        ("species", {"prune": "none", "complexity": 0.1}, OptionError, "itself a way of pruning"),
        ("species", {"max_depth": -1}, OptionError, "0 or more"),
        ("species", {"max_dept": 1}, OptionError, "Did you mean 'max_depth'"),
        ("species", {"class_weight": {"Adelei": 2}}, OptionError, "Did you mean 'Adelie'"),
        ("species", {"weight": "bill_depth_mm"}, DataError, "line 5.*a weight must be"),
        ("speceis", {}, OptionError, "Did you mean 'species'"),
    ],
)
def test_invalid_options_are_rejected_with_reason(target, options, error_type, message):
    with pytest.raises(error_type, match=message):
        treegen.train(PENGUINS, target, **options)


def test_deep_tree_saves_and_loads(tmp_path):
    train_deep_tree().save(tmp_path / "m")
    model = treegen.load(tmp_path / "m")
    assert (model.depth, model.predict({"x": np.arange(2000)}).tolist()) == (1999, [0, 1] * 1000)
    assert str(model).count("─ x") == 3998
    assert pickle.loads(pickle.dumps(model)).fingerprint == train_deep_tree().fingerprint


def test_many_categories_are_grouped_and_id_column_is_dropped():
    category_index = np.arange(3000) % 100
    frame = pd.DataFrame(
        {"level": [f"L{n}" for n in category_index], "who": [f"u{n}" for n in range(3000)], "y": category_index * 7 % 3}
    )
    model = treegen.train(frame, "y", **UNPRUNED_CART)
    assert (model.n_leaves, list(model.features)) == (3, ["level"])
    assert "'who': it looks like a row ID" in model.notes[0]


def test_zero_gain_split_is_allowed_for_xor():
    assert treegen.train({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]}, "y", **UNPRUNED_CART).n_leaves == 4


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_max_depth_one_allows_one_split(algorithm):
    table = {"a": [0, 0, 1, 1] * 5, "b": [0, 1, 0, 1] * 5, "y": [0, 0, 0, 1] * 5}
    assert treegen.train(table, "y", algorithm=algorithm, max_depth=1).depth <= 1
    if algorithm in ("id3", "cart"):
        assert treegen.train(table, "y", algorithm=algorithm, max_depth=1, prune="none").depth == 1


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("prune", ["none", "cv", "pessimistic"])
def test_tree_respects_limits(algorithm, prune):
    frame = read_csv(PENGUINS).dropna()
    model = treegen.train(frame, "sex", algorithm=algorithm, prune=prune, max_leaves=7, max_depth=4, min_leaf=12)
    assert 2 <= model.n_leaves <= 7
    assert model.depth <= 4
    if algorithm != "c45":  # C4.5 applies min_leaf to only two branches.
        assert np.unique(model.predict_rule(frame), return_counts=True)[1].min() >= 12


def test_min_split_and_min_gain_stop_growth():
    table = {"x": range(8), "y": list("aaaabbab")}
    assert [treegen.train(table, "y", **UNPRUNED_CART, min_split=n).n_leaves for n in (2, 4, 5, 9)] == [4, 3, 2, 1]
    assert [treegen.train(table, "y", **UNPRUNED_CART, min_gain=g).n_leaves for g in (0.1, 0.28, 0.29)] == [4, 2, 1]


def test_id3_uses_feature_once_then_predicts_majority():
    model = treegen.train({"x": range(7), "y": list("aaabbba")}, "y", algorithm="id3")
    assert model.to_dict() == {"x": {"<= 2.5": "a", "> 2.5": "b"}}


def test_lower_confidence_prunes_more():
    sizes = [treegen.train(PENGUINS, "sex", algorithm="c45", confidence=c).n_leaves for c in (0.001, 0.5)]
    assert sizes[0] < sizes[1]


def make_fraud_table(risky_rate):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"amount": rng.random(20_000), "noise": rng.random(20_000)})
    return frame.assign(fraud=rng.random(20_000) < np.where(frame["amount"] > 0.96, risky_rate, 0.002))


@pytest.mark.parametrize("algorithm", ["auto", "cart"])
def test_rare_positives_get_useful_probabilities_and_cutoff_hint(algorithm):
    model = treegen.train(make_fraud_table(0.2), "fraud", algorithm=algorithm)
    safe, risky = model.predict_proba({"amount": [0.5, 0.98], "noise": [0.5, 0.5]})[:, 1]
    assert safe < 0.01 < 0.1 < risky < 0.3
    assert model.n_leaves < 8
    assert "--cutoff" in model.notes[-1]


@pytest.mark.parametrize("algorithm", ["auto", "cart", "c45"])
def test_single_leaf_emits_warning(algorithm):
    model = treegen.train(make_fraud_table(0.002), "fraud", algorithm=algorithm)
    assert model.n_leaves == 1
    assert "single rule, because no split held up" in model.notes[-1]


@pytest.mark.parametrize(
    "options", [{"class_weight": "balanced"}, {"class_weight": {True: 50}}, {"costs": {(True, False): 50}}], ids=str
)
def test_weights_and_costs_yield_rules_for_rare_class(options):
    model = treegen.train(make_fraud_table(0.2), "fraud", **options)
    assert model.predict({"amount": [0.5, 0.98], "noise": [0.5, 0.5]}).tolist() == [False, True]
    risky = model.predict_proba({"amount": 0.98, "noise": 0.5})[1]
    assert risky < 0.35 if "costs" in options else risky > 0.8  # Costs do not change the probabilities.


def test_tiny_weights_do_not_change_tree():
    frame = read_csv(PENGUINS).assign(w=1e-6)
    assert str(treegen.train(frame, "species", weight="w", algorithm="c45")) == str(
        treegen.train(PENGUINS, "species", algorithm="c45")
    )


def test_target_leakage_emits_warning():
    frame = read_csv(PENGUINS)
    model = treegen.train(frame.assign(tag=frame["species"].str[0]), "species")
    assert any("'tag' alone determines" in note for note in model.notes)
    assert not treegen.train(frame, "species").notes


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_model_file_is_invariant_to_thread_count(algorithm, monkeypatch, tmp_path):
    frame = make_random_table(1, n_rows=7000)
    file_contents = set()
    for module in ("partition", "ranking"):  # Run these kernels in parallel even on this small table.
        monkeypatch.setattr(f"treegen.training.tree.kernels.{module}.MIN_PARALLEL_ENTRIES", 100)
    for n_threads in (1, 2, 5):
        monkeypatch.setenv("TREEGEN_THREADS", str(n_threads))
        treegen.train(frame, "y", algorithm=algorithm, max_depth=6).save(tmp_path / "m")
        file_contents.add((tmp_path / "m").read_bytes())
    assert len(file_contents) == 1


def test_training_is_deterministic_in_threads_and_joblib_workers():
    from joblib import Parallel, delayed

    frame = make_random_table(1, n_rows=7000)

    def train_and_hash(_=None):
        return treegen.train(frame, "y", algorithm="cart", prune="none").fingerprint

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(train_and_hash, range(8))) == {train_and_hash()}
    assert set(Parallel(n_jobs=2)(delayed(train_and_hash)() for _ in range(2))) == {train_and_hash()}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_table_without_usable_column_yields_one_rule(algorithm):
    model = treegen.train({"x": [1] * 90, "y": ["a", "a", "b"] * 30}, "y", algorithm=algorithm)
    assert (model.n_leaves, model.predict({"x": 1})) == (1, "a")
