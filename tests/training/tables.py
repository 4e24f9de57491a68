"""Synthetic tables, and access to training internals that the public API does not expose."""

import numpy as np
import pandas as pd

from treegen.data.preparation import prepare_dataset
from treegen.data.table import to_table
from treegen.options import TrainOptions
from treegen.training.cross_validation import cross_validate
from treegen.training.tree.fit import fit_grown_tree, fit_tree


def make_dataset(frame, target="y", **options):
    return prepare_dataset(to_table(frame), target, TrainOptions(**options))[0]


def fit_model(frame, target="y", **options):
    return fit_grown_tree(make_dataset(frame, target, **options), TrainOptions(**options))


def score_options(frame, target="y", **options):
    """Return the held-out score that `build` prints."""
    parsed = TrainOptions(**options)
    return cross_validate(make_dataset(frame, target, **options), parsed, lambda fold: fit_tree(fold, parsed))


def make_noise_table(n_rows, n_columns=4, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(n_rows, n_columns))).add_prefix("x")


def sample_bernoulli(probabilities, seed=1):
    return np.random.default_rng(seed).random(len(probabilities)) < probabilities


def make_step_table(n_rows, seed=0):
    """Return a table whose noisy binary target depends only on `x0 > 0`."""
    frame = make_noise_table(n_rows, seed=seed)
    return frame.assign(y=sample_bernoulli(np.where(frame["x0"] > 0, 0.8, 0.2), seed + 1))


def make_smooth_table(n_rows, seed=0, noise_std=0.7):
    """Return a table with a smooth regression target that no small tree fits."""
    frame = make_noise_table(n_rows, 5, seed)
    signal = frame["x0"] + 0.7 * frame["x1"] + np.sin(2 * frame["x2"])
    return frame.assign(y=signal + noise_std * np.random.default_rng(seed + 1000).normal(size=n_rows))


def count_rows_per_rule(model, frame):
    return np.unique(model.predict_rule(frame), return_counts=True)[1]
