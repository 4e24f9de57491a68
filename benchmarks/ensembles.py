"""Imported models, compared with the libraries that trained them.

    python -m benchmarks.ensembles [PART]...

The parts are predict, which is the default, and large.
"""

import sys
import time
from contextlib import ExitStack
from functools import cache

import numpy as np

import treegen
from benchmarks.measure import format_comparison, format_duration, make_table, measure_time
from tests import servers
from treegen.jit.threads import get_thread_count

TREE_COUNTS = {"LightGBM": 100, "XGBoost": 100, "CatBoost": 1_000, "RandomForest": 100}  # Their defaults.


@cache
def get_test_rows(n_rows):
    """Return the features of the last `n_rows` rows, which are held out from training."""
    return _get_table().drop(columns="y").tail(n_rows).reset_index(drop=True)


@cache
def _get_table():
    return make_table(110_000)


@cache
def fit_and_import(library, n_trees, **parameters):
    """Return the estimator and its imported model. It uses treegen's thread count; slow learners get fewer rows."""
    import catboost
    import lightgbm
    import xgboost
    from sklearn import ensemble

    n_threads = get_thread_count()
    estimator, n_rows = {
        "LightGBM": (lightgbm.LGBMClassifier(n_estimators=n_trees, n_jobs=n_threads, verbose=-1), 10_000),
        "XGBoost": (xgboost.XGBClassifier(n_estimators=n_trees, n_jobs=n_threads), 10_000),
        "CatBoost": (catboost.CatBoostClassifier(n_estimators=n_trees, verbose=0, allow_writing_files=False), 10_000),
        "RandomForest": (ensemble.RandomForestClassifier(n_trees, n_jobs=n_threads), 4_000),
    }[library]
    train_frame = _get_table().head(n_rows)
    estimator.set_params(random_state=0, **parameters).fit(train_frame.drop(columns="y"), train_frame["y"])
    return estimator, (treegen.from_catboost if library == "CatBoost" else treegen.from_sklearn)(estimator)


def compare_prediction():
    frame = get_test_rows(100_000)
    for library, n_trees in TREE_COUNTS.items():
        yield from _compare_library_prediction(frame, library, n_trees)


def _compare_library_prediction(frame, library, n_trees):
    estimator, model = fit_and_import(library, n_trees)
    model.predict(frame)
    treegen_time, predictions = measure_time(lambda: model.predict(frame))
    peer_time, expected = measure_time(lambda: estimator.predict(frame))
    assert np.mean(predictions == expected) > 0.9999  # XGBoost's float32 rounding can flip the sign of a score.
    yield format_comparison(f"{n_trees:,} trees, 100,000 rows", treegen_time, library, peer_time)

    # Use each peer's fastest single-row API.
    if library == "LightGBM":
        peer_inputs = frame.head(200).to_numpy()[:, None].copy()
        predict_one = estimator.booster_.predict
    elif library == "XGBoost":
        peer_inputs = frame.head(200).to_numpy()[:, None].copy()
        predict_one = estimator.get_booster().inplace_predict
    elif library == "CatBoost":
        peer_inputs = frame.head(200).to_numpy().tolist()
        predict_one = estimator.predict
    else:
        peer_inputs = [frame.iloc[[row]] for row in range(10)]
        predict_one = estimator.predict
    records = frame.head(200).to_dict("records")
    treegen_time = measure_time(lambda: [model.predict(record) for record in records])[0] / len(records)
    peer_time = measure_time(lambda: [predict_one(peer_input) for peer_input in peer_inputs])[0] / len(peer_inputs)
    yield format_comparison(f"{n_trees:,} trees, one record", treegen_time, library, peer_time)


def measure_large_verification():
    """Yield the time to emit, compile and verify 500 trees of depth 8, for each backend."""
    model = fit_and_import("XGBoost", 500, max_depth=8, learning_rate=0.02, min_child_weight=0)[1]
    with ExitStack() as stack:
        options_by_backend = {backend: {"to": backend} for backend in ("python", "c", "java")}
        options_by_backend |= {dialect: {"dialect": dialect} for dialect in ("sqlite", "duckdb")}
        if servers.find_executable("initdb"):
            options_by_backend["postgres"] = {"db": stack.enter_context(servers.run_postgres())}
        for name, options in options_by_backend.items():
            start = time.perf_counter()
            try:
                (check,) = model.verify(**options)
                outcome = f"{check.status}: {check.probes:,} probes, {check.leaves_reached:,} leaves"
                outcome += "".join(f". {detail[:200]}" for detail in check.details[:1])
            except treegen.TreegenError as error:
                outcome = f"refused: {error}"
            label = f"verify {model.n_leaves:,} leaves in {name}"
            yield {"work": label, "treegen": format_duration(time.perf_counter() - start), "peer": outcome}


PARTS = {"predict": compare_prediction, "large": measure_large_verification}


def run_suite(parts=("predict",)):
    for name in parts:
        yield from PARTS[name]()


if __name__ == "__main__":
    for row in run_suite(sys.argv[1:] or ["predict"]):
        print(" | ".join(row.values()), flush=True)
