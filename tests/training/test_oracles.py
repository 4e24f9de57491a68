"""Comparisons with the trees and cross-validated scores of Weka and rpart."""

import re
from pathlib import Path

import numpy as np
import pytest

import treegen
from benchmarks.accuracy import cross_validate
from tests.support import EXAMPLES, assert_verified, read_csv, require_reference_data, slow

RPART_OPTIONS = {"algorithm": "cart", "min_split": 20, "min_leaf": 7, "complexity": 0.01, "max_depth": 30}
CLASSIFICATION_DATASETS = [
    *["loan", "shapes", "contact-lenses", "weather-nominal", "credit-g", "vote", "soybean", "diabetes", "iris"],
    *["penguins", "adult", "mushroom", "car", "segment"],
]


def find_data_file(name):
    """Return the path of the table or oracle file `name`: the bundled copy if any, else the reference data's."""
    bundled_path = (Path(__file__).parent if name.startswith("oracle/") else EXAMPLES) / name
    return bundled_path if bundled_path.exists() else require_reference_data(name)


def train_on_dataset(name, **options):
    frame = read_csv(find_data_file(f"{name}.csv"))
    return treegen.train(frame, frame.columns[-1], **options), frame


def compute_agreement(model, frame, oracle):
    expected = read_csv(find_data_file(f"oracle/{oracle}.csv"))["prediction"].to_numpy()
    actual = model.predict(frame)
    return np.mean(np.isclose(actual, expected, rtol=1e-12) if model.task == "regression" else actual == expected)


@pytest.mark.parametrize("name", ["contact-lenses", "weather-nominal"])
def test_id3_matches_weka(name):
    expected = {}
    nodes_by_depth = {}
    for indent, feature, value, label in re.findall(
        r"^([| ]*)(\S+) = ([^:\s]+)(?:: (\S+))?$", find_data_file(f"oracle/{name}.id3.txt").read_text(), re.M
    ):
        depth = indent.count("|")
        nodes_by_depth[depth + 1] = nodes_by_depth.get(depth, expected).setdefault(feature, {})[value] = label or {}
    assert train_on_dataset(name, algorithm="id3")[0].to_dict() == expected


@pytest.mark.parametrize(
    ("name", "oracle", "n_leaves"),
    [
        *[("contact-lenses", "j48", 4), ("iris", "j48", 5), ("diabetes", "j48", 20), ("vote", "j48", 6)],
        *[("contact-lenses", "j48-unpruned", 4), ("iris", "j48-unpruned", 5), ("diabetes", "j48-unpruned", 22)],
        *[("vote", "j48-unpruned", 19), ("credit-g", "j48-unpruned", 250)],
    ],
)
def test_c45_matches_j48(name, oracle, n_leaves):
    model, frame = train_on_dataset(name, algorithm="c45", prune="none" if "unpruned" in oracle else "auto")
    assert (model.n_leaves, compute_agreement(model, frame, f"{name}.{oracle}")) == (n_leaves, 1)


def test_c45_differs_from_j48_only_in_subtree_raising_with_empty_branches():
    """Unpruned, the trees are the same (above). J48 keeps empty leaves, which a raised subtree's new rows can fill."""
    assert compute_agreement(*train_on_dataset("credit-g", algorithm="c45"), "credit-g.j48") >= 0.98


@pytest.mark.parametrize(("name", "n_leaves"), [("iris", 3), ("diabetes", 16), ("concrete", 13)])
def test_cart_matches_rpart(name, n_leaves):
    model, frame = train_on_dataset(name, **RPART_OPTIONS)
    assert (model.n_leaves, compute_agreement(model, frame, f"{name}.rpart")) == (n_leaves, 1)


def test_pruning_path_matches_rpart():
    cp_table = re.findall(
        r"^ ?\d+ +([\d.]+) +(\d+) +([\d.]+) ", require_reference_data("oracle/concrete.rpart.txt").read_text(), re.M
    )
    sizes_by_leaf_count = {size["leaves"]: size for size in train_on_dataset("concrete", **RPART_OPTIONS)[0].sizes}
    assert len(cp_table) > 10
    for complexity, n_splits, error in cp_table[:-1]:
        size = sizes_by_leaf_count[int(n_splits) + 1]
        assert (size["complexity"], 1 - size["training_score"]) == pytest.approx(
            (float(complexity), float(error)), abs=1e-6
        )


@pytest.mark.parametrize(
    ("algorithm", "peer", "task", "tolerance"),
    [
        ("c45", "j48", "classification", 0.005),
        ("cart", "rpart_cv", "classification", 0),
        ("cart", "rpart_cv", "regression", 0),
    ],
)
@pytest.mark.sampled
def test_held_out_scores_match_reference_implementations(algorithm, peer, task, tolerance):
    reference = read_csv(require_reference_data("reference.csv")).query("peer == @peer and task == @task")
    scores = [
        cross_validate(read_csv(require_reference_data(f"{name}.csv")), task, algorithm=algorithm).score
        for name in reference["dataset"]
    ]
    assert np.mean(scores) >= reference["score"].mean() - tolerance


@pytest.mark.parametrize("algorithm", ["auto", "id3", "c45", "cart"])
@pytest.mark.parametrize("name", CLASSIFICATION_DATASETS)
@slow
def test_build_verifies_on_every_table(name, algorithm, tmp_path):
    path = find_data_file(f"{name}.csv")
    assert_verified(treegen.build(path, read_csv(path).columns[-1], tmp_path, algorithm=algorithm).checks)


@pytest.mark.parametrize(
    ("task", "options", "min_score", "max_leaves"),
    [
        ("classification", {}, 0.902, 16),
        ("classification", {"metric": "accuracy"}, 0.902, 10.5),
        ("regression", {}, 0.71, 40),
    ],
    ids=str,
)
@slow
def test_auto_meets_score_and_size_bounds(task, options, min_score, max_leaves):
    """Some steps of the search, such as proposing splits by gain ratio, show only in the mean of many tables."""
    names = read_csv(require_reference_data("reference.csv")).query("task == @task")["dataset"].unique()
    seeds = (0, 1, 2) if task == "regression" else (0,)  # With three tables, one seed's size varies by a tenth.
    results = [
        cross_validate(read_csv(require_reference_data(f"{name}.csv")), task, seeds, **options) for name in names
    ]
    assert np.mean([result.score for result in results]) >= min_score
    assert np.exp(np.mean([np.log(result.n_leaves) for result in results])) <= max_leaves
