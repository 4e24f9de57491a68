"""One seeded model for every kind, task and training option. Add each new kind or option to CASES."""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.support import require_package, slow

TARGET_COLUMNS = {"binary": "default", "multiclass": "grade", "regression": "loss", "count": "claims", "amount": "cost"}
FEATURES = ["income", "age", "debt", "region", "plan", "owner"]


@cache
def generate_rows(seed=0, row_count=1200):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "income": rng.lognormal(10.5, 0.5, row_count).round(),
            "age": rng.integers(18, 80, row_count),
            "debt": pd.Series(rng.random(row_count).round(3)).mask(rng.random(row_count) < 0.1),
            "region": pd.Series(rng.choice(["north", "south", "east", "west"], row_count)).mask(
                rng.random(row_count) < 0.05
            ),
            "plan": rng.choice(["basic", "plus", "top"], row_count),
            "owner": rng.random(row_count) < 0.4,
            "cases": rng.integers(1, 4, row_count),
            "importance": rng.random(row_count) + 0.1,
            "customer": rng.integers(0, 300, row_count),
        }
    )
    risk = 3 * rows.debt.fillna(0.9) - 1.5 * np.log(rows.income / 36_000) - 0.03 * (rows.age - 45) - 2.8
    risk += (rows.region == "south") + 0.7 * (rows.plan == "basic") - 0.7 * rows.owner
    rows["default"] = np.where(risk + rng.logistic(size=row_count) > 0, "bad", "good")
    rows["grade"] = np.array(["A", "B", "C"])[np.digitize(risk + rng.normal(size=row_count), [-2, 0])]
    rows["loss"] = (5000 + 900 * risk + rng.normal(0, 400, row_count)).round(2)
    rows.loc[7, "loss"] = 999_999_999
    rows["claims"] = rng.poisson(rows.importance * np.exp(risk / 2))
    rows["cost"] = rng.gamma(4, 250 * np.exp(risk / 4)).round(2)
    return rows


class ModelCase(NamedTuple):
    task: str
    options: dict = {}  # noqa: RUF012
    source: str = "train"  # Or "policy", "start", "pushdown", or the library that the model is imported from.
    policy: str = ""
    inner: str = ""  # The case that the policy's line 'use model' names.


SCORECARD_OPTIONS = {"algorithm": "scorecard", "max_rules": 8}
MONOTONE_OPTIONS = {"monotone": {"income": "down", "age": "down"}}
SPECIAL_OPTIONS = {"special": {"age": [30, 70], "debt": [0.5, -1]}}
TREE_START_POLICY = "if age is below 21 then {}\n"
SCORECARD_START_POLICY = (
    "predict default\nanswers: bad, good\nif age is below 21 then add 500 points\nanswer bad if the total is above 0\n"
)
SLOPE_POLICY = """predict loss
answers: any number
start with 3000 points
for each 1000 of income above 20000, up to 90000, subtract 60 points
if region is south or owner is false then for each 0.1 of debt above -0.3, up to 0.85, add 200 points
if age is not 30 and age is below 60 then for each 2.5 of age above 20, up to 70, subtract 70 points because "Age"
never predict below 0
"""
CONJUNCTION_RULES = "".join(
    f"if income is below {20_000 + 3000 * index} and age is above {70 - 6 * index} and debt is above 0.{8 - index} "
    f"then {'bad' if index % 2 else 'good'}\n"
    for index in range(7)
)

DECISION_RULES = """predict decision
use model "inner.json"
if age is below 21 then decline because "R01 Under age"
if plan is top or (region is missing and cases is 3):
    if {} then approve
    otherwise refer because "R02 Manual review"
if {} and income is above 30000 then approve
otherwise decline because "R03 Score"
"""
PROBABILITY_POLICY = DECISION_RULES.format("the probability is below 0.5", "the probability is at most 20%")

