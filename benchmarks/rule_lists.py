"""Learned rule lists compared with the default tree and with Weka's JRip and PART.

python -m benchmarks.rule_lists [speed] [tuned] [precision] [untouched]
"""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import treegen
from benchmarks.accuracy import BUSINESS_DATASETS, SEEDS, evaluate_model, load_rdataset, split_folds
from benchmarks.measure import format_comparison, make_table, measure_time
from benchmarks.training import WEKA_JAR, format_arff
from tests.support import REFERENCE_DATA_DIR, read_csv

MIN_PRECISION = 0.8
# No default was tuned on these datasets. Replace any that is ever used for tuning.
HOLDOUT_DATASETS = [
    ("ISLR", "Caravan", "Purchase"),
    ("AER", "CreditCard", "card", "share", "expenditure"),
    ("AER", "SwissLabor", "participation"),
    ("AER", "HealthInsurance", "insurance"),
    ("DAAG", "spam7", "yesno"),
]
# Prints the training time and the model, and then the first class's probability for each row from the given index on.
WEKA_HARNESS = """
public class Harness {
    public static void main(String[] arguments) throws Exception {
        var rows = new weka.core.Instances(new java.io.FileReader("rows.arff"));
        rows.setClassIndex(rows.numAttributes() - 1);
        int trainingCount = Integer.parseInt(arguments[1]);
        var training = new weka.core.Instances(rows, 0, trainingCount);
        weka.classifiers.Classifier.forName(arguments[0], null).buildClassifier(new weka.core.Instances(rows, 0, 500));
        var model = weka.classifiers.Classifier.forName(arguments[0], null);
        long start = System.nanoTime();
        model.buildClassifier(training);
        System.out.println((System.nanoTime() - start) / 1e9 + "@@" + model + "@@");
        for (int index = trainingCount; index < rows.numInstances(); index++) {
            System.out.println(model.distributionForInstance(rows.instance(index))[0]);
        }
    }
}
"""


def run_weka(name, train, test):
    """Return the training time, the number of conditions, and the first class's probability for each row of `test`."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "rows.arff").write_text(format_arff(pd.concat([train, test])))
        Path(directory, "Harness.java").write_text(WEKA_HARNESS)
        command = ["java", "-cp", WEKA_JAR, "Harness.java", f"weka.classifiers.rules.{name}", str(len(train))]
        output = subprocess.run(command, cwd=directory, capture_output=True, check=True, text=True).stdout
    seconds, text, probabilities = output.split("@@")
    n_conditions = text.count(" AND") + text.count(": ") - 2 if name == "PART" else text.count("(column")
    return float(seconds), n_conditions, np.array(probabilities.split(), float)


def cross_validate(frame, seeds, **options):
    """Return the mean accuracy, AUC and number of printed conditions."""
    results = []
    for seed in seeds:
        for train, test in split_folds(frame):
            model = treegen.train(train, frame.columns[-1], task="classification", seed=seed, **options)
            result = evaluate_model(model, model.classes, test, test.iloc[:, -1], "classification", model.n_rules)
            results.append([result.score, result.auc, sum(len(rule.conditions) for rule in model.rules())])
    return np.mean(results, axis=0)


def cross_validate_weka(frame, name):
    results = []
    for train, test in split_folds(frame):
        _, n_conditions, probability = run_weka(name, train, test)
        is_first_class = test.iloc[:, -1] == min(frame.iloc[:, -1])
        accuracy = np.mean((probability >= 0.5) == is_first_class)
        results.append([accuracy, roc_auc_score(is_first_class, probability), n_conditions])
    return np.mean(results, axis=0)


def format_row(label, learner, results):
    accuracy, auc, n_conditions = np.transpose(results)
    return {
        "tables": label,
        "learner": learner,
        "accuracy": f"{accuracy.mean():.4f}",
        "AUC": f"{auc.mean():.4f}".replace("nan", ""),
        "conditions": f"{np.exp(np.log(np.maximum(n_conditions, 1)).mean()):.1f}",
    }


def evaluate_tuning_datasets():
    groups = {"business": [load_rdataset(*source) for source in BUSINESS_DATASETS["classification"]]}
    if REFERENCE_DATA_DIR.is_dir():
        names = read_csv(REFERENCE_DATA_DIR / "reference.csv").query("task == 'classification'")["dataset"].unique()
        groups["reference"] = [read_csv(REFERENCE_DATA_DIR / f"{name}.csv") for name in names]
    for group, frames in groups.items():
        for algorithm in ("rules", "auto"):
            results = [cross_validate(frame, SEEDS, algorithm=algorithm) for frame in frames]
            yield format_row(f"{len(frames)} {group}", f"`{algorithm}`", results)


def evaluate_holdout_datasets():
    frames = [load_rdataset(*source) for source in HOLDOUT_DATASETS]
    label = f"{len(frames)} untouched"
    for algorithm in ("rules", "auto"):
        yield format_row(label, f"`{algorithm}`", [cross_validate(frame, [0], algorithm=algorithm) for frame in frames])
    for name in ("JRip", "PART"):
        yield format_row(label, name, [cross_validate_weka(frame, name) for frame in frames])


def evaluate_precision():
    for source in BUSINESS_DATASETS["classification"]:
        frame = load_rdataset(*source)
        target = frame.columns[-1]
        folds = []
        for seed in SEEDS:
            for train, test in split_folds(frame):
                model = treegen.train(train, target, algorithm="rules", min_precision=MIN_PRECISION, seed=seed)
                tree = treegen.train(train, target, seed=seed, event=model.event)
                probability = tree.predict_proba(test)[:, tree.classes.index(model.event)]
                folds.append([test[target] == model.event, model.predict(test) == model.event, probability])
        is_event, is_flagged, probability = np.concatenate(folds, axis=1)
        selections = [probability >= cutoff for cutoff in np.unique(probability)]
        best = max((is_event[rows].sum() for rows in selections if is_event[rows].mean() >= MIN_PRECISION), default=0)
        if is_flagged.sum() < 100 * len(SEEDS):
            continue
        yield {
            f"`--min-precision {MIN_PRECISION}`": source[1],
            "precision": f"{is_event @ is_flagged / is_flagged.sum():.3f}",
            "recall": f"{is_event @ is_flagged / is_event.sum():.3f}",
            "tree's recall": f"{is_event[probability >= MIN_PRECISION].sum() / is_event.sum():.3f}",
            "in hindsight": f"{best / is_event.sum():.3f}",
        }


def measure_training_speed():
    frames = {"30,000 × 20": make_table(30_000)}
    if REFERENCE_DATA_DIR.is_dir():
        frames["adult"] = read_csv(REFERENCE_DATA_DIR / "adult.csv")
    for label, frame in frames.items():
        seconds, _ = measure_time(lambda frame=frame: treegen.train(frame, frame.columns[-1], algorithm="rules"))
        yield format_comparison(label, seconds, "JRip, warm", run_weka("JRip", frame, frame[:0])[0])


PARTS = {
    "speed": measure_training_speed,
    "tuned": evaluate_tuning_datasets,
    "untouched": evaluate_holdout_datasets,
    "precision": evaluate_precision,
}


def run_suite(parts=PARTS):
    for part in parts:
        yield from PARTS[part]()


if __name__ == "__main__":
    logging.getLogger("treegen").setLevel(logging.ERROR)
    for row in run_suite(sys.argv[1:] or PARTS):
        print(row, flush=True)
