"""Converts scikit-learn's Bagging, AdaBoost and IsolationForest, whose members are trees."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.tree import BaseDecisionTree

from treegen.errors import UnsupportedModelError
from treegen.importers import conversion
from treegen.importers.sklearn_trees import read_tree
from treegen.model.ensemble import Ensemble
from treegen.model.output_transform import OutputTransform, ScoreCutoff
from treegen.model.schema import Schema

META_ENSEMBLE_TYPES = (
    ensemble.BaggingClassifier,
    ensemble.BaggingRegressor,
    ensemble.AdaBoostClassifier,
    ensemble.IsolationForest,
)


def convert_meta_ensemble(estimator: Any, schema: Schema) -> Ensemble:
    member = estimator.estimators_[0]
    if not isinstance(member, BaseDecisionTree):
        raise UnsupportedModelError(f"Cannot import a {type(estimator).__name__} over {type(member).__name__}.")
    if isinstance(estimator, ensemble.AdaBoostClassifier):
        return _convert_adaboost(estimator, schema)
    if isinstance(estimator, ensemble.IsolationForest):
        return _convert_isolation_forest(estimator, schema)
    return _convert_bagging(estimator, schema)


def _convert_bagging(estimator: Any, schema: Schema) -> Ensemble:
    n_scores = len(schema.classes) or 1
    trees = []
    for member, features in zip(estimator.estimators_, estimator.estimators_features_, strict=True):
        tree = read_tree(member.tree_)
        value = np.zeros((len(tree.value), n_scores))
        value[:, getattr(member, "classes_", [0])] = tree.value  # A member's sample may lack some classes.
        trees.append(
            conversion.convert_tree(replace(tree, feature=features[tree.feature.clip(0)], value=value), schema)
        )
    return Ensemble(schema, tuple(trees), OutputTransform((0.0,) * n_scores, scale=float(len(trees))))


def _convert_adaboost(estimator: Any, schema: Schema) -> Ensemble:
    """Each member votes its weight for its class, and takes an equal share of it from each other class."""
    n_classes = len(schema.classes)
    trees = []
    for member, weight in zip(estimator.estimators_, estimator.estimator_weights_, strict=False):
        tree = read_tree(member.tree_, allows_missing=False)
        votes = np.where(
            tree.value.argmax(axis=1)[:, None] == np.arange(n_classes), weight, -1 / (n_classes - 1) * weight
        )
        trees.append(conversion.convert_tree(replace(tree, value=votes[:, 1:] if n_classes == 2 else votes), schema))
    total = float(estimator.estimator_weights_.sum())
    if n_classes == 2:
        return Ensemble(schema, tuple(trees), OutputTransform((0.0,), "logistic", total / 2, ScoreCutoff(1)))
    return Ensemble(schema, tuple(trees), OutputTransform((0.0,) * n_classes, "softmax", total * (n_classes - 1)))


def _convert_isolation_forest(estimator: Any, schema: Schema) -> Ensemble:
    """Return a model of the anomaly score, 2 ** (-mean path length / expected path length)."""
    from sklearn.ensemble._iforest import _average_path_length

    trees = []
    for index, member in enumerate(estimator.estimators_):
        tree = read_tree(member.tree_)
        if estimator._max_features < estimator.n_features_in_:
            tree = replace(tree, feature=estimator.estimators_features_[index][tree.feature.clip(0)])
        lengths = estimator._decision_path_lengths[index] + estimator._average_path_length_per_tree[index] - 1.0
        trees.append(conversion.convert_tree(replace(tree, value=-lengths[:, None], gain=None), schema))
    expected_length = float(_average_path_length([estimator._max_samples])[0])
    if not expected_length:
        raise UnsupportedModelError("Cannot import an IsolationForest with max_samples=1.")
    return Ensemble(schema, tuple(trees), OutputTransform((0.0,), "exp", len(trees) * expected_length / math.log(2)))
