"""Model files, the import command, validation against the library, and unsupported models."""

import importlib.util
import json
import pickle
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.importers import estimators
from tests.importers.estimators import assert_same_outputs, fit_estimator, make_boundary_rows, make_training_data
from tests.support import run_cli
from treegen import TreegenError, limits
from treegen.errors import DataError, LimitError, OptionError, UnsupportedModelError
from treegen.importers import conversion

LIBRARY_BY_FILE_NAME = {"model.txt": "lightgbm", "model.json": "xgboost", "model.ubj": "xgboost"}


def save_model(estimator, path):
    getattr(estimator, "booster_", estimator).save_model(path)
    return path


@pytest.mark.parametrize("name", LIBRARY_BY_FILE_NAME)
def test_file_import_equals_object_import_with_or_without_library(name, tmp_path, monkeypatch):
    estimator, _ = fit_estimator(LIBRARY_BY_FILE_NAME[name])
    path = save_model(estimator, tmp_path / name)
    import_model = getattr(treegen, f"from_{LIBRARY_BY_FILE_NAME[name]}")
    assert import_model(path) == import_model(estimator)
    assert import_model(path).checks[0].probes
    with pytest.raises(TreegenError, match="treegen import"):
        treegen.load(path)
    expected = import_model(estimator)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert (import_model(path), import_model(path).checks) == (expected, [])
    assert "not checked" in import_model(path).notes[0]


def test_import_command_sets_target_and_classes(tmp_path):
    estimator, x = fit_estimator("lightgbm")
    x.to_csv(tmp_path / "rows.csv", index=False)
    path = save_model(estimator, tmp_path / "model.txt")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    result = run_cli(
        "import", path, "-o", "m", "-t", "churn", "--classes", "no,yes", "--data", "rows.csv", cwd=tmp_path
    )
    assert (result.returncode, "and 400 rows" in result.stdout) == (0, True), result.stderr
    model = treegen.load(tmp_path / "m")
    assert model.target == "churn"
    assert ((model.predict(x) == "yes") == estimator.predict(x)).all()


