"""Thresholds, target transforms and calibration become part of the imported model."""

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import AdaBoostRegressor
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import treegen
from tests.importers import estimators
from tests.importers.estimators import assert_generated_code_matches, assert_same_outputs, make_boundary_rows
from treegen.errors import UnsupportedModelError

pytestmark = pytest.mark.filterwarnings("ignore")

CLASSIFIERS = {
    "tree": lambda: DecisionTreeClassifier(max_depth=4, random_state=0),
    "forest": lambda: estimators.make_random_forest("two", max_depth=4),
    "boosting": lambda: make_pipeline(StandardScaler(), estimators.make_lightgbm("two")),
}


def get_training_data(task):
    return estimators.fit_estimator("forest")[1], estimators.make_training_data()[1][task]


def check_import(wrapper, task, tmp_path, tolerance=1e-9):
    x, y = get_training_data(task)
    treegen.from_sklearn(wrapper.fit(x, y), data=x).save(tmp_path / "model.json")
    model = treegen.load(tmp_path / "model.json")
    rows = make_boundary_rows(model, x)
    assert_same_outputs(wrapper, model, rows, tolerance)
    assert_generated_code_matches(model, rows)
    return model


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("pos_label", [0, 1])
@pytest.mark.sampled
def test_fixed_threshold_becomes_cutoff(name, pos_label, tmp_path):
    wrapper = FixedThresholdClassifier(CLASSIFIERS[name](), threshold=0.4, pos_label=pos_label)
    assert check_import(wrapper, "two", tmp_path).event == pos_label


def test_tuned_threshold_becomes_cutoff(tmp_path):
    wrapper = TunedThresholdClassifierCV(CLASSIFIERS["boosting"](), scoring="f1", cv=2)
    assert check_import(wrapper, "two", tmp_path).ensemble.settings.cutoff == wrapper.best_threshold_ != 0.5


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
@pytest.mark.sampled
def test_calibration_matches_library(name, method, tmp_path):
    model = check_import(
        CalibratedClassifierCV(CLASSIFIERS[name](), method=method, cv=3, ensemble=False), "two", tmp_path
    )
    assert [claim.status for claim in model.prove("the probability is at most 0.55")] == ["refuted"]


def test_threshold_applies_to_calibrated_probability(tmp_path):
    calibrated = CalibratedClassifierCV(CLASSIFIERS["forest"](), method="isotonic", cv=3, ensemble=False)
    check_import(FixedThresholdClassifier(calibrated, threshold=0.31), "two", tmp_path)


@pytest.mark.parametrize("functions", [(np.log, np.exp), (np.log1p, np.expm1)], ids=["log", "log1p"])
@pytest.mark.parametrize("is_tree", [False, True])
def test_transformed_target_is_inverted(functions, is_tree, tmp_path):
    regressor = DecisionTreeRegressor(max_depth=3) if is_tree else estimators.make_random_forest("number", max_depth=4)
    wrapper = TransformedTargetRegressor(regressor, func=functions[0], inverse_func=functions[1])
    model = check_import(wrapper, "number", tmp_path)
    x, _ = get_training_data("number")
    assert model.predict(x.iloc[0]) == pytest.approx(wrapper.predict(x[:1])[0])


@pytest.mark.parametrize(
    ("wrapper", "task", "message"),
    [
        (CalibratedClassifierCV(DecisionTreeClassifier(), cv=2), "two", "ensemble=False"),
        (CalibratedClassifierCV(DecisionTreeClassifier(), cv=2, ensemble=False), "three", "n_classes=3"),
        (TransformedTargetRegressor(DecisionTreeRegressor(), func=np.sqrt, inverse_func=np.square), "number", "square"),
        (AdaBoostRegressor(n_estimators=2), "number", "weighted median"),
    ],
)
def test_inexact_wrapper_is_refused_by_name(wrapper, task, message):
    x, y = get_training_data(task)
    with pytest.raises(UnsupportedModelError, match=message):
        treegen.from_sklearn(wrapper.fit(x.fillna(0), y))
