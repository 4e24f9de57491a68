"""Converts scikit-learn's decision trees, forests and gradient boosting models."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble, tree
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from treegen.errors import OptionError, UnsupportedModelError
from treegen.importers import conversion
from treegen.importers.conversion import (
    BinaryTree,
    ImportedColumn,
    ImportedModel,
    ReferencePredictor,
    get_output_function,
)
from treegen.importers.sklearn_meta_ensembles import META_ENSEMBLE_TYPES, convert_meta_ensemble
from treegen.importers.sklearn_trees import read_tree
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import ModelMetadata
from treegen.model.output_transform import OutputTransform, ScoreCutoff
from treegen.model.schema import Schema
from treegen.model.structure import Array
from treegen.utils.logging import log_warning

_TREE_TYPES = tree.DecisionTreeClassifier, tree.DecisionTreeRegressor
_FOREST_TYPES = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_BOOSTING_TYPES = ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor
_HIST_BOOSTING_TYPES = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor


def convert_estimator(estimator: Any) -> tuple[ImportedModel, ReferencePredictor]:
    name = type(estimator).__name__
    if isinstance(estimator, ensemble.AdaBoostRegressor):
        raise UnsupportedModelError(f"Cannot import a {name}: it takes a weighted median of its trees, not their sum.")
    if not isinstance(
        estimator, _TREE_TYPES + _FOREST_TYPES + _BOOSTING_TYPES + _HIST_BOOSTING_TYPES + META_ENSEMBLE_TYPES
    ):
        raise UnsupportedModelError(
            f"Cannot import a {name}. treegen takes trees, sums of trees, and linear models over binned columns."
        )
    if not hasattr(estimator, "n_features_in_"):
        raise OptionError(f"The {name} is not fitted.")
    if getattr(estimator, "n_outputs_", 1) != 1:
        raise UnsupportedModelError(f"Cannot import a {name} with several outputs (n_outputs_={estimator.n_outputs_}).")
    columns = _build_columns(estimator)
    schema = conversion.build_schema(columns, len(getattr(estimator, "classes_", ())))
    predict_leaves = getattr(estimator, "apply", None)
    if isinstance(estimator, _TREE_TYPES):
        model = _convert_single_tree(estimator, schema)
    elif isinstance(estimator, _FOREST_TYPES):
        model = _convert_forest(estimator, schema)
    elif isinstance(estimator, META_ENSEMBLE_TYPES):
        model = convert_meta_ensemble(estimator, schema)
    elif isinstance(estimator, _BOOSTING_TYPES):
        model = _convert_boosting(estimator, schema)
        predict_leaves = partial(_predict_boosting_leaves, estimator)
    else:
        model = _convert_hist_boosting(estimator, schema, columns)
    objective = getattr(estimator, "loss", None) or getattr(estimator, "criterion", None)
    method = f"imported from scikit-learn's {name}" + (f" with {objective}" if objective else "")
    predict = get_output_function(estimator)
    imported = ImportedModel(model.with_metadata(method=method), columns, hasattr(estimator, "feature_names_in_"))
    return imported, ReferencePredictor("scikit-learn", predict, predict_leaves)


def _predict_boosting_leaves(estimator: Any, table: Any) -> Array:
    """Return the leaf IDs. `apply` passes `table` to trees that were fitted without feature names, so strip them."""
    return estimator.apply(table.to_numpy() if hasattr(table, "columns") else table)


def _build_columns(estimator: Any) -> list[ImportedColumn]:
    names = conversion.get_feature_names(estimator)
    if not isinstance(estimator, _HIST_BOOSTING_TYPES):
        has_categorical_features = getattr(estimator, "categorical_features", None) is not None
        if has_categorical_features and np.any(getattr(estimator, "is_categorical_", True)):
            raise UnsupportedModelError("Cannot import native categorical splits (categorical_features). Encode them.")
        allows_missing = not isinstance(estimator, (*_BOOSTING_TYPES, ensemble.AdaBoostClassifier))
        return [conversion.build_numeric_column(name, allows_missing=allows_missing) for name in names]
    columns = [conversion.build_numeric_column(name, allows_infinity=True) for name in names]
    if estimator.is_categorical_ is not None:
        encoder = estimator._preprocessor.named_transformers_["encoder"]
        for index, categories in zip(np.flatnonzero(estimator.is_categorical_), encoder.categories_, strict=True):
            columns[index] = conversion.build_category_column(names[index], categories.tolist())
    return columns


def _convert_single_tree(estimator: Any, schema: Schema) -> Ensemble:
    counts = _compute_node_statistics(estimator)
    support = counts.sum(axis=1) if schema.classes else counts[:, 0]
    binary_tree = replace(read_tree(estimator.tree_), cover=support, gain=None, counts=counts)
    metadata = ModelMetadata(rows=int(estimator.tree_.n_node_samples[0]))
    return Ensemble.from_tree(conversion.convert_tree(binary_tree, schema, is_standalone=True), metadata)


def _compute_node_statistics(estimator: Any) -> Array:
    sklearn_tree = estimator.tree_
    value = sklearn_tree.value[:, 0]
    weight = sklearn_tree.weighted_n_node_samples
    if is_classifier(estimator):
        return (value * weight[:, None]).round(6)
    if estimator.criterion in ("squared_error", "friedman_mse"):
        return np.column_stack([weight, value[:, 0], np.maximum(sklearn_tree.impurity, 0) * weight])
    log_warning(f"A tree grown by {estimator.criterion} records no squared errors, so rule variances are 0.")
    return np.column_stack([weight, value[:, 0], np.zeros(len(weight))])


def _convert_forest(estimator: Any, schema: Schema) -> Ensemble:
    trees = tuple(conversion.convert_tree(read_tree(member.tree_), schema) for member in estimator.estimators_)
    return Ensemble(schema, trees, OutputTransform((0.0,) * (len(schema.classes) or 1), scale=float(len(trees))))


def _convert_boosting(estimator: Any, schema: Schema) -> Ensemble:
    init = estimator.init_
    is_constant = isinstance(init, DummyClassifier | DummyRegressor) and init.strategy != "stratified"
    if init != "zero" and not is_constant:
        raise UnsupportedModelError(f"Cannot import boosting that starts from a {type(init).__name__} (init).")
    base = estimator._raw_predict_init(np.zeros((1, estimator.n_features_in_)))[0]
    trees = []
    for stage in estimator.estimators_:
        for score_index, member in enumerate(stage):
            binary_tree = read_tree(member.tree_, allows_missing=False)
            binary_tree = replace(
                binary_tree, value=estimator.learning_rate * binary_tree.value, first_score=score_index
            )
            trees.append(conversion.convert_tree(binary_tree, schema))
    return Ensemble(schema, tuple(trees), _build_output_transform(estimator, base, ScoreCutoff(1, inclusive=True)))


def _convert_hist_boosting(estimator: Any, schema: Schema, columns: list[ImportedColumn]) -> Ensemble:
    feature_order = np.arange(len(columns))
    if estimator.is_categorical_ is not None:  # The trees index the categorical columns first.
        feature_order = np.argsort(~estimator.is_categorical_, kind="stable")
    trees = []
    for stage in estimator._predictors:
        for score_index, predictor in enumerate(stage):
            nodes = predictor.nodes
            is_split = nodes["is_leaf"] == 0
            feature = feature_order[nodes["feature_idx"]]
            categories_left = {}
            for node in np.flatnonzero(is_split & (nodes["is_categorical"] > 0)).tolist():
                left_codes = conversion.decode_bitset(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
                categories_left[node] = np.isin(columns[feature[node]].codes, left_codes)
            binary_tree = BinaryTree(
                left=np.where(is_split, nodes["left"].astype(np.int64), -1),
                right=nodes["right"],
                feature=feature,
                threshold=nodes["num_threshold"],
                missing_left=nodes["missing_go_to_left"] > 0,
                value=nodes["value"][:, None],
                cover=nodes["count"].astype(float),
                gain=nodes["gain"],
                first_score=score_index,
                categories_left=categories_left,
            )
            trees.append(conversion.convert_tree(binary_tree, schema))
    transform = _build_output_transform(estimator, estimator._baseline_prediction.ravel(), ScoreCutoff(1))
    return Ensemble(schema, tuple(trees), transform)


def _build_output_transform(estimator: Any, base: Array, cutoff: ScoreCutoff) -> OutputTransform:
    loss = estimator.loss
    base_scores = tuple(base.tolist())
    if not isinstance(loss, str):
        raise UnsupportedModelError(f"Cannot import boosting with the custom loss {type(loss).__name__}.")
    if not is_classifier(estimator):
        return OutputTransform(base_scores, "exp" if loss in ("poisson", "gamma") else "identity")
    if len(base_scores) > 1:
        return OutputTransform(base_scores, "softmax")
    return OutputTransform(base_scores, "logistic", 0.5 if loss == "exponential" else 1.0, cutoff)
