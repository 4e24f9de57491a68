"""An imported model matches its library on the user's rows, or the import is rejected."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder, StandardScaler

import treegen
from tests.importers.estimators import make_lightgbm, make_xgboost
from tests.support import assert_verified, run_cli
from treegen import TreegenError
from treegen.errors import UnsupportedModelError

ROW_COUNT = 500


def generate_applicants(seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"income": rng.integers(500, 30_000, ROW_COUNT), "age": rng.integers(18, 80, ROW_COUNT)})
    is_bad = 1.5 * (rows.income < 9000) - (rows.age - 30) / 20 + rng.logistic(size=ROW_COUNT) > 0.5
    return rows, is_bad.astype(int)


def assert_same_probabilities(model, estimator, data):
    np.testing.assert_allclose(model.predict_proba(data), estimator.predict_proba(data), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int16", "int32"])
@pytest.mark.parametrize("step", [StandardScaler, MinMaxScaler, lambda: FunctionTransformer(np.log1p)])
@pytest.mark.sampled
def test_pipeline_matches_in_dtype_of_data(step, dtype):
    rows, labels = generate_applicants()
    pipeline = make_pipeline(step(), make_xgboost("two", n_estimators=30)).fit(rows.astype(dtype), labels)
    model = treegen.from_sklearn(pipeline, data=rows[:5].astype(dtype))
    assert_same_probabilities(model, pipeline, rows.astype(dtype))
    assert_same_probabilities(model, pipeline, generate_applicants(seed=1)[0].astype(dtype))


@pytest.mark.parametrize("with_data", [False, True])
def test_imputer_that_distinguishes_none_from_nan_is_rejected(with_data):
    rows = pd.DataFrame({"job": pd.Series(["clerk", "clerk", "chef", None, np.nan] * 40, dtype=object)})
    steps = SimpleImputer(strategy="constant"), OneHotEncoder(handle_unknown="ignore"), RandomForestClassifier(3)
    pipeline = make_pipeline(*steps).fit(rows, [0, 0, 0, 1, 0] * 40)
    with pytest.raises(UnsupportedModelError, match=r"None.*NaN"):
        treegen.from_sklearn(pipeline, data=rows if with_data else None)


def test_fractional_category_codes_are_rejected():
    rows = pd.DataFrame({"code": [0.5, 1.5, 2.5, 3.5] * 50})
    estimator = make_lightgbm("two").fit(rows, [0, 1, 0, 1] * 50, categorical_feature=["code"])
    with pytest.raises(UnsupportedModelError, match="float64"):
        treegen.from_lightgbm(estimator, data=rows)


def test_pandas_missing_markers_and_user_markers_are_missing(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("job\n" + "clerk\nchef\nNA\nNone\ndriver\n" * 40)
    rows = pd.read_csv(path).astype("category")
    estimator = make_xgboost("two").fit(rows, [0, 0, 1, 1, 0] * 40)
    model = treegen.from_xgboost(estimator, missing=["unknown"])
    assert model.predict(path).tolist() == estimator.predict(rows).tolist() == [0, 0, 1, 1, 0] * 40
    assert model.predict({"job": "unknown"}) == 1
    assert_verified(model.verify(data=path))


def test_sparse_data_makes_zero_missing():
    dense = np.random.default_rng(0).choice([0.0, -1.0, 2.0], (300, 2))
    sparse = scipy.sparse.csr_matrix(dense)
    estimator = make_xgboost("two").fit(sparse, dense[:, 0] == 0)
    model = treegen.from_xgboost(estimator, data=sparse)
    assert model.predict(dense).tolist() == model.predict(sparse).tolist() == estimator.predict(sparse).tolist()
    assert (model.checks[0].rows, model.checks[0].details) == (300, ())


def test_check_does_not_count_rows_that_library_rejects():
    rows = pd.DataFrame({"job": pd.Categorical(["clerk", "chef"] * 50)})
    estimator = make_xgboost("two").fit(rows, [0, 1] * 50)
    (check,) = treegen.from_xgboost(estimator, data=pd.DataFrame({"job": ["clerk", "chef", "pilot"]})).checks
    assert check.rows == 2
    assert [detail.partition(":")[0] for detail in check.details] == ["Converted first", "Not compared"]


@pytest.mark.parametrize("class_count", [2, 3])
def test_xgboost_1_file_keeps_parallel_trees_and_missing_value(class_count, tmp_path):
    rows = np.random.default_rng(0).integers(0, 9, (400, 2)).astype(float)
    labels = np.digitize(rows[:, 0] % 7 + np.random.default_rng(1).normal(0, 3, 400), [2, 5][: class_count - 1])
    estimator = make_xgboost(
        "two", n_estimators=60, num_parallel_tree=2, missing=8, early_stopping_rounds=2, base_score=0.5
    )
    estimator.fit(rows[:300], labels[:300], eval_set=[(rows[300:], labels[300:])], verbose=False)
    document = json.loads(bytes(estimator.get_booster().save_raw("json")))
    document["version"] = [1, 5, 2]
    document["learner"]["learner_model_param"]["base_score"] = "5E-1"
    document["learner"]["attributes"] |= {
        "best_ntree_limit": str(2 * (estimator.best_iteration + 1)),
        "scikit_learn": json.dumps({"missing": 8}),
    }
    trees = document["learner"]["gradient_booster"]["model"]
    del trees["gbtree_model_param"]["num_parallel_tree"], trees["iteration_indptr"]
    (tmp_path / "model.json").write_text(json.dumps(document))
    assert_same_probabilities(treegen.from_xgboost(tmp_path / "model.json"), estimator, rows)


@pytest.mark.parametrize("labels", [("bad", "good"), ("good", "bad")])
@pytest.mark.parametrize(
    "build_estimator", [lambda: make_lightgbm("two"), lambda: RandomForestClassifier(9, max_depth=3)]
)
def test_event_is_rarer_class(build_estimator, labels):
    rows, is_rare = generate_applicants()
    estimator = build_estimator().fit(rows, np.array(labels)[is_rare])
    model = treegen.from_sklearn(estimator)
    assert model.event == labels[1]
    assert model.predict_reasons({"income": 600, "age": 79}, 1) == ["income"]
    assert treegen.from_sklearn(estimator, event=labels[0]).event == labels[0]


def test_unknown_event_is_requested_where_needed():
    rows, is_bad = generate_applicants()
    labels = np.where(is_bad, "bad", "good")
    estimator = make_lightgbm("two", class_weight="balanced").fit(rows, labels)
    with pytest.raises(TreegenError, match="--event"):
        treegen.from_lightgbm(estimator).with_cutoff(0.3)
    assert treegen.from_lightgbm(estimator, "status", data=rows.assign(status=labels)).event == "bad"


def test_import_command_checks_class_order_and_enables_monitor(tmp_path):
    rows, is_bad = generate_applicants()
    make_lightgbm("two").fit(rows, is_bad).booster_.save_model(tmp_path / "model.txt")
    rows.assign(status=np.where(is_bad, "bad", "good")).to_csv(tmp_path / "rows.csv", index=False)
    arguments = "import model.txt --target status --data rows.csv -o model.json --classes".split()  # noqa: SIM905
    result = run_cli(*arguments, "bad,good", cwd=tmp_path)
    assert result.returncode == 2 and "--classes" in result.stderr
    assert "The event is 'bad'" in run_cli(*arguments, "good,bad", cwd=tmp_path).stdout
    model = treegen.load(tmp_path / "model.json")
    assert not model.monitor(rows).drifted
    assert model.monitor(rows.assign(age=rows.age + 30)).drifted


@pytest.mark.parametrize(("build_estimator", "with_data"), [(make_xgboost, False), (make_lightgbm, True)])
def test_bool_column_is_boolean_feature(build_estimator, with_data, tmp_path):
    rows = pd.DataFrame({"owner": [True, False] * 50})
    estimator = build_estimator("two").fit(rows, [1, 0] * 50)
    model = treegen.from_sklearn(estimator, data=rows if with_data else None)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert model.features == {"owner": "boolean"}
    assert model.predict(tmp_path / "rows.csv").tolist() == [1, 0] * 50
    assert_verified(model.verify(data=tmp_path / "rows.csv"))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_integer_categories_of_any_width_are_imported(dtype):
    rows = pd.DataFrame({"month": pd.Series([1, 7, 120] * 40, dtype=dtype).astype("category")})
    estimator = make_xgboost("two").fit(rows, [0, 1, 0] * 40)
    assert_same_probabilities(treegen.from_xgboost(estimator, data=rows), estimator, rows)


@pytest.mark.parametrize(
    ("build_estimator", "objective"), [(make_xgboost, "reg:logistic"), (make_lightgbm, "cross_entropy")]
)
def test_logistic_regressor_gives_rate_as_probability(build_estimator, objective):
    rows, _ = generate_applicants()
    estimator = build_estimator("number", objective=objective).fit(rows, rows.age / 100)
    model = treegen.from_sklearn(estimator, data=rows)
    np.testing.assert_allclose(model.predict_proba(rows)[:, 1], estimator.predict(rows), atol=1e-5)


def test_lightgbm_2_text_is_imported(tmp_path):
    rows, labels = generate_applicants()
    estimator = make_lightgbm("two").fit(rows, labels)
    lines = estimator.booster_.model_to_string().replace("feature_importances:", "feature importances:").splitlines()
    old_lines = [line for line in lines if not line.startswith(("version=", "tree_sizes=", "end of trees"))]
    (tmp_path / "model.txt").write_text("\n".join(old_lines) + "\n")
    assert_same_probabilities(treegen.from_lightgbm(tmp_path / "model.txt"), estimator, rows)


@pytest.mark.parametrize("prefix", [b"binf", b""])
def test_xgboost_binary_format_is_named(prefix, tmp_path):
    (tmp_path / "old.model").write_bytes(prefix + bytes(136) + b"\x06" + bytes(7) + b"gbtree")
    with pytest.raises(UnsupportedModelError, match=r"binary format.*save_model"):
        treegen.from_xgboost(tmp_path / "old.model")
