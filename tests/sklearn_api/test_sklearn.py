import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

import treegen
from tests.support import PENGUINS, assert_verified, read_csv, require_reference_data
from treegen.sklearn import TreeClassifier, TreeRegressor
from treegen.verification.batches import build_probe_suite


@pytest.mark.parametrize("estimator", [TreeClassifier(), TreeRegressor()], ids=str)
def test_estimator_passes_sklearn_checks(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_classifier_supports_raw_frames_grid_search_and_pickle():
    frame = read_csv(PENGUINS)
    x = frame.drop(columns="species")
    y = frame["species"]
    assert cross_val_score(make_pipeline(TreeClassifier()), x, y).mean() > 0.9
    search = GridSearchCV(TreeClassifier(algorithm="cart"), {"max_depth": [1, 3]}).fit(x, y)
    assert search.best_params_ == {"max_depth": 3}
    restored = pickle.loads(pickle.dumps(search.best_estimator_))
    assert (restored.predict(x[x.columns[::-1]]) == clone(restored).fit(x, y).predict(x)).all()
    assert restored.model_.emit("python") == treegen.train(frame, "species", algorithm="cart", max_depth=3).emit(
        "python"
    )


TEXT = make_column_selector(dtype_exclude="number")
NUMBERS = make_column_selector(dtype_include="number")
STEPS = {
    "one-hot": lambda: make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), TEXT), remainder="passthrough"
    ),
    "ordinal": lambda: make_column_transformer(
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), TEXT), (StandardScaler(), NUMBERS)
    ),
    "imputed": lambda: make_column_transformer(
        (
            make_pipeline(
                SimpleImputer(strategy="most_frequent"),
                OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=60, drop="if_binary"),
            ),
            TEXT,
        ),
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), NUMBERS),
    ),
}


def assert_same_predictions(estimator, model, x):
    assert (model.predict(x) == estimator.predict(x)).all()
    if model.classes:
        assert (model.predict_proba(x) == estimator.predict_proba(x)).all()


def build_probe_frame(x, model):
    """Return probes with the columns of `x`: thresholds, adjacent doubles, missing values and unseen categories."""
    probes = pd.DataFrame(build_probe_suite(model.ensemble).common[0].columns).replace({None: np.nan, "": np.nan})
    probes = probes[~probes.isin([np.inf, -np.inf]).any(axis=1)]
    return probes.assign(**{name: x[name].dropna().iloc[0] for name in x if name not in probes})[x.columns]


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("name", ["penguins", "adult", "auto-mpg"])
@pytest.mark.sampled
def test_imported_pipeline_matches_exactly(name, steps, tmp_path):
    frame = read_csv(PENGUINS if name == "penguins" else require_reference_data(f"{name}.csv"))
    x = frame.iloc[:, :-1]
    y = frame.iloc[:, -1]
    tree = (
        DecisionTreeRegressor()
        if name == "auto-mpg"
        else DecisionTreeClassifier(max_leaf_nodes=400, class_weight="balanced")
    )
    pipeline = make_pipeline(STEPS[steps](), tree.set_params(random_state=0)).fit(x, y)
    treegen.from_sklearn(pipeline).save(tmp_path / "m")
    model = treegen.load(tmp_path / "m")
    assert set(model.inputs) <= set(x.columns)
    assert_same_predictions(pipeline, model, x)
    assert_same_predictions(pipeline, model, build_probe_frame(x, model))
    assert_verified(model.verify(data=x.head(500)))


@pytest.mark.parametrize("as_array", [False, True])
def test_imported_tree_matches_on_missing_values(as_array):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(300, 3)), columns=["x0", "x1", "x2"]).mask(rng.random((300, 3)) < 0.3)
    estimator = DecisionTreeClassifier(random_state=0).fit(
        x.to_numpy() if as_array else x, np.where(x["x0"].isna(), 2, rng.integers(0, 2, 300))
    )
    model = treegen.from_sklearn(estimator)
    assert "x0 is missing" in str(model)
    for rows in (x, build_probe_frame(x, model)):
        assert_same_predictions(estimator, model, rows.to_numpy() if as_array else rows)


def test_imported_one_hot_splits_use_raw_columns():
    x = read_csv(PENGUINS)[["island", "year"]].assign(late=lambda f: f["year"] > 2008)
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), DecisionTreeClassifier(random_state=0)).fit(
        x, (x["island"] == "Dream") ^ x["late"] ^ (x["year"] == 2007)
    )
    model = treegen.from_sklearn(pipeline, target="odd")
    assert model.features == {"island": "category", "year": "numeric-category", "late": "boolean"}
    assert "island is not Dream" in str(model)
    assert_same_predictions(pipeline, model, x)
    assert "odd" in model.report()
