"""Ensembles of complete trees over numeric features, built without training so that large ones are cheap."""

import numpy as np
import pandas as pd

import treegen
from treegen.model.ensemble import Ensemble
from treegen.model.output_transform import OutputTransform, ScoreCutoff
from treegen.model.schema import Feature, Schema
from treegen.model.structure import LEAF
from treegen.model.tree import Tree


def make_large_ensemble(n_trees, depth, n_columns=20, n_classes=2):
    """Return a boosted-style model: each tree adds to one score, and each split has a random missing branch."""
    rng = np.random.default_rng(0)
    schema = Schema(tuple(Feature(f"x{index}") for index in range(n_columns)), "y", tuple(range(n_classes)))
    n_nodes = 2 ** (depth + 1) - 1
    n_scores = 1 if n_classes == 2 else n_classes
    is_split = np.arange(n_nodes) < 2**depth - 1
    zeros = np.zeros(n_nodes, int)
    trees = [
        Tree(
            schema,
            feature=np.where(is_split, rng.integers(0, n_columns, n_nodes), LEAF),
            threshold=np.where(is_split, rng.normal(size=n_nodes).round(4), np.nan),
            n_children=np.where(is_split, 2, 0),
            missing_branch=np.where(is_split, rng.integers(0, 2, n_nodes), 0),
            unseen_branch=zeros,
            n_categories=zeros,
            category_codes=zeros[:0],
            category_branches=zeros[:0],
            value=rng.normal(size=(n_nodes, 1)) / 10,
            first_score=tree_index % n_scores,
        )
        for tree_index in range(n_trees)
    ]
    if n_classes == 2:
        transform = OutputTransform((0.1,), "logistic", cutoff=ScoreCutoff(1))
    else:
        transform = OutputTransform((0.1,) * n_classes, "softmax")
    return treegen.Model(Ensemble(schema, tuple(trees), transform))


def make_numeric_rows(n_rows, n_columns=20):
    """Return a DataFrame of normally distributed values, 10% of which are missing."""
    rng = np.random.default_rng(1)
    values = rng.normal(size=(n_rows, n_columns)).round(3)
    values[rng.random(values.shape) < 0.1] = np.nan
    return pd.DataFrame(values, columns=[f"x{index}" for index in range(n_columns)])