CASES = {
    "tree": ModelCase("binary"),
    "tree, multiclass": ModelCase("multiclass", {"event": "C", "seed": 3}),
    "tree, regression": ModelCase("regression", {"task": "regression"}),
    "scorecard": ModelCase("binary", SCORECARD_OPTIONS),
    "scorecard, multiclass": ModelCase("multiclass", SCORECARD_OPTIONS | {"event": "C"}),
    "scorecard, regression": ModelCase("regression", SCORECARD_OPTIONS),
    "lightgbm": ModelCase("binary", source="lightgbm"),
    "xgboost, multiclass": ModelCase("multiclass", source="xgboost"),
    "forest, regression": ModelCase("regression", source="sklearn"),
    "rule list": ModelCase(
        "binary", source="policy", policy=f"predict default\nevent: bad\n{CONJUNCTION_RULES}otherwise good\n"
    ),
    "rule list, reasons": ModelCase(
        "regression",
        source="policy",
        policy='predict loss\nanswers: any number\nif age < 21 or debt is missing then 9000 because "Unknown"\n'
        "if owner is true:\n  if plan is not top then 4000\n  otherwise 3500.5\notherwise 5000\n",
    ),
    "policy": ModelCase(
        "binary", {}, "policy", DECISION_RULES.format("the score < 10", "the probability is below 0.2"), "scorecard"
    ),
    "policy, tree": ModelCase("binary", {}, "policy", PROBABILITY_POLICY, "tree"),
    "policy, lightgbm": ModelCase("binary", {}, "policy", PROBABILITY_POLICY, "lightgbm"),
    "policy, rule list": ModelCase("binary", {}, "policy", PROBABILITY_POLICY, "rule list"),
    "policy, regression": ModelCase(
        "regression",
        {},
        "policy",
        DECISION_RULES.format("the score < 5000", "the prediction < 4000"),
        "tree, regression",
    ),
    "scorecard policy": ModelCase(
        "binary", source="policy", policy=SCORECARD_START_POLICY + "if owner is true then subtract 20\n"
    ),
    "scorecard, bank scale": ModelCase(
        "binary",
        SCORECARD_OPTIONS | MONOTONE_OPTIONS | SPECIAL_OPTIONS | {"base_score": 660, "base_odds": 30, "pdo": 40},
    ),
    "scorecard, slopes": ModelCase("regression", source="policy", policy=SLOPE_POLICY),
    "scorecard, poisson": ModelCase("count", SCORECARD_OPTIONS | {"exposure": "importance"}),
    "scorecard, gamma": ModelCase("amount", SCORECARD_OPTIONS | MONOTONE_OPTIONS | {"criterion": "gamma"}),
    "scorecard, start with slopes": ModelCase("regression", SCORECARD_OPTIONS, "start", SLOPE_POLICY),
    "poisson": ModelCase("count", {"criterion": "poisson", "exposure": "importance", "weight": "cases"}),
    "gamma": ModelCase("amount", {"criterion": "gamma", "algorithm": "cart"}),
    "rules, poisson": ModelCase("count", {"algorithm": "rules", "exposure": "importance"}),
    "cart": ModelCase("binary", {"algorithm": "cart", "criterion": "entropy", "complexity": 0.01, "min_gain": 0.001}),
    "cart, regression": ModelCase(
        "regression", {"algorithm": "cart", "prune": "none", "max_depth": 3, "min_split": 40}
    ),
    "c45": ModelCase("multiclass", {"algorithm": "c45", "confidence": 0.05, "min_leaf": 20, "event": "A"}),
    "id3": ModelCase(
        "binary", {"algorithm": "id3", "max_depth": 3, "kind": {"plan": "category"}, "keep_spellings": True}
    ),
    "accuracy": ModelCase("binary", {"metric": "accuracy", "max_leaves": 6, "group": "customer", "ignore": ["owner"]}),
    "ordered": ModelCase("binary", {"order": {"plan": ["basic", "plus", "top"]}, "monotone": {"plan": "down"}}),
    "cutoff": ModelCase("binary", {"cutoff": 0.2}),
    "class weights": ModelCase("binary", {"class_weight": "balanced"}),
    "costs": ModelCase("binary", {"costs": {("bad", "good"): 4}}),
    "count weights": ModelCase("binary", {"weight": "cases", "class_weight": {"bad": 2}}),
    "relative weights": ModelCase("regression", {"weight": "cases", "weights_are": "relative"}),
    "monotone": ModelCase("binary", MONOTONE_OPTIONS | {"cutoff": 0.3}),
    "monotone, regression": ModelCase("regression", MONOTONE_OPTIONS),
    "start": ModelCase("binary", MONOTONE_OPTIONS | {"cutoff": 0.4}, "start", TREE_START_POLICY.format("bad")),
    "start, regression": ModelCase("regression", {}, "start", TREE_START_POLICY.format("9000")),
    "pushdown": ModelCase("binary", {"pushdown": "always", "bins": 32, "weight": "cases"}, "pushdown"),
    "pushdown, regression": ModelCase("regression", {"pushdown": "always"}, "pushdown"),
    "scorecard, cutoff": ModelCase("binary", SCORECARD_OPTIONS | {"cutoff": 0.2, "max_depth": 1}),
    "scorecard, class weights": ModelCase(
        "binary", SCORECARD_OPTIONS | {"class_weight": "balanced", "weight": "importance"}
    ),
    "scorecard, costs": ModelCase("binary", SCORECARD_OPTIONS | {"costs": {("bad", "good"): 4}, "event": "good"}),
    "scorecard, monotone": ModelCase("multiclass", SCORECARD_OPTIONS | MONOTONE_OPTIONS | {"event": "C"}),
    "scorecard, count weights": ModelCase("regression", SCORECARD_OPTIONS | MONOTONE_OPTIONS | {"weight": "cases"}),
    "scorecard, special": ModelCase("binary", SPECIAL_OPTIONS | {"algorithm": "scorecard", "max_depth": 1, "pdo": 20}),
    "special": ModelCase("binary", MONOTONE_OPTIONS | SPECIAL_OPTIONS),
    "special, c45": ModelCase("binary", SPECIAL_OPTIONS | {"algorithm": "c45", "min_leaf": 30}),
    "rules, special": ModelCase("regression", SPECIAL_OPTIONS | {"algorithm": "rules"}),
    "rules": ModelCase("binary", {"algorithm": "rules", "cutoff": 0.3, "weight": "cases"}),
    "rules, multiclass": ModelCase(
        "multiclass", {"algorithm": "rules", "max_rules": 6, "class_weight": "balanced", "event": "C"}
    ),
    "rules, regression": ModelCase("regression", {"algorithm": "rules", "max_depth": 2}),
    "rules, precision": ModelCase("multiclass", {"algorithm": "rules", "min_precision": 0.7, "event": "C"}),
    "rules, start": ModelCase(
        "binary", {"algorithm": "rules", "cutoff": 0.4}, "start", TREE_START_POLICY.format("bad")
    ),
    "imported scorecard": ModelCase("binary", {"is_linear": True}, "sklearn"),
    "calibrated": ModelCase("binary", {"is_calibrated": True}, "sklearn"),
    "scorecard, start": ModelCase("binary", SCORECARD_OPTIONS, "start", SCORECARD_START_POLICY),
}
# One of each kind and task. Only these run on the backends and engines that are slow to start.
REPRESENTATIVE_CASES = list(CASES)[:20]
TRAINED_CASES = [name for name, case in CASES.items() if case.source in ("train", "start", "pushdown")]
POLICY_CASES = [name for name, case in CASES.items() if case.inner]
EDITABLE_CASES = [
    name
    for name, case in CASES.items()
    if case.source in ("train", "start", "pushdown", "policy") and case.inner != "lightgbm"
]


