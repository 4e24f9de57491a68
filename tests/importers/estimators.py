"""Small fitted estimators of every importable type, and boundary rows to compare them on."""

from functools import cache

import numpy as np
import pandas as pd
from sklearn import ensemble

from tests.support import assert_verified, require_installed, require_package

CITIES = [f"city {letter}" for letter in "qwertyuiopasdfghjkl"] + ["O'Neil"]


@cache
def make_training_data(n_rows=400, seed=0):
    rng = np.random.default_rng(seed)

    def insert_missing(values):
        return pd.Series(values).mask(rng.random(n_rows) < 0.15)

    x = pd.DataFrame(
        {
            "amount": insert_missing(rng.normal(size=n_rows) * 1e3),
            "city": pd.Categorical(insert_missing(rng.choice(CITIES, n_rows)), CITIES),
            "count": rng.integers(-2, 4, n_rows).astype(float),
            "shop": pd.Categorical(rng.choice([30, 7, -4], n_rows), [30, 7, -4]),
            "rate": rng.random(n_rows),
        }
    )
    signal = (
        x["amount"].fillna(1500) / 1e3
        + x["city"].cat.codes % 3
        + 2 * (x["count"] == 0)
        + 1.5 * (x["shop"] == 7)
        + np.sin(9 * x["rate"])
        + rng.normal(size=n_rows) / 2
    )
    targets = {"two": (signal > 2).astype(int), "three": np.digitize(signal, [1, 3]), "number": np.exp(signal / 3)}
    return x, targets


def make_lightgbm(task, **settings):
    require_package("lightgbm")
    import lightgbm

    estimator_type = lightgbm.LGBMRegressor if task == "number" else lightgbm.LGBMClassifier
    defaults = {"n_estimators": 6, "num_leaves": 9, "min_child_samples": 5, "min_data_per_group": 5, "cat_smooth": 1}
    return estimator_type(**defaults | settings, verbose=-1, n_jobs=1, random_state=0)


def make_xgboost(task, **settings):
    require_package("xgboost")
    import xgboost

    estimator_type = xgboost.XGBRegressor if task == "number" else xgboost.XGBClassifier
    defaults = {"n_estimators": 6, "max_depth": 4, "enable_categorical": True}
    return estimator_type(**defaults | settings, n_jobs=1, random_state=0)


def make_sklearn_factory(family):
    def make_estimator(task, **settings):
        estimator_type = getattr(ensemble, family + ("Regressor" if task == "number" else "Classifier"))
        return estimator_type(
            **{"max_iter" if family.startswith("Hist") else "n_estimators": 5} | settings, random_state=0
        )

    return make_estimator


make_random_forest = make_sklearn_factory("RandomForest")
make_extra_trees = make_sklearn_factory("ExtraTrees")
make_gradient_boosting = make_sklearn_factory("GradientBoosting")
make_bagging = make_sklearn_factory("Bagging")
make_adaboost = make_sklearn_factory("AdaBoost")
make_hist_boosting = make_sklearn_factory("HistGradientBoosting")

