"""Random tree ensembles over columns of every kind."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

import treegen
from tests.support import make_random_table
from treegen.model.ensemble import Ensemble
from treegen.model.output_transform import OutputTransform, ScoreCutoff
from treegen.model.schema import Feature, Schema
from treegen.model.structure import LEAF, TreeStructure
from treegen.model.tree import Tree
from treegen.training.trainer import TrainRequest, load_dataset

# Each value is (model kind, classes, link, scale, values per leaf, tree count).
ENSEMBLE_SPECS = {
    "boosted, two classes": ("ensemble", ("no", "y'es"), "logistic", 1, 1, 12),
    "boosted, three classes": ("ensemble", (0, 2, 2**40), "softmax", 1, 1, 9),
    "boosted number": ("ensemble", (), "identity", 1, 1, 40),
    "log link": ("ensemble", (), "exp", 1, 1, 5),
    "forest": ("ensemble", (False, True), "identity", 7, 2, 7),
    "one tree": ("ensemble", (), "identity", 3, 1, 1),
    "huge scores": ("ensemble", ("a", "b", "c"), "softmax", 1e-3, 3, 3),
    "scorecard": ("scorecard", (False, True), "logistic", 28.85, 1, 15),
    "scorecard, three classes": ("scorecard", ("a", "b", "c"), "softmax", 28.85, 3, 10),
    "scorecard number": ("scorecard", (), "identity", 10, 1, 6),
    "empty scorecard": ("scorecard", ("a", "b"), "logistic", 28.85, 1, 0),
}


def make_ensemble_rows(seed, n_rows=120):
    rng = np.random.default_rng(seed)
    frame = make_random_table(seed, n_rows)
    frame["month"] = pd.Series([f"20{n // 12 + 10}-{n % 12 + 1:02}" for n in rng.integers(0, 50, n_rows)])
    frame["clock"] = pd.Series([f"{n // 60}:{n % 60:02}" for n in rng.integers(0, 1440, n_rows)]).mask(
        rng.random(n_rows) < 0.2
    )
    return frame


@cache
def make_random_ensemble(spec_name, seed=0, leaves=9):
    kind, classes, link, scale, width, n_trees = ENSEMBLE_SPECS[spec_name]
    rng = np.random.default_rng(seed)
    frame = make_ensemble_rows(seed)
    dataset = load_dataset(frame, TrainRequest.from_keywords("y", {}))[0]
    schema = Schema(
        dataset.schema.features, "y", classes, markers=("NA",), event=seed % 2 if len(classes) == 2 else None
    )
    n_scores = 1 if link == "logistic" else len(classes) or 1
    trees = []
    for tree_index in range(n_trees):
        noise_frame = frame.assign(y=rng.normal(size=len(frame)))
        grown_tree = treegen.train(noise_frame, "y", algorithm="cart", prune="none", max_leaves=leaves).ensemble.tree
        structure = replace(TreeStructure(**grown_tree.get_structure_fields()), schema=schema)
        if kind == "scorecard":
            trees.append(_make_rule_tree(structure, tree_index + 1, rng.integers(-40, 41, width) | 1, rng))
        else:
            value = rng.random((structure.n_nodes, width)) - (0 if spec_name == "forest" else 0.5)
            trees.append(
                Tree(
                    **structure.get_structure_fields(),
                    value=value,
                    first_score=tree_index % n_scores if width == 1 else 0,
                )
            )
    base = rng.integers(-50, 50, n_scores) / (1 if kind == "scorecard" else 70)
    cutoff = ScoreCutoff(seed % 2, 0.0, inclusive=kind == "scorecard") if link == "logistic" else None
    return treegen.Model(
        Ensemble(schema, tuple(trees), OutputTransform(tuple(base.tolist()), link, scale, cutoff), kind)
    )


def make_complete_trees(n_trees, depth, n_scores=1, n_columns=20):
    """Return a boosted model of complete trees with random numeric splits. It is fast to build at any size."""
    rng = np.random.default_rng(0)
    n_splits = 2**depth - 1
    classes = tuple(range(n_scores)) if n_scores > 1 else ()
    schema = Schema(tuple(Feature(f"x{index}") for index in range(n_columns)), "y", classes)
    is_split = np.arange(2 * n_splits + 1) < n_splits
    zeros = np.zeros(len(is_split), int)
    empty = np.zeros(0, int)
    trees = [
        Tree(
            schema=schema,
            feature=np.where(is_split, rng.integers(0, n_columns, len(is_split)), LEAF),
            threshold=np.where(is_split, rng.normal(scale=0.5, size=len(is_split)), np.nan),
            n_children=np.where(is_split, 2, 0),
            missing_branch=np.where(is_split, rng.integers(0, 2, len(is_split)), 0),
            unseen_branch=zeros,
            n_categories=zeros,
            category_codes=empty,
            category_branches=empty,
            value=rng.normal(size=(len(is_split), n_scores)),
        )
        for _ in range(n_trees)
    ]
    return treegen.Model(
        Ensemble(schema, tuple(trees), OutputTransform((0.5,) * n_scores, "softmax" if classes else "identity"))
    )


def _make_rule_tree(structure, rule_number, points, rng):
    """Return the path to a random node of `structure`, as a one-rule tree that adds `points`."""
    node = int(rng.integers(1, min(structure.n_nodes, 9)))
    tree = Tree(
        **structure.get_structure_fields(),
        value=np.zeros((structure.n_nodes, len(points))),
        explicit_rule_numbers=np.zeros(structure.n_nodes, int),
    )
    tree.value[node] = points
    tree.explicit_rule_numbers[node] = rule_number
    leaf_mask = np.ones(tree.n_nodes, bool)
    leaf_mask[[0, *tree.traversal.find_path(node)[:-1]]] = False
    return tree.prune_at(leaf_mask | (tree.feature == LEAF))