def parametrize_cases(names):
    """Parametrize a test over the cases in `names`. Outside CI, only the representative cases run."""
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=() if name in REPRESENTATIVE_CASES else slow) for name in names]
    )


def compile_text(text, data=None, inner=None):
    with tempfile.TemporaryDirectory() as directory:
        if inner is not None:
            inner.save(Path(directory, "inner.json"))
        path = Path(directory, "model.policy")
        path.write_text(text, "utf-8")
        return treegen.compile(path, data)


@cache
def build_model(name):
    case = CASES[name]
    rows = generate_rows()
    target = TARGET_COLUMNS[case.task]
    if case.source == "policy":
        return compile_text(case.policy, rows, build_model(case.inner) if case.inner else None)
    if case.source not in ("train", "start", "pushdown"):
        return import_model(case, rows, target)
    with tempfile.TemporaryDirectory() as directory:
        options = case.options | {"features": FEATURES}
        if case.source == "start":
            options["start"] = Path(directory, "start.policy")
            options["start"].write_text(case.policy, "utf-8")
        if case.source == "pushdown":
            rows.to_parquet(Path(directory, "rows.parquet"))
            return treegen.train(Path(directory, "rows.parquet"), target, **options)
        return treegen.train(rows, target, **options)


def import_model(case, rows, target):
    require_package(case.source)
    inputs = rows[FEATURES].astype({"region": "category", "plan": "category"})
    if case.source == "lightgbm":
        import lightgbm

        estimator = lightgbm.LGBMClassifier(n_estimators=5, num_leaves=6, verbose=-1, n_jobs=1)
        return treegen.from_lightgbm(estimator.fit(inputs, rows[target]), target, data=inputs)
    if case.source == "xgboost":
        import xgboost

        estimator = xgboost.XGBClassifier(n_estimators=3, max_depth=3, enable_categorical=True, n_jobs=1)
        estimator.fit(inputs, rows[target].astype("category").cat.codes)
        return treegen.from_xgboost(estimator, target, classes=["A", "B", "C"], event="C", data=inputs)
    from sklearn import calibration, compose, linear_model, pipeline, preprocessing
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    if case.options:
        bins = preprocessing.KBinsDiscretizer(4, quantile_method="linear")
        encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
        steps = compose.make_column_transformer((bins, ["income", "age"]), (encoder, ["region", "plan"]))
        forest = RandomForestClassifier(4, max_depth=3, random_state=0)
        calibrated = calibration.CalibratedClassifierCV(forest, method="isotonic", ensemble=False)
        estimator = pipeline.make_pipeline(
            steps, linear_model.LogisticRegression() if "is_linear" in case.options else calibrated
        )
        return treegen.from_sklearn(estimator.fit(inputs, rows[target]), target, data=inputs.join(rows[target]))
    inputs = inputs[["income", "age", "debt", "owner"]]
    estimator = RandomForestRegressor(4, max_depth=3, random_state=0).fit(inputs, rows[target].clip(upper=10_000))
    return treegen.from_sklearn(estimator, target, data=inputs)
