"""An imported model matches its library in memory, after saving, and in generated code."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import IsolationForest

import treegen
from tests.importers.estimators import (
    ESTIMATOR_SPECS,
    assert_generated_code_matches,
    assert_same_outputs,
    fit_estimator,
    make_boundary_rows,
)
from tests.support import assert_verified, require_installed
from treegen.data.table import to_table
from treegen.inference.table_predictor import predict_table


@cache
def import_model(spec_name):
    return treegen.from_sklearn(fit_estimator(spec_name)[0], "y")


def predict_library_leaves(estimator, x):
    if hasattr(estimator, "booster_"):
        return estimator.predict(x, pred_leaf=True)
    return estimator.apply(x).reshape(len(x), -1)


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("spec_name", ESTIMATOR_SPECS)
@pytest.mark.sampled
def test_import_matches_library_leaves_and_outputs(spec_name, tmp_path):
    estimator, x = fit_estimator(spec_name)
    import_model(spec_name).save(tmp_path / "m")
    model = treegen.load(tmp_path / "m")
    assert model == import_model(spec_name)
    rows = make_boundary_rows(model, x)
    assert_same_outputs(estimator, model, rows)
    if hasattr(estimator, "apply") or hasattr(estimator, "booster_"):
        predictions = predict_table(model.ensemble, to_table(rows))
        for index, expected_leaves in enumerate(predict_library_leaves(estimator, rows).T):
            actual_leaves = predictions.find_leaf_indices(index)
            assert len(set(zip(actual_leaves, expected_leaves, strict=True))) == len(set(actual_leaves))
    for row in x.head(5).to_dict("records"):
        explanation = model.explain(row)
        total = explanation.base + sum(contribution.amount for contribution in explanation.contributions)
        assert total == pytest.approx(explanation.score)


@pytest.mark.parametrize("spec_name", ["lightgbm", "histogram"])
def test_categories_match_by_name_and_unseen_categories_follow_library(spec_name):
    estimator, x = fit_estimator(spec_name)
    cities = x["city"].astype(object).mask(x["rate"] < 0.3, "elsewhere")
    rows = x.assign(city=cities.astype("category"), shop=x["shop"].astype(int).replace(30, 31).astype("category"))
    assert import_model(spec_name).features["city"] == "category"
    assert_same_outputs(estimator, import_model(spec_name), rows)


@pytest.mark.parametrize(
    ("spec_name", "backend"),
    [
        *((spec_name, "python") for spec_name in ESTIMATOR_SPECS),
        ("lightgbm, zero as missing", "c"),
        ("xgboost, three classes", "java"),
        ("forest", "javascript"),
        ("histogram", "json"),
        ("lightgbm", "jsonlogic"),
    ],
)
@pytest.mark.sampled
def test_generated_code_matches_imported_model(spec_name, backend):
    (check,) = checks = import_model(spec_name).verify(to=backend, data=fit_estimator(spec_name)[1])
    require_installed(check.status != "not run", f"The toolchain for {backend}")
    assert_verified(checks)


def test_generated_sql_matches_imported_model(database):
    spec_name = "lightgbm, zero as missing"
    assert_verified(import_model(spec_name).verify(db=database.url, data=fit_estimator(spec_name)[1]))


def test_importance_and_base_score_match_library():
    estimator, x = fit_estimator("lightgbm")
    gains = pd.Series(estimator.booster_.feature_importance("gain"), x.columns)
    assert import_model("lightgbm").importance == pytest.approx((gains / gains.sum()).to_dict(), rel=1e-4)
    average = np.mean(estimator.predict(x, raw_score=True))
    assert import_model("lightgbm").explain(x.iloc[0]).base == pytest.approx(average)


@pytest.mark.parametrize("max_features", [1.0, 0.6])
def test_isolation_forest_predicts_anomaly_score(max_features):
    x = fit_estimator("forest")[1]
    forest = IsolationForest(n_estimators=5, max_samples=40, max_features=max_features, random_state=0).fit(x)
    model = treegen.from_sklearn(forest, data=x)
    rows = make_boundary_rows(model, x)
    np.testing.assert_allclose(model.predict(rows), -forest.score_samples(rows), rtol=1e-13)
    assert_generated_code_matches(model, rows)


@pytest.mark.parametrize("spec_name", ["bagging", "adaboost", "adaboost, three classes"])
def test_meta_ensemble_matches_in_generated_code(spec_name):
    assert_generated_code_matches(import_model(spec_name), fit_estimator(spec_name)[1])
