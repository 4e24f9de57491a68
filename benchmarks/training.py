"""Training on 200,000 × 20, and C4.5 on a real table."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import treegen
from benchmarks.measure import UNPRUNED_CART, compute_score, format_comparison, make_table, measure_time
from tests.support import REFERENCE_DATA_DIR, read_csv

WEKA_JAR = Path("/usr/share/java/weka.jar")
J48_HARNESS = """
public class Harness {
    public static void main(String[] files) throws Exception {
        var rows = new weka.core.Instances(new java.io.FileReader(files[0]));
        rows.setClassIndex(rows.numAttributes() - 1);
        for (int run = 0; run < 4; run++) {
            long start = System.nanoTime();
            new weka.classifiers.trees.J48().buildClassifier(rows);
            System.out.println((System.nanoTime() - start) / 1e9);
        }
    }
}
"""


def compare_with_sklearn(label, frame, *, encoded=None, criterion="gini", depth=None, weight=None, tolerance=0.001):
    """Return the result row and scikit-learn's time, and assert that the training scores agree within `tolerance`.

    If `encoded` is set, scikit-learn is trained on it instead of `frame`.
    """
    task = "regression" if criterion == "squared-error" else "classification"
    options = UNPRUNED_CART | {"criterion": criterion, "max_depth": depth, "weight": weight, "task": task}
    treegen_time, model = measure_time(lambda: treegen.train(frame, "y", **options))
    x = (frame if encoded is None else encoded).drop(columns="y")
    peer = DecisionTreeRegressor() if task == "regression" else DecisionTreeClassifier(criterion=criterion)
    peer_time, _ = measure_time(lambda: peer.set_params(max_depth=depth).fit(x, frame["y"], sample_weight=weight))
    assert abs(compute_score(model.predict(frame), frame["y"], task) - peer.score(x, frame["y"])) <= tolerance, label
    return format_comparison(label, treegen_time, "scikit-learn", peer_time), peer_time


def run_suite():
    frame = make_table(200_000)
    treegen.train(frame[:1000], "y", algorithm="c45")
    sklearn_times = {}
    for criterion, depth in (("gini", None), ("entropy", 8)):
        label = f"{criterion}, {f'depth {depth}' if depth else 'unlimited'}"
        row, sklearn_times[criterion, depth] = compare_with_sklearn(label, frame, criterion=criterion, depth=depth)
        yield row
    weight = np.random.default_rng(0).uniform(0.5, 2, len(frame))
    yield compare_with_sklearn("weighted, entropy, depth 8", frame, criterion="entropy", depth=8, weight=weight)[0]
    yield compare_with_sklearn("regression", make_table(200_000, n_classes=0), criterion="squared-error", depth=None)[0]
    yield format_comparison(
        "the default tree",
        measure_time(lambda: treegen.train(frame, "y"))[0],
        "scikit-learn",
        sklearn_times["gini", None],
    )
    yield from compare_with_boosters(frame)
    if WEKA_JAR.exists() and shutil.which("java") and REFERENCE_DATA_DIR.is_dir():
        yield compare_with_j48(read_csv(REFERENCE_DATA_DIR / "adult.csv"))


def compare_with_boosters(frame):
    import lightgbm
    import xgboost
    import ydf

    treegen_time, model = measure_time(lambda: treegen.train(frame, "y", **UNPRUNED_CART, max_depth=8))
    x = frame.drop(columns="y")
    y = frame["y"]
    shared_parameters = {"max_depth": 8, "learning_rate": 1}
    lightgbm_parameters = shared_parameters | {
        "objective": "binary",
        "num_leaves": 256,
        "num_threads": 2,
        "verbose": -1,
    }
    peers = {
        "LightGBM": (
            lambda: lightgbm.train(lightgbm_parameters, lightgbm.Dataset(x, y), 1),
            lambda peer_model: peer_model.predict(x),
        ),
        "XGBoost": (
            lambda: xgboost.train(
                shared_parameters | {"objective": "binary:logistic", "nthread": 2}, xgboost.QuantileDMatrix(x, y), 1
            ),
            lambda peer_model: peer_model.inplace_predict(x),
        ),
        "YDF's CART": (
            lambda: ydf.CartLearner("y", max_depth=9, min_examples=1, validation_ratio=0.0, num_threads=2).train(
                frame, verbose=0
            ),
            lambda peer_model: peer_model.predict(x),
        ),
    }
    for name, (fit, predict) in peers.items():
        peer_time, peer_model = measure_time(fit)
        assert abs(np.mean((predict(peer_model) > 0.5) == y) - np.mean(model.predict(frame) == y)) < 0.02, name
        yield format_comparison("gini, depth 8", treegen_time, name, peer_time)


def format_arff(frame):
    """Return `frame` in Weka's format. The last column is the class, and each category becomes its sorted index."""
    lines = ["@relation rows"]
    columns = {}
    for index, (name, column) in enumerate(frame.items()):
        arff_type = "numeric"
        if column.dtype.kind not in "if" or name == frame.columns[-1]:
            codes = {category: code for code, category in enumerate(sorted(column.dropna().unique()))}
            column = column.map(codes).astype("Int64")
            arff_type = "{" + ",".join(map(str, codes.values())) + "}"
        lines.append(f"@attribute column{index} {arff_type}")
        columns[name] = column
    return "\n".join([*lines, "@data", pd.DataFrame(columns).to_csv(header=False, index=False, na_rep="?")])


def compare_with_j48(adult):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "a.arff").write_text(format_arff(adult))
        Path(directory, "Harness.java").write_text(J48_HARNESS)
        process = subprocess.run(
            ["java", "-cp", WEKA_JAR, "Harness.java", "a.arff"], cwd=directory, capture_output=True, check=True
        )
    treegen_time, model = measure_time(lambda: treegen.train(adult, "income", algorithm="c45"))
    assert np.mean(model.predict(adult) == adult["income"]) > 0.87
    return format_comparison("`c45` on adult", treegen_time, "J48, warm", min(map(float, process.stdout.split())))
