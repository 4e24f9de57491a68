"""Thin adapters over `treegen.train`. The fitted treegen model is `model_`."""

import inspect
from dataclasses import fields
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from treegen.api.training import train
from treegen.errors import build_not_found_error
from treegen.model.structure import Array
from treegen.options import ReadOptions, TaskType, TrainOptions
from treegen.utils.logging import collect_warnings

_READ_OPTIONS = {option.name for option in fields(ReadOptions)}
_EXCLUDED_OPTIONS = {"task", "weight", "keep_spellings", "pushdown", "bins", *_READ_OPTIONS}


def _make_init(*excluded: str) -> Any:
    """Return an __init__ whose signature, which scikit-learn reads, has the training options except `excluded`."""
    defaults = {f.name: f.default for f in fields(TrainOptions) if f.name not in {*_EXCLUDED_OPTIONS, *excluded}}

    def __init__(self: Any, **options: Any) -> None:
        if unknown := options.keys() - defaults.keys():
            raise TypeError(str(build_not_found_error("option", min(unknown), defaults)))
        vars(self).update(defaults | options)

    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()
    ]
    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    __init__.__signature__ = inspect.Signature([self_parameter, *keywords])  # type: ignore[attr-defined]
    return __init__


class _BaseTreeEstimator(BaseEstimator):  # type: ignore[misc]
    _task: TaskType

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the model. `X` may be a raw DataFrame, with text categories, dates and missing values."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        name = getattr(y, "name", None)
        y = self._validate_target(y)
        table = self._validate_features(X, reset=True)
        check_consistent_length(X if hasattr(X, "columns") else table["x0"], y)
        if sample_weight is not None:
            sample_weight = column_or_1d(check_array(sample_weight, ensure_2d=False, input_name="sample_weight"))
        target = pd.Series(y, name=name if name not in list(getattr(table, "columns", table)) else None)
        with collect_warnings(propagate=False):  # Warnings stay in model_.notes. A grid search would repeat them.
            self.model_ = train(table, target, task=self._task, weight=sample_weight, **self.get_params())
        return self

    def _validate_target(self, y: Any) -> Array:
        dtype = None if self._task == "classification" else np.float64
        return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)

    def _validate_features(self, X: Any, *, reset: bool) -> Any:
        if not reset:
            check_is_fitted(self)
        names = getattr(self, "feature_names_in_", None)
        if hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns) and (reset or names is not None):
            if reset:
                validate_data(self, X, skip_check_array=True)
            return X  # Its columns bind by name, as everywhere in treegen.
        dtype = getattr(X, "dtype", None)
        has_text = dtype is not None and dtype.kind in "OU" and any(isinstance(cell, str) for cell in X.flat)
        is_raw = has_text or hasattr(X, "columns") or isinstance(X, list)
        array = validate_data(self, X, reset=reset, dtype=object if is_raw else np.float64, ensure_all_finite=False)
        column_names = names if names is not None and not reset else [f"x{index}" for index in range(array.shape[1])]
        return dict(zip(column_names, array.T, strict=True))

    @property
    def feature_importances_(self) -> Array:
        check_is_fitted(self)
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)])
        return np.array([self.model_.importance.get(name, 0.0) for name in names])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class TreeClassifier(ClassifierMixin, _BaseTreeEstimator):  # type: ignore[misc]
    """A treegen classifier. Its parameters are the options of `treegen.train`."""

    _task: TaskType = "classification"
    __init__ = _make_init()

    def _validate_target(self, y: Any) -> Array:
        y = super()._validate_target(y)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        return y

    def predict(self, X: Any) -> Array:
        table = self._validate_features(X, reset=False)
        return self.model_.predict(table).astype(self.classes_.dtype)

    def predict_proba(self, X: Any) -> Array:
        table = self._validate_features(X, reset=False)
        return self.model_.predict_proba(table)


class TreeRegressor(RegressorMixin, _BaseTreeEstimator):  # type: ignore[misc]
    """A treegen regressor. Its parameters are the options of `treegen.train`."""

    _task: TaskType = "regression"
    __init__ = _make_init("class_weight", "costs", "confidence")

    def predict(self, X: Any) -> Array:
        table = self._validate_features(X, reset=False)
        return self.model_.predict(table)
