"""Models at the end of a Pipeline are imported over the raw columns."""

import numpy as np
import pytest
from sklearn import preprocessing
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_classif
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder
from sklearn.tree import DecisionTreeClassifier

import treegen
from tests.importers import estimators
from tests.importers.estimators import assert_same_outputs, make_boundary_rows, make_training_data
from tests.support import assert_verified, require_package
from treegen.errors import OptionError, UnsupportedModelError
from treegen.sklearn import TreeClassifier

pytestmark = pytest.mark.filterwarnings("ignore")

CATEGORY_COLUMNS = ["city", "shop"]
NUMERIC_COLUMNS = ["amount", "count", "rate"]
LOG1P = FunctionTransformer(np.log1p)


def make_preprocessor(encoder, *numeric_steps, **settings):
    return make_column_transformer(
        (encoder, CATEGORY_COLUMNS), (make_pipeline(*numeric_steps or [None]), NUMERIC_COLUMNS), **settings
    )


def make_ordinal_encoder():
    return OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2)


PIPELINES = {
    "scalers": lambda: [
        make_preprocessor(make_ordinal_encoder(), preprocessing.RobustScaler(), preprocessing.MinMaxScaler(clip=True)),
        preprocessing.MaxAbsScaler(),
        estimators.make_random_forest("three", max_depth=5),
    ],
    "quantiles": lambda: [
        make_preprocessor(make_ordinal_encoder(), preprocessing.QuantileTransformer(n_quantiles=20)),
        estimators.make_lightgbm("three"),
    ],
    "log1p": lambda: [
        make_preprocessor(make_ordinal_encoder(), LOG1P),
        estimators.make_random_forest("three", max_depth=4),
    ],
    "log1p, one tree": lambda: [
        make_preprocessor(make_ordinal_encoder(), LOG1P),
        DecisionTreeClassifier(max_depth=5, random_state=0),
    ],
    "log1p, then imputed": lambda: [
        make_preprocessor(TargetEncoder(), LOG1P, SimpleImputer(add_indicator=True), preprocessing.StandardScaler()),
        estimators.make_gradient_boosting("three"),
    ],
    "selected": lambda: [
        make_preprocessor(OneHotEncoder(handle_unknown="ignore"), SimpleImputer()),
        SelectKBest(f_classif, k=4),
        estimators.make_extra_trees("three", max_depth=4),
    ],
    "sparse, where XGBoost reads zero as missing": lambda: [
        make_preprocessor(OneHotEncoder(handle_unknown="ignore"), sparse_threshold=1),
        estimators.make_xgboost("three"),
    ],
    "native categories pass through": lambda: [
        make_preprocessor("passthrough", preprocessing.StandardScaler()).set_output(transform="pandas"),
        estimators.make_lightgbm("three"),
    ],
    "codes as native categories": lambda: [
        make_preprocessor(make_ordinal_encoder()),
        estimators.make_hist_boosting("three", categorical_features=[1]),
    ],
    "treegen estimator": lambda: [
        make_preprocessor(OneHotEncoder(handle_unknown="ignore", sparse_output=False), preprocessing.StandardScaler()),
        TreeClassifier(algorithm="cart"),
    ],
    "treegen estimator, on raw categories": lambda: [
        make_preprocessor("passthrough", SimpleImputer()).set_output(transform="pandas"),
        TreeClassifier(algorithm="c45"),
    ],
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.sampled
def test_pipeline_import_matches_on_raw_columns(name, tmp_path):
    x, targets = make_training_data()
    x = x.assign(count=x["count"].replace(-1, -3))  # log1p(-3) is NaN, but log1p(-1) is -inf, which raises.
    pipeline = make_pipeline(*PIPELINES[name]()).fit(
        x, np.array(["a", "b", "c"])[targets["three"]] if "XGB" not in name else targets["three"]
    )
    treegen.from_sklearn(pipeline, data=x).save(tmp_path / "m")
    model = treegen.load(tmp_path / "m")
    assert model.features["city"] == "category"
    rows = make_boundary_rows(model, x)
    rows = rows[(rows[NUMERIC_COLUMNS] != -1).all(axis=1)]
    assert_same_outputs(pipeline, model, rows)
    assert_same_outputs(pipeline, model, x.assign(city=x["city"].cat.rename_categories({"O'Neil": "new"})))
    assert_verified(model.verify(to="python"))
    assert str(model) and str(model.explain(x.iloc[0])) and model.importance


def make_bins(encode, **settings):
    return preprocessing.KBinsDiscretizer(4, encode=encode, quantile_method="linear", **settings)


NUMERIC_STEPS = {
    "ordinal bins": lambda: [SimpleImputer(), make_bins("ordinal")],
    "one-hot bins after a scaler": lambda: [SimpleImputer(), preprocessing.StandardScaler(), make_bins("onehot")],
    "bins, then an encoder": lambda: [SimpleImputer(), make_bins("ordinal"), OneHotEncoder(drop="first")],
    "binarizer": lambda: [SimpleImputer(), preprocessing.Binarizer(threshold=0.3)],
    "yeo-johnson": lambda: [preprocessing.PowerTransformer()],
    "box-cox": lambda: [FunctionTransformer(lambda x: abs(x) + 1), preprocessing.PowerTransformer("box-cox")],
    "sqrt": lambda: [FunctionTransformer(np.sqrt)],
    "decreasing": lambda: [FunctionTransformer(np.negative), preprocessing.StandardScaler()],
    "log1p after a scaler": lambda: [preprocessing.MinMaxScaler(), LOG1P, SimpleImputer()],
    "a number for missing": lambda: [
        SimpleImputer(),
        SimpleImputer(missing_values=0, strategy="constant", fill_value=9),
    ],
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", NUMERIC_STEPS)
@pytest.mark.sampled
def test_numeric_step_moves_thresholds(name, dtype):
    x, targets = make_training_data()
    dtypes = dict.fromkeys(NUMERIC_COLUMNS, dtype)
    x = x.astype(dtypes)
    preprocessor = make_preprocessor(make_ordinal_encoder(), *NUMERIC_STEPS[name](), sparse_threshold=0)
    pipeline = make_pipeline(preprocessor, estimators.make_random_forest("three", max_depth=5))
    model = treegen.from_sklearn(pipeline.fit(x, targets["three"]), data=x)
    rows = make_boundary_rows(model, x).astype(dtypes)
    if name == "log1p after a scaler":
        rows = rows[rows[NUMERIC_COLUMNS].ge(x[NUMERIC_COLUMNS].min()).all(axis=1)]
    assert_same_outputs(pipeline, model, rows)
    assert_verified(model.verify(to="python", data=rows))


@pytest.mark.parametrize(
    "name", ["TargetEncoder", "OrdinalEncoder", "OneHotEncoder", "BinaryEncoder", "CatBoostEncoder", "CountEncoder"]
)
def test_category_encoder_is_lookup(name):
    require_package("category_encoders")
    import category_encoders

    x, targets = make_training_data()
    x = x.astype({"city": object, "shop": int})
    encoder = getattr(category_encoders, name)(cols=CATEGORY_COLUMNS)
    pipeline = make_pipeline(encoder, estimators.make_lightgbm("two")).fit(x, targets["two"])
    model = treegen.from_sklearn(pipeline)
    assert model.features["city"] == "category"
    assert_same_outputs(pipeline, model, make_boundary_rows(model, x))
    assert_same_outputs(pipeline, model, x.replace({"city": {"O'Neil": "new"}, "shop": {7: 8}}))


def test_sampler_is_skipped():
    require_package("imblearn")
    from imblearn import over_sampling, pipeline

    x, targets = make_training_data()
    steps = make_preprocessor(make_ordinal_encoder(), SimpleImputer()), over_sampling.SMOTE(random_state=0)
    fitted = pipeline.make_pipeline(*steps, estimators.make_random_forest("two")).fit(x, targets["two"])
    assert_same_outputs(fitted, treegen.from_sklearn(fitted, data=x), x)


def test_user_function_on_text_requires_data():
    x, targets = make_training_data()
    step = FunctionTransformer(lambda frame: frame.assign(rate=frame["rate"].clip(0.1, 0.9)))
    pipeline = make_pipeline(step, make_preprocessor(make_ordinal_encoder()), estimators.make_random_forest("two"))
    pipeline.fit(x, targets["two"])
    with pytest.raises(OptionError, match="may change the text of 'city'"):
        treegen.from_sklearn(pipeline)
    model = treegen.from_sklearn(pipeline, data=x)
    assert_same_outputs(pipeline, model, make_boundary_rows(model, x))
    assert "assumed to be monotone" in model.notes[0]


def test_encoded_then_dropped_column_is_not_feature():
    x, targets = make_training_data()
    x = x.assign(noise=["a", "b"] * 200)
    encoder = make_pipeline(OneHotEncoder(), SelectKBest(f_classif, k=1))
    pipeline = make_pipeline(
        make_column_transformer((encoder, ["noise", "shop"])), estimators.make_random_forest("two")
    )
    model = treegen.from_sklearn(pipeline.fit(x, targets["two"]))
    assert list(model.features) == ["shop"]
    assert_same_outputs(pipeline, model, x)


def test_grid_search_imports_best_estimator():
    x, targets = make_training_data()
    pipeline = make_pipeline(make_preprocessor(make_ordinal_encoder()), estimators.make_random_forest("two"))
    search = GridSearchCV(pipeline, {"randomforestclassifier__max_depth": [1, 4]}, cv=2).fit(x, targets["two"])
    assert_same_outputs(search, treegen.from_sklearn(search), x)


def test_treegen_estimator_keeps_fingerprint():
    x, targets = make_training_data()
    estimator = TreeClassifier(algorithm="cart").fit(x, targets["two"])
    assert treegen.from_sklearn(estimator).fingerprint == estimator.model_.fingerprint


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([PCA(), estimators.make_random_forest("number")], "step PCA"),
        ([preprocessing.Normalizer(), estimators.make_random_forest("number")], "Normalizer: it combines columns"),
        ([preprocessing.PolynomialFeatures(), estimators.make_random_forest("number")], "step PolynomialFeatures"),
        ([FunctionTransformer(np.sin), estimators.make_random_forest("number")], "of sin: it is neither monotone"),
        ([FunctionTransformer(lambda x: x - x.mean()), estimators.make_random_forest("number")], "of <lambda>"),
        ([LinearRegression()], "a LinearRegression that is linear in 'count'"),
        ([estimators.make_gradient_boosting("number", init=LinearRegression())], "starts from a LinearRegression"),
    ],
)
def test_unsupported_step_is_named_in_error(steps, message):
    x, targets = make_training_data()
    with pytest.raises(UnsupportedModelError, match=message):
        treegen.from_sklearn(make_pipeline(*steps).fit(x[["count", "rate"]], targets["number"]))