@pytest.mark.parametrize("name", LIBRARY_BY_FILE_NAME)
def test_corrupt_file_raises_descriptive_error(name, tmp_path):
    path = save_model(fit_estimator(LIBRARY_BY_FILE_NAME[name])[0], tmp_path / name)
    content = path.read_bytes()
    variants = [content[:length] for length in range(0, len(content) // 2, 199)]
    variants += [content.replace(b"left_child", b"left_chalk"), content.replace(b"right_child=", b"right_child=0 ")]
    for prefix in (b'"categories":[', b'"sorted_idx":[', b'"parents":[2147483647,'):  # These would crash XGBoost.
        variants.append(re.sub(re.escape(prefix) + rb"[0-9]+", prefix + b"-50", content))
    for variant in set(variants) - {content}:
        path.write_bytes(variant)
        with pytest.raises(TreegenError, match=r"damaged|neither"):
            treegen.from_lightgbm(path)


def test_pickle_is_rejected(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(fit_estimator("forest")[0]))
    with pytest.raises(UnsupportedModelError, match="pickle"):
        treegen.from_xgboost(tmp_path / "model")


@pytest.mark.filterwarnings("ignore:.*eval_set")
def test_early_stopping_keeps_trees_up_to_best_iteration(tmp_path):
    (x, targets) = make_training_data()
    (eval_x, eval_targets) = make_training_data(100, 1)
    fit_options = {"eval_set": [(eval_x, eval_targets["three"])]}
    settings = {"n_estimators": 40, "learning_rate": 0.9, "early_stopping_rounds": 3}
    for name, estimator in [
        ("m.txt", estimators.make_lightgbm("three", **settings).fit(x, targets["three"], **fit_options)),
        ("m.json", estimators.make_xgboost("three", **settings).fit(x, targets["three"], **fit_options, verbose=False)),
    ]:
        model = treegen.from_sklearn(estimator)
        assert model.n_trees < 100
        assert_same_outputs(estimator, model, x)
        assert treegen.from_xgboost(save_model(estimator, tmp_path / name)) == model
    assert treegen.from_xgboost(estimator.get_booster()).n_trees == model.n_trees + 9  # As in Booster.predict.


@pytest.mark.parametrize(
    "make_estimator", [estimators.make_lightgbm, estimators.make_xgboost, estimators.make_random_forest]
)
@pytest.mark.parametrize("as_array", [False, True])
def test_unnamed_columns_are_imported(make_estimator, as_array):
    x, targets = make_training_data()
    rows = x[["amount", "count", "rate"]].to_numpy()
    rows = rows if as_array else pd.DataFrame(rows)
    estimator = make_estimator("two").fit(rows, targets["two"])
    assert_same_outputs(estimator, treegen.from_sklearn(estimator, data=rows), rows)


def test_lightgbm_import_handles_coded_and_ordered_categories_and_spaces_in_names():
    x, targets = make_training_data()
    coded = x.assign(city=x["city"].cat.codes * 3)
    estimator = estimators.make_lightgbm("two").fit(coded, targets["two"], categorical_feature=["city", "shop"])
    assert_same_outputs(estimator, treegen.from_lightgbm(estimator), coded)

    ordered = x.assign(city=x["city"].cat.as_ordered(), flag=x["rate"] > 0.5)[["flag", "city", "shop", "amount"]]
    ordered = ordered.rename(columns={"amount": "the amount"})
    estimator = estimators.make_lightgbm("two").fit(ordered, targets["two"])
    with pytest.raises(DataError, match="ambiguous"):  # The category list could also belong to `flag`.
        treegen.from_lightgbm(estimator)
    model = treegen.from_lightgbm(estimator, data=ordered)
    assert {"city", "the amount"} <= set(model.inputs)
    assert_same_outputs(estimator, model, make_boundary_rows(model, ordered))


def test_xgboost_truncated_category_names_are_restored_from_data():
    x, targets = make_training_data()
    x = x.assign(city=x["city"].cat.rename_categories({"city w": "Zürich", "city e": "北京"}))
    estimator = estimators.make_xgboost("two").fit(x, targets["two"])
    if b"utf8_bytes" in estimator.get_booster().save_raw("json"):  # From version 3.5 on, the names are not truncated.
        assert_same_outputs(estimator, treegen.from_xgboost(estimator), x)
    else:
        with pytest.raises(DataError, match="ASCII"):
            treegen.from_xgboost(estimator)
    assert_same_outputs(estimator, treegen.from_xgboost(estimator, data=x), x)


def test_older_xgboost_file_takes_category_names_from_data(tmp_path):
    estimator, x = fit_estimator("xgboost")
    document = json.loads(estimator.get_booster().save_raw("json"))
    del document["learner"]["gradient_booster"]["model"]["cats"]
    (tmp_path / "m.json").write_text(json.dumps(document))
    with pytest.raises(DataError, match="not their names"):
        treegen.from_xgboost(tmp_path / "m.json", data=x.astype({"city": object}))
    assert treegen.from_xgboost(tmp_path / "m.json", data=x) == treegen.from_xgboost(estimator)


def compute_squared_error_gradients(labels, predictions):
    return predictions - labels, np.ones(len(labels))


@pytest.mark.parametrize(
    ("make_estimator", "task", "settings", "message"),
    [
        (estimators.make_lightgbm, "number", {"linear_tree": True}, "linear leaves"),
        (estimators.make_lightgbm, "number", {"reg_sqrt": True}, "reg_sqrt"),
        (estimators.make_lightgbm, "number", {"objective": compute_squared_error_gradients}, "custom"),
        (estimators.make_lightgbm, "three", {"objective": "multiclassova"}, "multiclassova"),
        (estimators.make_xgboost, "number", {"objective": compute_squared_error_gradients}, "custom"),
        (estimators.make_xgboost, "number", {"booster": "gblinear", "max_depth": None}, "gblinear"),
        (estimators.make_xgboost, "two", {"objective": "rank:pairwise"}, "rank:pairwise"),
        (estimators.make_xgboost, "three", {"multi_strategy": "multi_output_tree"}, "multi_output_tree"),
    ],
)
def test_unsupported_setting_is_named_in_error(make_estimator, task, settings, message):
    x, targets = make_training_data()
    estimator = make_estimator(task, **settings)
    with pytest.raises(OptionError, match="not fitted"):
        treegen.from_sklearn(estimator)
    with pytest.raises(UnsupportedModelError, match=message):
        treegen.from_sklearn(estimator.fit(x[["count", "rate"]], targets[task]))


def test_zero_as_missing_is_rejected_above_leaf_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LEAVES", 5)
    with pytest.raises(LimitError, match="zero_as_missing"):
        treegen.from_lightgbm(fit_estimator("lightgbm, zero as missing")[0])


@pytest.mark.parametrize("spec_name", ["lightgbm", "xgboost", "forest", "histogram"])
@pytest.mark.parametrize("field", ["threshold", "missing_left", "value"])
def test_validation_detects_incorrect_conversion(spec_name, field, monkeypatch):
    """A slightly wrong converter simulates a change in the library's behavior."""
    mutations = {
        "threshold": lambda v: np.nextafter(v, np.inf),
        "missing_left": np.invert,
        "value": lambda v: v * 1.001,
    }
    convert_tree = conversion.convert_tree
    monkeypatch.setattr(
        conversion,
        "convert_tree",
        lambda tree, schema: convert_tree(replace(tree, **{field: mutations[field](getattr(tree, field))}), schema),
    )
    with pytest.raises(UnsupportedModelError, match="would differ"):
        treegen.from_sklearn(fit_estimator(spec_name)[0])


def test_widened_threshold_is_largest_float64_that_rounds_within_bound():
    bounds = np.random.default_rng(0).normal(size=2000) * 10.0 ** np.linspace(-47, 37, 2000)
    bounds = np.concatenate([bounds, bounds.astype(np.float32), [0, np.finfo(np.float32).max]])
    widened = conversion.widen_float32_thresholds(bounds)
    with np.errstate(over="ignore"):
        assert (widened.astype(np.float32) <= bounds).all()
        assert (np.nextafter(widened, np.inf).astype(np.float32) > bounds).all()
