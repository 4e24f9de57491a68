"""The public functions that import models from other libraries."""

from collections.abc import Sequence
from typing import Any

from treegen.api.model import Model
from treegen.importers.importer import ImportRequest, import_estimator, import_model
from treegen.model.schema import Label


def from_lightgbm(
    model: Any,
    target: str | None = None,
    *,
    classes: Sequence[Label] | None = None,
    event: Label | None = None,
    data: Any = None,
    **reading: Any,
) -> Model:
    """Import a Booster, an LGBMClassifier or LGBMRegressor, a Pipeline that ends in one, or a model file."""
    return Model(import_model(model, ImportRequest.from_arguments(target, classes, event, data, reading)))


def from_xgboost(
    model: Any,
    target: str | None = None,
    *,
    classes: Sequence[Label] | None = None,
    event: Label | None = None,
    data: Any = None,
    **reading: Any,
) -> Model:
    """Import a Booster, an XGBClassifier or XGBRegressor, a Pipeline that ends in one, or a model file."""
    return Model(import_model(model, ImportRequest.from_arguments(target, classes, event, data, reading)))


def from_catboost(
    model: Any,
    target: str | None = None,
    *,
    classes: Sequence[Label] | None = None,
    event: Label | None = None,
    data: Any = None,
    **reading: Any,
) -> Model:
    """Import a CatBoost model, a Pipeline that ends in one, or a model file. Categorical features need `data`."""
    return Model(import_model(model, ImportRequest.from_arguments(target, classes, event, data, reading)))


def from_sklearn(
    estimator: Any, target: str | None = None, *, event: Label | None = None, data: Any = None, **reading: Any
) -> Model:
    """Import a fitted tree, ensemble or additive model: bare, at the end of a Pipeline, or inside a wrapper."""
    return Model(import_estimator(estimator, ImportRequest.from_arguments(target, None, event, data, reading)))
