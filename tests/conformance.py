"""Small edge-case tables that every backend and every engine is tested on."""

from functools import cache

import numpy as np
import pandas as pd

import treegen
from tests.support import ADVERSARIAL_STRINGS

NAN = np.nan
INF = np.inf
EDGE_CASE_NAMES = [
    "order",
    "class",
    'size "in"',
    "income ($)",
    "prediction",
    "a`b",
    "it's",
    "100%",
    "年龄",
    "back\\slash",
    "t",
]


def _make_one_hot_table(names):
    """Return a table in which each column of `names` identifies one row, so that the tree uses every column."""
    return pd.DataFrame(np.eye(len(names) + 1)[:, :-1], columns=names).assign(
        y=[f"y{i}" for i in range(len(names) + 1)]
    )


def _make_date_table(values):
    return {"x": pd.to_datetime(values, format="ISO8601"), "y": list("abab")}


TABLES = {
    "boundary": {"x": [92, 94], "y": ["a", "b"]},
    "precision": {"x": [16777216, 16777217, 2**53, 2**53 + 2], "y": list("abab")},
    "adjacent doubles": {"x": [0.1, np.nextafter(0.1, 1), 0.459868, 0.45987], "y": list("abab")},
    "extreme numbers": {"x": [-INF, -1e300, 1e-310, 1e-250, 1, 2, INF], "y": list("abababa")},
    "missing with the high side": {"x": [1, 2, 8, 9, NAN, NAN], "y": list("aabbbb")},
    "missing on the low side": {"x": [1, 2, 8, 9, NAN, NAN], "y": list("aabbaa")},
    "only missing matters": {"x": [1, 2, NAN, NAN], "y": list("aabb")},
    "only missing category matters": {"x": ["p", "q", None, None, None], "y": list("aabbb")},
    "unseen category": {"x": ["red", "red", "blue"], "y": list("aab")},
    "adversarial text": {"x": ADVERSARIAL_STRINGS * 2, "y": [f"{text}!" for text in ADVERSARIAL_STRINGS] * 2},
    "edge-case names": _make_one_hot_table(EDGE_CASE_NAMES),
    "numbered columns": pd.DataFrame({0: [0, 0, 1, 1], 1: [0, 1, 0, 1], "y": list("abba")}),
    "integer labels": {"x": [1, 2, 3], "y": [0, 2, 5]},
    "boolean labels": {"x": [1, 2], "y": [True, False]},
    "regression": {"x": range(8), "y": [0.1, 1 / 3, -2.5e-7, 0.459869, 1e22, 5, 0, -7.25]},
    "constant target": {"x": [1, 2], "y": ["a", "a"]},
    "one row": {"x": [1], "y": ["a"]},
    "an empty column": {"x": [NAN, NAN], "z": [1, 2], "y": ["a", "b"]},
    "equal rows with different labels": {"x": [1, 1, 2, 2], "y": list("abbb")},
    "booleans": {"x": [True, False, None, True], "y": list("abca")},
    "numeric categories": {"x": pd.Categorical([1, 2.5, 30, None]), "y": list("abac")},
    "dates": _make_date_table(["1969-12-31", "2024-01-05", "2024-01-06", None]),
    "months": {"x": ["2020-12", "2021-03", "2021-04", None], "y": list("abab")},
    "times of day": {"x": ["00:00", "08:59:59", "09:00", "18:30", None], "y": list("ababa")},
    "durations": {"x": pd.to_timedelta(["0s", "90min", "90min 1s", "2 days", None]), "y": list("ababa")},
    "timestamps": _make_date_table(["2024-01-05 10:00:00", "2024-01-05 10:00:01", "2024-01-05 18:30:00", None]),
}


@cache
def train_on_table(name):
    frame = pd.DataFrame(TABLES[name])
    return treegen.train(frame, "y", algorithm="cart", prune="none"), frame


@cache
def train_deep_tree():
    return treegen.train({"x": np.arange(2000), "y": np.arange(2000) % 2}, "y", algorithm="cart", prune="none")


@cache
def train_wide_tree():
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.normal(size=60_000).round(3) for i in range(4)}
    columns |= {"c": rng.choice(list("abcde"), 60_000), "y": rng.integers(0, 3, 60_000)}
    return treegen.train(columns, "y", algorithm="cart", prune="none", max_leaves=10_000)


@cache
def train_complete_tree():
    """Train a complete tree, which needs the deepest nesting for its size."""
    bits = {f"b{bit}": np.arange(1024) >> bit & 1 for bit in range(10)}
    return treegen.train(bits | {"y": sum(bits.values()) % 2}, "y", algorithm="cart", prune="none")
