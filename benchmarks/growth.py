"""Scaling: every job on a small input and on one ten times larger, through the Python API and the CLI."""

import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import treegen
from benchmarks.defaults import write_csv
from benchmarks.measure import UNPRUNED_CART, format_duration, make_table, measure_time, run_python

ROW_COUNTS = 10_000, 100_000
LEAF_COUNTS = 100, 1_000
TREE_COUNTS = 50, 500
POLICY = """predict decision
use model "card.json"
if x2 is above 4 then decline because "R01"
if the probability is below 0.3 then approve
otherwise refer
"""


class BenchmarkJob(NamedTuple):
    name: str
    api_call: Callable[[], object]
    command: str  # CLI arguments. Paths are relative to the temporary directory.


def make_mixed_table(n_rows):
    """Return a table with ten numeric columns, one of them with missing values, and two categorical columns."""
    frame = make_table(n_rows, 10)
    rng = np.random.default_rng(0)
    frame["x0"] = frame["x0"].mask(rng.random(n_rows) < 0.1)
    frame["shop"] = np.char.add("shop ", (frame["x1"] * 8 + rng.normal(size=n_rows)).astype(int).astype(str))
    frame["region"] = rng.choice(["north", "south", "east", "west"], n_rows)
    return frame.round(6)


def iter_row_jobs(directory, n_rows):
    frame = make_mixed_table(n_rows)
    write_csv(frame, directory / "rows.csv")
    card = treegen.train(frame, "y", algorithm="scorecard")
    card.save(directory / "card.json")
    (directory / "bands.policy").write_text(POLICY)
    policy = treegen.compile(directory / "bands.policy")
    policy.save(directory / "policy.json")
    for option, value in (
        ("algorithm", "auto"),
        ("algorithm", "rules"),
        ("algorithm", "scorecard"),
        ("criterion", "poisson"),
    ):
        command = f"train rows.csv -t y -o new.json --{option} {value}"
        yield BenchmarkJob(f"`train`, {value}", partial(treegen.train, frame, "y", **{option: value}), command)
    predict_command = "predict policy.json rows.csv --reasons 3 -o scored.csv"
    yield BenchmarkJob("`predict --reasons`", partial(policy.predict_reasons, frame), predict_command)
    yield BenchmarkJob("`bins`", partial(card.bins, frame), "bins card.json --data rows.csv")
    yield BenchmarkJob("`refresh`", partial(policy.refresh, frame), "refresh policy.json rows.csv -o new.json")
    monitor_command = "monitor policy.json rows.csv --by region"
    yield BenchmarkJob("`monitor --by`", partial(policy.monitor, frame, by="region"), monitor_command)
    build_command = "build policy.json --data rows.csv -o out"
    yield BenchmarkJob("`build --data`", partial(treegen.build, policy, rows=frame), build_command)


def iter_leaf_jobs(directory, n_leaves):
    model = treegen.train(make_mixed_table(100_000), "y", **UNPRUNED_CART, max_leaves=n_leaves)
    model.save(model_path := directory / "tree.json")
    (policy_path := directory / "tree.policy").write_text(model.emit("policy"))
    for backend in ("sql", "java", "excel"):
        yield make_emit_job(model_path, backend)
    yield BenchmarkJob("`compile`", partial(treegen.compile, policy_path), "compile tree.policy -o new.json")
    yield BenchmarkJob("`report`", lambda: treegen.load(model_path).report(), "report tree.json -o r.html")
    yield BenchmarkJob("`verify`", model.verify, "verify tree.json")


def iter_tree_jobs(directory, n_trees):
    import catboost

    frame = make_table(20_000)
    estimator = catboost.CatBoostClassifier(n_estimators=n_trees, verbose=0, allow_writing_files=False)
    estimator.fit(frame.drop(columns="y"), frame["y"]).save_model(directory / "boosted.cbm")
    model = treegen.from_catboost(estimator)
    model.save(directory / "ensemble.json")
    yield BenchmarkJob("`import`", partial(treegen.from_catboost, estimator), "import boosted.cbm -t y -o new.json")
    yield BenchmarkJob("`verify`", model.verify, "verify ensemble.json")


def make_emit_job(model_path, backend):
    dialect = "duckdb" if backend == "sql" else None
    command = f"emit {model_path.name} --to {backend} -o {'a.xlsx' if backend == 'excel' else 'a.txt'}" + (
        f" --dialect {dialect}" if dialect else ""
    )
    # Reload the model on each run, so that no cached result is reused.
    return BenchmarkJob(
        f"`emit --to {backend}`", lambda: treegen.load(model_path).emit(backend, dialect=dialect), command
    )


def _measure_jobs(iter_jobs, size):
    """Return the (API, CLI) times in seconds, by job name."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        return {
            job.name: (
                measure_time(job.api_call, time_budget=1)[0],
                measure_time(partial(run_python, "-m", "treegen", *job.command.split()), time_budget=1)[0],
            )
            for job in iter_jobs(Path(directory), size)
        }


def run_suite():
    for iter_jobs, sizes, unit in (
        (iter_row_jobs, ROW_COUNTS, "rows"),
        (iter_leaf_jobs, LEAF_COUNTS, "leaves"),
        (iter_tree_jobs, TREE_COUNTS, "trees"),
    ):
        small, large = (_measure_jobs(iter_jobs, size) for size in sizes)
        for name in small:
            yield {
                f"{sizes[0]:,} → {sizes[1]:,} {unit}": name,
                "Python": f"{format_duration(small[name][0])} → {format_duration(large[name][0])}",
                "command": f"{format_duration(small[name][1])} → {format_duration(large[name][1])}",
            }
