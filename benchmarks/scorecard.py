"""Scorecards compared with LightGBM, EBM and optbinning: held-out score and speed.

python -m benchmarks.scorecard [speed] [wide] [tuned] [untouched] [classic]
"""

import logging
import sys
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd

import treegen
from benchmarks.accuracy import (
    BUSINESS_DATASETS,
    HOLDOUT_DATASETS,
    SEEDS,
    AccuracyResult,
    evaluate_model,
    format_row,
    load_rdataset,
    split_folds,
)
from benchmarks.measure import format_comparison, format_duration, make_table, measure_time
from tests.support import REFERENCE_DATA_DIR, read_csv
from treegen.jit.threads import get_thread_count

HOLDOUT_PEERS = {"classification": ("LightGBM",), "regression": ("LightGBM", "EBM")}
SPEED_DATASETS = ("Wells", "Caravan", "Computers", "HealthInsurance")  # Among the holdout datasets.


def cross_validate_scorecard(frame, task, seeds=SEEDS, **options):
    """Return the mean result over 5 folds and `seeds`. The target is the last column of `frame`."""
    results = []
    for seed in seeds:
        for train, test in split_folds(frame):
            model = treegen.train(train, frame.columns[-1], task=task, algorithm="scorecard", seed=seed, **options)
            results.append(evaluate_model(model, model.classes, test, test.iloc[:, -1], task, model.n_rules))
    return AccuracyResult(*np.mean(results, axis=0))


def create_peer(name, task, n_threads):
    is_regression = task == "regression"
    if name == "EBM":
        from interpret.glassbox import ExplainableBoostingRegressor

        return ExplainableBoostingRegressor(outer_bags=1, interactions=10, n_jobs=n_threads)
    import lightgbm

    estimator_class = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
    return estimator_class(n_estimators=200, num_leaves=15, learning_rate=0.03, n_jobs=n_threads, verbose=-1)


def encode_inputs(frame):
    """Return the columns but the last, with categorical dtypes and plain names."""
    x = frame.iloc[:, :-1]
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude=["number", "bool"]), "category"))
    return x.set_axis([f"x{index}" for index in range(x.shape[1])], axis=1)


def cross_validate_peer(frame, task, name):
    """Return the mean result over 5 folds. EBM gets one-hot encoding and median imputation."""
    x = encode_inputs(frame)
    y = frame.iloc[:, -1]
    results = []
    if task == "classification":
        y = pd.Series(np.unique(y, return_inverse=True)[1], y.index)
    if name != "LightGBM":
        x = pd.get_dummies(x).astype(float)
    for train, test in split_folds(frame):
        imputed = x if name == "LightGBM" else x.fillna(x.loc[train.index].median())
        model = create_peer(name, task, n_threads=1).fit(imputed.loc[train.index], y[train.index].to_numpy())
        results.append(evaluate_model(model, (0, 1), imputed.loc[test.index], y[test.index], task, np.nan))
    return AccuracyResult(*np.mean(results, axis=0))


def evaluate_tuning_datasets():
    for task, sources in BUSINESS_DATASETS.items():
        results = [cross_validate_scorecard(load_rdataset(*source), task) for source in sources]
        yield format_row(f"{len(sources)} business", task, "treegen", results)
        if REFERENCE_DATA_DIR.is_dir():
            names = read_csv(REFERENCE_DATA_DIR / "reference.csv").query("task == @task")["dataset"].unique()
            results = [cross_validate_scorecard(read_csv(REFERENCE_DATA_DIR / f"{name}.csv"), task) for name in names]
            yield format_row(f"{len(names)} reference", task, "treegen", results)


def compare_with_optbinning():
    """Yield the AUC and the number of bins of the classic card, and of optbinning's with its default binning."""
    from optbinning import BinningProcess, Scorecard
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score

    results = {"scorecard, `--max-depth 1`": [], "optbinning's `Scorecard`": []}
    for source in BUSINESS_DATASETS["classification"]:
        frame = load_rdataset(*source)
        *names, target = frame.columns
        categorical = list(frame[names].select_dtypes(exclude="number"))
        x = frame[names].astype(dict.fromkeys(categorical, object))
        y = (frame[target] == min(frame[target])).astype(int)
        for train, test in split_folds(frame):
            model = treegen.train(train, target, algorithm="scorecard", max_depth=1)
            process = BinningProcess(names, categorical_variables=categorical)
            peer = Scorecard(process, LogisticRegression(max_iter=1000)).fit(x.loc[train.index], y[train.index])
            probabilities = model.predict_proba(test)[:, 0], peer.predict_proba(x.loc[test.index])[:, 1]
            bin_counts = len(model.bins()), (peer.table("detailed")["Count"] > 0).sum()
            for rows, probability, n_bins in zip(results.values(), probabilities, bin_counts, strict=True):
                rows.append([roc_auc_score(y[test.index], probability), n_bins])
    for learner, rows in results.items():
        auc, n_bins = np.mean(rows, axis=0)
        yield {"8 business tables": learner, "AUC": f"{auc:.4f}", "bins with rows": f"{n_bins:.1f}"}


def evaluate_holdout_datasets():
    for task, sources in HOLDOUT_DATASETS.items():
        frames = [load_rdataset(*source) for source in sources]
        label = f"{len(frames)} untouched"
        yield format_row(label, task, "treegen", [cross_validate_scorecard(frame, task, (0,)) for frame in frames])
        for name in HOLDOUT_PEERS[task]:
            yield format_row(label, task, name, [cross_validate_peer(frame, task, name) for frame in frames])


def measure_training_speed():
    tables = {
        source[1]: (load_rdataset(*source), task)
        for task, sources in HOLDOUT_DATASETS.items()
        for source in sources
        if source[1] in SPEED_DATASETS
    }
    tables |= {f"Synthetic {n_rows}": (make_table(n_rows), "classification") for n_rows in (2_000, 30_000, 200_000)}
    for name, (frame, task) in tables.items():
        train = partial(treegen.train, frame, frame.columns[-1], task=task, algorithm="scorecard")
        fit_peer = partial(
            create_peer("LightGBM", task, get_thread_count()).fit, encode_inputs(frame), frame.iloc[:, -1]
        )
        train()  # Loads the kernels.
        label = f"{name.split()[0]}, {len(frame):,} × {frame.shape[1] - 1}"
        yield format_comparison(label, measure_time(train)[0], "LightGBM", measure_time(fit_peer)[0])


def measure_wide_tables():
    for n_rows, n_columns in ((1_000, 1_000), (10_000, 100), (100_000, 100)):
        frame = make_table(n_rows, n_columns, n_classes=10)
        start = time.process_time()
        treegen.train(frame, "y", algorithm="scorecard")
        yield {"10 classes": f"{n_rows:,} × {n_columns:,}", "CPU time": format_duration(time.process_time() - start)}


PARTS = {
    "tuned": evaluate_tuning_datasets,
    "untouched": evaluate_holdout_datasets,
    "classic": compare_with_optbinning,
    "speed": measure_training_speed,
    "wide": measure_wide_tables,
}


def run_suite(parts=PARTS):
    for part in parts:
        yield from PARTS[part]()


if __name__ == "__main__":
    logging.getLogger("treegen").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for row in run_suite(sys.argv[1:] or PARTS):
        print(row, flush=True)
