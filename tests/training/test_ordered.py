"""Ordered categorical features."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import treegen
from tests.training.tables import fit_model, make_dataset, sample_bernoulli
from treegen.errors import OptionError

GRADES = ["best", "good", "fine", "fair", "poor", "bad", "worst"]


def make_loans():
    """Return loans with no `good` or `bad` grade, in which `y` is False for all five `worst` rows."""
    grade = np.repeat(["best", "fine", "fair", "poor", "worst"], [300, 300, 300, 200, 5])
    return pd.DataFrame(
        {"grade": grade, "y": sample_bernoulli(np.select([grade == "poor", grade == "worst"], [0.8, 0], 0.1))}
    )


def make_pandas_source():
    return make_loans().astype({"grade": pd.CategoricalDtype(GRADES, ordered=True)}), {}


SOURCES = {
    "pandas": make_pandas_source,
    "arrow": lambda: (pa.table(make_pandas_source()[0]), {}),
    "a list": lambda: (make_loans(), {"order": {"grade": GRADES}}),
    "text": lambda: (make_loans(), {"order": {"Grade": ", ".join(GRADES)}}),
}


@pytest.mark.parametrize("algorithm", ["auto", "cart"])
@pytest.mark.parametrize("source", SOURCES)
def test_categories_split_in_order_and_absent_category_follows_neighbors(source, algorithm):
    data, options = SOURCES[source]()
    model = treegen.train(data, "y", algorithm=algorithm, max_leaves=2, **options)
    assert model.predict({"grade": GRADES}).tolist() == [False] * 4 + [True] * 3
    assert model.predict({"grade": "never seen"}) is False
    assert model.verify().ok


@pytest.mark.parametrize("algorithm", ["id3", "c45"])
def test_multiway_split_assigns_absent_category_to_nearest_branch(algorithm):
    model = treegen.train(make_pandas_source()[0], "y", algorithm=algorithm)
    assert model.predict({"grade": ["good", "poor", "bad"]}).tolist() == [False, True, True]


def test_declared_categories_are_all_kept_in_order():
    tree = fit_model(make_pandas_source()[0]).tree
    (feature,) = tree.schema.features
    assert (feature.ordered, feature.categories, tree.n_categories[0]) == (True, tuple(GRADES), len(GRADES))
    assert not make_dataset(make_loans().astype({"grade": "category"})).schema.features[0].ordered


def test_numeric_column_accepts_order():
    frame = pd.DataFrame({"code": [30, 10, 20, np.nan] * 30, "y": [0, 0, 1, 1] * 30})
    model = treegen.train(frame, "y", order={"code": "30,10,20,5"})
    assert model.n_leaves == 2
    assert model.predict({"code": [30, 10, 20, 5, np.nan]}).tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": {"grade": GRADES[:-1]}}, r"leaves out 1 \w+, such as 'worst'"),
        ({"order": {"grade": [*GRADES, "best"]}}, "twice"),
        ({"order": {"grade": 3}}, "must be a list"),
        ({"order": {"grade": "best"}}, "2 or more"),
        ({"order": {"grade": GRADES}, "kind": {"grade": "number"}}, "is for categories"),
    ],
    ids=str,
)
def test_invalid_order_is_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        treegen.train(make_loans(), "y", **options)


def test_pandas_cut_intervals_keep_order():
    x = np.arange(1, 100)
    frame = pd.DataFrame({"band": pd.cut(x, [0, 5, 20, 50, 80, 100]), "y": x > 20})
    model = treegen.train(frame, "y")
    assert model.monotone == {"band": "down"} and model.predict(frame).tolist() == frame["y"].tolist()
