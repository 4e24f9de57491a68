"""End-to-end CLI commands, including process start-up, and CSV reading."""

import compileall
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import treegen
from benchmarks.accuracy import load_rdataset
from benchmarks.measure import format_comparison, format_duration, make_table, measure_time, run_python
from tests.support import PENGUINS
from treegen.training.trainer import TrainRequest, load_dataset

SKLEARN_TRAIN_SCRIPT = """
import pickle, sys, pandas as pd
from sklearn.tree import DecisionTreeClassifier
frame = pd.read_csv(sys.argv[1])
tree = DecisionTreeClassifier(max_depth=8).fit(frame.drop(columns="y"), frame["y"])
pickle.dump(tree, open(sys.argv[2], "wb"))
"""
M2CGEN_BUILD_SCRIPT = """
import sys, m2cgen, pandas as pd
from sklearn.tree import DecisionTreeClassifier
frame = pd.read_csv(sys.argv[1])
tree = DecisionTreeClassifier().fit(pd.get_dummies(frame.drop(columns="species")), frame["species"])
open(sys.argv[2], "w").write(m2cgen.export_to_python(tree))
"""


def compare_csv_reading(label, path, target):
    treegen_time, (dataset, _, _) = measure_time(lambda: load_dataset(path, TrainRequest.from_keywords(target, {})))
    peer_time, frame = measure_time(lambda: pd.read_csv(path))
    for feature, column in zip(dataset.schema.features, dataset.columns, strict=True):
        expected = frame[feature.name].map(feature.category_codes) if feature.is_categorical else frame[feature.name]
        np.testing.assert_allclose(column, expected.to_numpy(float), rtol=1e-12)
    return format_comparison(label, treegen_time, "`pandas.read_csv`", peer_time)


def run_suite():
    compileall.compile_dir(Path(treegen.__file__).parent, quiet=1)  # pip byte-compiled the peers on installation.
    with tempfile.TemporaryDirectory() as directory:
        csv_path = Path(directory, "rows.csv")
        model_path = Path(directory, "model.json")
        frame = make_table(1_000_000).round(6)
        pyarrow.csv.write_csv(pa.table(frame), csv_path)

        build_arguments = ["-m", "treegen", "build", PENGUINS, "-t", "species", "-o", directory]
        run_python(*build_arguments)
        treegen_time, _ = measure_time(lambda: run_python(*build_arguments), time_budget=8)
        peer_time, _ = measure_time(lambda: run_python("-c", M2CGEN_BUILD_SCRIPT, PENGUINS, model_path), time_budget=8)
        yield format_comparison("`build` on penguins", treegen_time, "scikit-learn and m2cgen", peer_time)

        options = ["--algorithm", "cart", "--prune", "none", "--max-depth", "8"]
        peer_time, _ = measure_time(lambda: run_python("-c", SKLEARN_TRAIN_SCRIPT, csv_path, model_path))
        treegen_time, _ = measure_time(
            lambda: run_python("-m", "treegen", "train", csv_path, "-t", "y", "-o", model_path, *options), time_budget=6
        )
        assert (
            treegen.load(model_path).fingerprint
            == treegen.train(frame, "y", algorithm="cart", prune="none", max_depth=8).fingerprint
        )
        label = "`train`, 1,000,000 × 20, depth 8"
        yield format_comparison(label, treegen_time, "pandas and scikit-learn", peer_time)

        yield compare_csv_reading("Reading that CSV", csv_path, "y")

        header, body = PENGUINS.read_bytes().split(b"\n", 1)

        load_rdataset("modeldata", "wa_churn", "churn").to_csv(csv_path, index=False)
        for command in ("train", "build", "build --algorithm scorecard"):
            arguments = ["-m", "treegen", *command.split(), csv_path, "-t", "churn", "-o", Path(directory, command)]
            run_python(*arguments)
            yield format_command(f"`{command}`, 7,043 × 19", *measure_time(partial(run_python, *arguments), 8))
        first_run = measure_time(lambda: run_python(*build_arguments, NUMBA_CACHE_DIR=f"{directory}/cache"))
        yield format_command("The first `build`, on penguins", *first_run)
        treegen.train(PENGUINS, "species").save(model_path)
        with csv_path.open("wb") as file:
            file.writelines([header + b"\n", *[body] * 29_070])
        run_python("-m", "treegen", "predict", model_path, PENGUINS)
        prediction = measure_time(lambda: run_python("-m", "treegen", "predict", model_path, csv_path))
        yield format_command("`predict`, 10,000,080 penguins", *prediction)


def format_command(label, seconds, peak_bytes):
    return {"command": label, "time": format_duration(seconds), "peak memory": f"{peak_bytes / 1e6:,.0f} MB"}
