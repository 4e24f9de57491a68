"""The split search against brute force, and other properties that hold for any table."""

import itertools
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treegen
from tests.support import make_random_table
from treegen.data.preparation import prepare_dataset
from treegen.data.table import to_table
from treegen.model.structure import LEAF
from treegen.model.thresholds import choose_numeric_thresholds
from treegen.options import TrainOptions
from treegen.training.config import TrainingConfig
from treegen.training.tree.fit import fit_grown_tree
from treegen.training.tree.kernels.records import SplitSettings
from treegen.training.tree.pruning.cost_complexity import compute_pruning_path
from treegen.training.tree.splitter import build_sorted_entries


def make_small_table(seed, n_classes, weighted):
    rng = np.random.default_rng(seed)
    n_rows = int(rng.integers(8, 45))
    frame = pd.DataFrame(
        {
            "real": rng.normal(size=n_rows),
            "ties": rng.integers(0, 5, n_rows).astype(float),
            "word": rng.choice(list("abcdefg")[: rng.integers(2, 8)], n_rows).astype(object),
        }
    )
    frame = frame.mask(rng.random(frame.shape) < rng.choice([0, 0.25]))
    frame["y"] = rng.integers(0, n_classes, n_rows) if n_classes else rng.normal(size=n_rows) + 1e4
    frame["w"] = rng.integers(1, 5, n_rows) * (rng.random(n_rows) + 0.2 if weighted == "real" else 1) if weighted else 1
    return frame


def compute_impurity(y, w, criterion):
    if criterion == "squared-error":
        return (w * (y - np.average(y, weights=w)) ** 2).sum()
    p = np.array([w[y == label].sum() for label in set(y)]) / w.sum()
    return w.sum() * (1 - (p * p).sum() if criterion == "gini" else -(p * np.log2(p)).sum())


def enumerate_binary_splits(column):
    is_missing = column.isna().to_numpy()
    values = sorted(column.dropna().unique())
    if column.name == "word":
        sides = [
            column.isin(subset) for size in range(len(values) + 1) for subset in itertools.combinations(values, size)
        ]
    else:
        sides = [column <= value for value in values]
    return [
        left for side in sides for left in (side.to_numpy(), side.to_numpy() | is_missing) if 0 < left.sum() < len(left)
    ]


def compute_gain_and_ratio(frame, branch, criterion):
    y = frame["y"].to_numpy()
    w = frame["w"].to_numpy(float)
    child_impurity = sum(compute_impurity(y[branch == b], w[branch == b], criterion) for b in set(branch))
    gain = (compute_impurity(y, w, criterion) - child_impurity) / w.sum()
    return gain, gain / (compute_impurity(branch, w, "entropy") / w.sum() or 1)


@pytest.mark.parametrize("weighted", [None, "whole", "real"])
@pytest.mark.parametrize(
    ("criterion", "n_classes"),
    [("gini", 2), ("gini", 4), ("entropy", 2), ("entropy", 4), ("gain-ratio", 3), ("squared-error", 0)],
)
@pytest.mark.sampled
def test_selected_split_matches_brute_force(criterion, n_classes, weighted):
    for seed in range(25):
        frame = make_small_table(seed, n_classes, weighted)
        min_leaf = 1 + 3 * (seed % 3 == 0 and weighted != "real")
        options = {"weight": "w", "min_leaf": min_leaf if min_leaf > 1 else None, "features": ["real", "ties", "word"]}
        model = treegen.train(frame, "y", algorithm="cart", criterion=criterion, prune="none", max_depth=1, **options)
        candidates = []
        for name in options["features"]:
            allowed = [
                left
                for left in enumerate_binary_splits(frame[name])
                if min_leaf == 1 or min(frame["w"][left].sum(), frame["w"][~left].sum()) >= min_leaf
            ]
            candidates += [max(compute_gain_and_ratio(frame, left, criterion) for left in allowed)] if allowed else []
        # Gain selects each feature's split; gain ratio selects among the features.
        metric_index = criterion == "gain-ratio"
        assert compute_gain_and_ratio(frame, model.predict_rule(frame), criterion)[metric_index] == pytest.approx(
            max(candidate[metric_index] for candidate in candidates), abs=1e-8
        ), seed