ESTIMATOR_SPECS = {
    "lightgbm": (make_lightgbm, "two", {}),
    "lightgbm, three classes": (make_lightgbm, "three", {}),
    "lightgbm, sigmoid": (make_lightgbm, "two", {"sigmoid": 0.7}),
    "lightgbm, dart": (make_lightgbm, "number", {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0}),
    "lightgbm, goss": (make_lightgbm, "number", {"data_sample_strategy": "goss", "objective": "poisson"}),
    "lightgbm, rf": (make_lightgbm, "three", {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}),
    "lightgbm, zero as missing": (make_lightgbm, "two", {"zero_as_missing": True}),
    "lightgbm, no missing": (make_lightgbm, "number", {"use_missing": False, "objective": "quantile"}),
    "lightgbm, no splits": (make_lightgbm, "two", {"min_child_samples": 1000}),
    "xgboost": (make_xgboost, "two", {}),
    "xgboost, three classes": (make_xgboost, "three", {"num_parallel_tree": 2, "subsample": 0.8}),
    "xgboost, softmax": (make_xgboost, "three", {"objective": "multi:softmax", "max_cat_to_onehot": 50}),
    "xgboost, dart": (make_xgboost, "number", {"booster": "dart", "rate_drop": 0.5, "base_score": 3.3}),
    "xgboost, log link": (make_xgboost, "number", {"objective": "reg:tweedie"}),
    "xgboost, a number for missing": (make_xgboost, "number", {"missing": 0}),
    "xgboost, pruned": (make_xgboost, "two", {"tree_method": "exact", "gamma": 3, "enable_categorical": False}),
    "forest": (make_random_forest, "three", {}),
    "forest, number": (make_random_forest, "number", {"max_depth": 6}),
    "extra trees": (make_extra_trees, "two", {"max_leaf_nodes": 40}),
    "boosting": (make_gradient_boosting, "two", {}),
    "boosting, exponential": (make_gradient_boosting, "two", {"loss": "exponential", "init": "zero"}),
    "boosting, three classes": (make_gradient_boosting, "three", {}),
    "boosting, number": (make_gradient_boosting, "number", {"loss": "huber"}),
    "bagging": (make_bagging, "three", {"max_features": 0.7, "max_samples": 30}),
    "bagging, number": (make_bagging, "number", {"bootstrap_features": True, "max_samples": 60}),
    "adaboost": (make_adaboost, "two", {}),
    "adaboost, three classes": (make_adaboost, "three", {"learning_rate": 0.5}),
    "histogram": (make_hist_boosting, "two", {}),
    "histogram, three classes": (make_hist_boosting, "three", {}),
    "histogram, log link": (make_hist_boosting, "number", {"loss": "gamma"}),
}


@cache
def fit_estimator(spec_name):
    """Return the estimator and its rows, with the categories, missing values and infinities that it accepts."""
    make_estimator, task, settings = ESTIMATOR_SPECS[spec_name]
    x, targets = make_training_data()
    if make_estimator in (make_lightgbm, make_hist_boosting):
        x = x.assign(rate=x["rate"].mask(x["rate"] > 0.95, np.inf).mask(x["rate"] < 0.05, -np.inf))
    elif make_estimator is not make_xgboost or "tree_method" in settings:
        x = x.assign(city=x["city"].cat.codes.astype(float), shop=x["shop"].astype(float))
    if make_estimator in (make_gradient_boosting, make_adaboost):
        x = x.fillna(0)
    return make_estimator(task, **settings).fit(x, targets[task]), x


def make_boundary_rows(model, x):
    """Return `x` plus rows at each numeric threshold, at its float64 neighbors and at its float32 rounding."""
    frames = [x]
    features = model.ensemble.schema.features
    for index in model.ensemble.input_indices:
        thresholds = np.concatenate([tree.threshold[tree.feature == index] for tree in model.ensemble.trees])
        thresholds = np.unique(thresholds[np.abs(thresholds) < 1e30])
        values = np.concatenate(
            [
                thresholds,
                np.nextafter(thresholds, np.inf),
                np.nextafter(thresholds, -np.inf),
                thresholds.astype(np.float32),
            ]
        )
        if len(values):
            rows = x.sample(4 * len(values), replace=True, random_state=index)
            frames.append(rows.assign(**{features[index].name: values.repeat(4)}))
    return pd.concat(frames, ignore_index=True)


def assert_generated_code_matches(model, rows):
    for backend in ("python", "c", "sql"):
        checks = model.verify(to=backend, data=rows)
        require_installed(checks[0].status != "not run", f"The toolchain for {backend}")
        assert_verified(checks)


def assert_same_outputs(estimator, model, x, tolerance=None):
    final_step = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    tolerance = tolerance or (1e-5 if type(final_step).__module__.startswith("xgboost") else 1e-12)
    if model.classes:
        np.testing.assert_allclose(model.predict_proba(x), estimator.predict_proba(x), rtol=0, atol=tolerance)
        assert (model.predict(x) == estimator.predict(x)).all()
    else:
        np.testing.assert_allclose(model.predict(x), estimator.predict(x), rtol=tolerance, atol=tolerance)
