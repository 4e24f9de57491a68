"""CatBoost models, from the object and from its files."""

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.importers.estimators import (
    assert_generated_code_matches,
    assert_same_outputs,
    make_boundary_rows,
    make_training_data,
)
from tests.support import require_package, run_cli
from treegen.errors import CorruptModelError, OptionError, UnsupportedModelError

SPECS = {
    "statistics": ("two", {}),
    "one-hot": ("two", {"one_hot_max_size": 50, "nan_mode": "Max"}),
    "three classes": ("three", {"one_hot_max_size": 3}),
    "number": ("number", {"simple_ctr": ["Counter", "Buckets"]}),
    "log link": ("number", {"loss_function": "Poisson"}),
    "depthwise": ("two", {"grow_policy": "Depthwise"}),
    "lossguide": ("three", {"grow_policy": "Lossguide", "max_leaves": 7}),
}


def fit_catboost(task, **settings):
    require_package("catboost")
    import catboost

    x, targets = make_training_data()
    x = x.assign(city=x["city"].astype(object).fillna("none"), shop=x["shop"].astype(int), rate=x["rate"].astype("f4"))
    defaults = {"iterations": 12, "depth": 4, "max_ctr_complexity": 1, "cat_features": ["city", "shop"]}
    estimator_type = catboost.CatBoostRegressor if task == "number" else catboost.CatBoostClassifier
    estimator = estimator_type(**defaults | settings, verbose=0, allow_writing_files=False, thread_count=1)
    y = targets[task] if task == "number" else np.array(["a", "b", "c"])[targets[task]]
    return estimator.fit(x, y), x


@pytest.mark.parametrize("name", SPECS)
def test_import_matches_library(name):
    task, settings = SPECS[name]
    estimator, x = fit_catboost(task, **settings)
    model = treegen.from_catboost(estimator, data=x)
    rows = pd.concat([make_boundary_rows(model, x), x.replace({"city": {"O'Neil": "new"}, "shop": {7: 8}})])
    if task == "three":  # The library returns a column of labels.
        np.testing.assert_allclose(model.predict_proba(rows), estimator.predict_proba(rows), atol=1e-12)
    else:
        assert_same_outputs(estimator, model, rows)
    assert [model.predict(row) for row in x.head(20).to_dict("records")] == model.predict(x.head(20)).tolist()
    assert_generated_code_matches(model, rows)


@pytest.mark.parametrize("file_format", ["cbm", "json"])
def test_file_imports_like_object(file_format, tmp_path):
    estimator, x = fit_catboost("two")
    estimator.save_model(str(tmp_path / "saved"), format=file_format)
    x.to_csv(tmp_path / "rows.csv", index=False)
    result = run_cli("import", "saved", "--data", "rows.csv", "-o", "model.json", cwd=tmp_path)
    assert "It agrees with CatBoost" in result.stdout, result.stderr
    assert_same_outputs(estimator, treegen.load(tmp_path / "model.json"), x)
    (tmp_path / "saved").write_bytes((tmp_path / "saved").read_bytes()[:300])
    with pytest.raises(CorruptModelError):
        treegen.from_catboost(tmp_path / "saved", data=x)


def test_probability_threshold_is_kept():
    estimator, x = fit_catboost("two")
    estimator.set_probability_threshold(0.3)
    assert_same_outputs(estimator, treegen.from_catboost(estimator, data=x), x)


def test_categories_must_all_be_named():
    estimator, x = fit_catboost("two")
    with pytest.raises(OptionError, match="hashes of the categories of 'city'"):
        treegen.from_catboost(estimator)
    with pytest.raises(OptionError, match="1 more category of 'city'"):
        treegen.from_catboost(estimator, data=x[x["city"] != "O'Neil"])


def test_column_combinations_are_refused():
    estimator, x = fit_catboost("two", max_ctr_complexity=4, iterations=200, learning_rate=0.1)
    with pytest.raises(UnsupportedModelError, match="max_ctr_complexity=1"):
        treegen.from_catboost(estimator, data=x)