def test_id3_routes_missing_values_to_best_branch():
    for seed in range(30):
        frame = make_small_table(seed, 3, "whole")
        model = treegen.train(frame, "y", algorithm="id3", weight="w", features=["word"])
        best = max(
            compute_gain_and_ratio(frame, frame["word"].fillna(word).to_numpy(), "entropy")[0]
            for word in frame["word"].dropna().unique()
        )
        assert compute_gain_and_ratio(frame, model.predict_rule(frame), "entropy")[0] == pytest.approx(best, abs=1e-8)


@pytest.mark.parametrize("min_value", [-3, 0, 2**40])
@pytest.mark.parametrize("n_classes", [0, 2, 5])
def test_counting_sort_matches_general_sort(min_value, n_classes):
    """Integers use a counting sort. Adding 0.5 keeps their order and forces the general sort."""
    rng = np.random.default_rng(0)
    integers = np.where(rng.random(400) < 0.1, np.nan, min_value + rng.integers(0, 9, 400))
    y = rng.integers(0, n_classes, 400) if n_classes else rng.normal(size=400)
    table = to_table(pd.DataFrame({"whole": integers, "halves": integers + 0.5, "y": y}))
    counting_sorted, general_sorted = build_sorted_entries(prepare_dataset(table, "y", TrainOptions())[0])
    np.testing.assert_array_equal(counting_sorted, general_sorted)


@pytest.mark.parametrize(("criterion", "n_classes"), [("entropy", 2), ("squared-error", 0)])
def test_rare_category_does_not_hide_best_subset_within_min_leaf(criterion, n_classes):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        word = rng.choice(list("abcdef"), 150, p=[0.4, 0.3, 0.15, 0.07, 0.05, 0.03])
        y = rng.integers(0, n_classes, 150) if n_classes else rng.normal(size=150)
        frame = pd.DataFrame({"word": word, "y": y, "w": 1})
        options = {"criterion": criterion, "min_leaf": 25, "features": ["word"]}
        model = treegen.train(frame, "y", algorithm="cart", prune="none", max_depth=1, **options)
        allowed = [left for left in enumerate_binary_splits(frame["word"]) if 25 <= left.sum() <= 125]
        best = max(compute_gain_and_ratio(frame, left, criterion)[0] for left in allowed)
        assert compute_gain_and_ratio(frame, model.predict_rule(frame), criterion)[0] == pytest.approx(best), seed


