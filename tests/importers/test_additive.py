"""Linear models over binned columns become scorecards, and an EBM becomes one tree for each term."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import treegen
from tests.importers import estimators
from tests.importers.estimators import assert_generated_code_matches, assert_same_outputs, make_boundary_rows
from tests.importers.test_pipelines import NUMERIC_COLUMNS, make_bins, make_preprocessor
from tests.support import require_package

pytestmark = pytest.mark.filterwarnings("ignore")


def get_training_data(task, dtype="float64"):
    x, targets = estimators.make_training_data()
    return x.astype({"city": object, "shop": int} | dict.fromkeys(NUMERIC_COLUMNS, dtype)), targets[task]


def check_import(estimator, x, y, tmp_path, tolerance=1e-12):
    treegen.from_sklearn(estimator, "y", data=x.assign(y=y)).save(tmp_path / "model.json")
    model = treegen.load(tmp_path / "model.json")
    rows = pd.concat([make_boundary_rows(model, x), x.replace({"city": {"O'Neil": "new"}})]).astype(x.dtypes)
    assert_same_outputs(estimator, model, rows, tolerance)
    assert_generated_code_matches(model, rows)
    return model


@pytest.mark.parametrize(
    ("estimator", "task", "dtype"),
    [
        (LogisticRegression(), "two", "float64"),
        (LogisticRegression(), "two", "float32"),
        (LogisticRegression(), "three", "float64"),
        (Ridge(), "number", "float64"),
        (PoissonRegressor(alpha=0.01), "number", "float64"),
    ],
)
@pytest.mark.sampled
def test_linear_model_over_bins_becomes_scorecard(estimator, task, dtype, tmp_path):
    x, y = get_training_data(task, dtype)
    preprocessor = make_preprocessor(OneHotEncoder(handle_unknown="ignore"), SimpleImputer(), make_bins("onehot"))
    model = check_import(make_pipeline(preprocessor, estimator).fit(x, y), x, y, tmp_path)
    assert model.kind == "scorecard"
    (tmp_path / "card.policy").write_text(model.emit("policy"), "utf-8")
    assert (treegen.compile(tmp_path / "card.policy").predict_score(x) == model.predict_score(x)).all()


def test_dummy_columns_become_booleans():
    x, y = get_training_data("two")
    dummies = pd.get_dummies(x[["city"]]).astype(int)
    estimator = LogisticRegression().fit(dummies, y)
    model = treegen.from_sklearn(estimator, data=dummies)
    assert set(model.features.values()) == {"boolean"}
    assert_same_outputs(estimator, model, dummies)


def make_binning_process(x):
    require_package("optbinning")
    from optbinning import BinningProcess

    return BinningProcess(list(x), categorical_variables=["shop"], special_codes=[0])


def test_woe_step_moves_thresholds(tmp_path):
    x, y = get_training_data("two")
    pipeline = make_pipeline(make_binning_process(x), estimators.make_random_forest("two", max_depth=4))
    check_import(pipeline.fit(x, y), x, y, tmp_path)


def test_optbinning_scorecard_keeps_points_and_gets_bins_and_proofs(tmp_path):
    x, y = get_training_data("two")
    process = make_binning_process(x)
    from optbinning import Scorecard

    scale = {"pdo": 20, "odds": 50, "scorecard_points": 600}
    card = Scorecard(process, LogisticRegression(), scaling_method="pdo_odds", scaling_method_params=scale)
    card.fit(x, y, metric_special="empirical", metric_missing="empirical")
    model = check_import(card, x, y, tmp_path)
    np.testing.assert_allclose(model.predict_score(x), card.score(x), atol=1e-8)
    bins = model.bins().set_index("bin")
    assert bins.loc["count is 0", "rows"] == (x["count"] == 0).sum()
    assert bins.groupby("feature")["rows"].sum().eq(len(x)).all()
    highest = card.table().groupby("Variable")["Points"].max().sum()
    claims = model.prove(f"the score is at most {highest + 1e-6:.7f}", f"the score is at most {highest - 1e-6:.7f}")
    assert [claim.status for claim in claims] == ["proved", "refuted"]
    (tmp_path / "p.policy").write_text(
        'predict decision\nuse model "model.json"\nif the score is at least 500.5 then approve\notherwise decline\n'
    )
    policy = treegen.compile(tmp_path / "p.policy")
    assert ((policy.predict(x) == "approve") == (card.score(x) >= 500.5)).all()
    assert_generated_code_matches(policy, x)
    assert str(model) and str(model.explain(x.iloc[0])) and model.report()


@pytest.mark.parametrize(("task", "dtype"), [("two", "float64"), ("three", "float64"), ("number", "float32")])
def test_ebm_matches_library(task, dtype, tmp_path):
    require_package("interpret")
    from interpret import glassbox

    x, y = get_training_data(task, dtype)
    x = x.assign(flag=x["shop"] == 7, dummy=(x["count"] > 0).astype(int))
    estimator_type = (
        glassbox.ExplainableBoostingRegressor if task == "number" else glassbox.ExplainableBoostingClassifier
    )
    settings = {"outer_bags": 1, "max_rounds": 30, "max_bins": 12, "max_interaction_bins": 6, "n_jobs": 1}
    estimator = estimator_type(**settings, interactions=0 if task == "three" else 3).fit(x, y)
    model = check_import(estimator, x, y, tmp_path)
    if task == "two":
        assert model.bins().groupby("feature")["rows"].sum().eq(len(x)).all()