def test_fractional_rows_can_exceed_initial_buffer_capacity():
    """With half of the cells missing, fractional rows multiply. The tree must still be invariant to row order."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(list("abcdefg"), 400) for name in "pqrstu"})
    frame = frame.mask(rng.random(frame.shape) < 0.5).assign(y=rng.integers(0, 3, 400))
    first, second = (treegen.train(f, "y", algorithm="c45", prune="none") for f in (frame, frame.iloc[::-1]))
    assert first.n_leaves > 50
    np.testing.assert_array_equal(first.predict_rule(frame), second.predict_rule(frame))


def test_sorting_finds_best_subset_of_many_categories():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"word": rng.choice(list("abcdefghijklmn"), 200), "y": rng.integers(0, 2, 200), "w": 1})
    counts = pd.crosstab(frame["word"], frame["y"]).to_numpy()
    left = np.array(list(itertools.product([0, 1], repeat=14)))[1:-1] @ counts
    purity = sum((side**2).sum(axis=1) / side.sum(axis=1) for side in (left, counts.sum(axis=0) - left))
    best = (purity.max() - (counts.sum(axis=0) ** 2).sum() / 200) / 200
    model = treegen.train(frame, "y", algorithm="cart", prune="none", max_depth=1, features=["word"])
    assert compute_gain_and_ratio(frame, model.predict_rule(frame), "gini")[0] == pytest.approx(best)


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "cart", "prune": "none"},
        {"algorithm": "cart", "complexity": 0.03, "criterion": "entropy", "min_leaf": 3},
        {"algorithm": "cart", "prune": "none", "task": "regression", "max_leaves": 6},
        {"algorithm": "id3"},
        {"algorithm": "c45"},
    ],
    ids=str,
)
def test_integer_weights_equal_repeated_rows(options):
    for seed in range(15):
        frame = make_small_table(seed, 0 if "task" in options else 3, "whole")
        frame.loc[0, "w"] = 0
        common_options = options | {"features": ["real", "ties", "word"]}
        weighted = treegen.train(frame, "y", weight="w", **common_options)
        repeated = treegen.train(frame.loc[frame.index.repeat(frame["w"])], "y", **common_options)
        assert str(weighted) == str(repeated), seed


def test_pruning_path_minimizes_cost_for_each_alpha():
    for seed in range(10):
        options = TrainOptions(algorithm="cart", prune="none")
        tree = fit_grown_tree(prepare_dataset(to_table(make_random_table(seed)), "y", options)[0], options).tree
        config = TrainingConfig(tree.schema, SplitSettings(), np.ones(len(tree.schema.classes)))
        loss = config.compute_training_loss(tree.counts)
        path = compute_pruning_path(config, tree)
        for alpha in np.linspace(0, 0.1, 23):
            min_cost = loss + alpha * loss[0]
            for node in reversed(np.flatnonzero(tree.feature != LEAF)):
                min_cost[node] = min(min_cost[node], min_cost[tree.get_children(node)].sum())
            pruned = tree.prune_at(path.compute_leaf_mask(alpha))
            cost = (
                config.compute_training_loss(pruned.counts)[pruned.feature == LEAF].sum()
                + alpha * loss[0] * pruned.n_leaves
            )
            assert cost == pytest.approx(min_cost[0])


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    st.lists(
        st.floats(allow_nan=False, allow_infinity=False) | st.integers(-9999, 9999).map(lambda n: n / 100),
        min_size=2,
        max_size=2,
        unique=True,
    )
)
def test_threshold_lies_in_middle_half_of_interval(pair):
    low, high = sorted(pair)
    (threshold,) = choose_numeric_thresholds(np.array([low]), np.array([high]))
    assert low <= threshold < high
    tolerance = Fraction(float(np.spacing(abs(threshold)))) * 4
    assert (
        abs(Fraction(threshold) - (Fraction(low) + Fraction(high)) / 2)
        <= (Fraction(high) - Fraction(low)) / 4 + tolerance
    )


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (92, 94, 93),
        (206, 207, 206.5),
        (0.11, 0.47, 0.3),
        (-3, 4, 0),
        (1200, 3900, 3000),
        (1e-30, 9e-30, 5e-30),
        (2, np.inf, 4),
    ],
)
def test_threshold_is_shortest_decimal_in_interval(low, high, expected):
    assert choose_numeric_thresholds(np.array([low], float), np.array([high], float)) == [expected]


def test_values_differing_in_last_bits_are_sorted():
    x = 1e15 + np.random.default_rng(0).permutation(5000)
    model = treegen.train({"x": x, "y": x > 1e15 + 1234}, "y", algorithm="cart", prune="none")
    assert model.to_dict() == {"x": {"<= 1000000000001234.5": False, "> 1000000000001234.5": True}}


def test_cart_matches_scikit_learn():
    from sklearn.datasets import make_classification
    from sklearn.tree import DecisionTreeClassifier

    x, y = make_classification(5000, 8, n_informative=5, n_classes=3, random_state=0)
    x = x.astype(np.float32)
    for criterion in ("gini", "entropy"):
        expected = DecisionTreeClassifier(criterion=criterion, max_leaf_nodes=20).fit(x, y)
        actual = treegen.train(x, y, algorithm="cart", criterion=criterion, prune="none", max_leaves=20)
        np.testing.assert_allclose(actual.predict_proba(x), expected.predict_proba(x))
