"""Prediction in memory and in generated code. treegen imports scikit-learn's tree, so both use the same model."""

import subprocess
import sys
import tempfile
from pathlib import Path

import m2cgen
from sklearn.tree import DecisionTreeClassifier

import treegen
from benchmarks.measure import format_comparison, make_table, measure_time
from tests.support import load_generated_python
from treegen.model.ensemble import Ensemble

# Wraps m2cgen's `score` so that it takes a record and returns a class label.
M2CGEN_ADAPTER = """
def predict(row):
    scores = score([float("nan") if row[column] is None else float(row[column]) for column in COLUMNS])
    return CLASSES[scores.index(max(scores))]
"""

C_HARNESS = """
#include <stdio.h>
#include <time.h>
#include "predict.h"
#include "peer.c"
static double x[2000][20] = {%(rows)s};
static predict_row records[2000];
static double read_clock(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}
int main(void) {
    for (int i = 0; i < 2000; i++) records[i] = (predict_row){%(fields)s};
    for (int is_peer = 0; is_peer < 2; is_peer++) {
        double best = 1e9, out[2];
        long sum = 0;
        for (int run = 0; run < 300; run++) {
            double start = read_clock();
            if (is_peer) for (int i = 0; i < 2000; i++) { score(x[i], out); sum += out[1] > out[0]; }
            else for (int i = 0; i < 2000; i++) sum += predict(&records[i]);
            double elapsed = read_clock() - start;
            best = elapsed < best ? elapsed : best;
        }
        printf("%%g %%ld\\n", best / 2000, sum);
    }
}
"""

JS_HARNESS = """
import { predict } from "./predict.mjs";
%(peer_source)s
const records = JSON.parse(%(records)r), arrays = records.map(Object.values);
const scorers = [
  () => { let sum = 0; for (const row of records) sum += predict(row); return sum; },
  () => { let sum = 0; for (const row of arrays) { const out = score(row); sum += out[1] > out[0]; } return sum; },
];
for (const scoreAll of scorers) {
  let best = Infinity, sum;
  for (let run = 0; run < 1000; run++) {
    const start = performance.now();
    sum = scoreAll();
    best = Math.min(best, performance.now() - start);
  }
  console.log(best / 1000 / records.length, sum);
}
"""


def run_suite():
    frame = make_table(1_000_000)
    x = frame.drop(columns="y")
    y = frame["y"]
    for name, size_limit in (("depth 8", {"max_depth": 8}), ("10,000 leaves", {"max_leaf_nodes": 10_000})):
        tree = DecisionTreeClassifier(random_state=0, **size_limit).fit(x[:200_000], y[:200_000])
        model = treegen.from_sklearn(tree)
        treegen_time, predictions = measure_time(lambda model=model: model.predict(x))
        peer_time, expected = measure_time(lambda tree=tree: tree.predict(x))
        assert (predictions == expected).all()
        yield format_comparison(f"`predict`, 1,000,000 rows, {name}", treegen_time, "scikit-learn", peer_time)
        yield from compare_small_tree(tree, model, x[-2000:]) if name == "depth 8" else compare_large_tree(tree, model)


def measure_time_per_row(function, rows):
    seconds, predictions = measure_time(lambda: [function(row) for row in rows], time_budget=1, max_runs=200)
    return seconds / len(rows), predictions


def compare_small_tree(tree, model, x):
    records = x.to_dict("records")
    frames = [x[row : row + 1] for row in range(300)]
    peer_time, expected = measure_time_per_row(tree.predict, frames)
    for kind, rows in (("a DataFrame", frames), ("a dict", records[:300])):
        treegen_time, predictions = measure_time_per_row(model.predict, rows)
        assert all(a == b for a, b in zip(predictions, expected, strict=True))
        yield format_comparison(f"`predict`, one row as {kind}", treegen_time, "scikit-learn", peer_time)

    peer_namespace = {"COLUMNS": list(x), "CLASSES": tree.classes_.tolist()}
    exec(m2cgen.export_to_python(tree) + M2CGEN_ADAPTER, peer_namespace)
    treegen_time, predictions = measure_time_per_row(load_generated_python(model)["predict"], records)
    peer_time, expected = measure_time_per_row(peer_namespace["predict"], records)
    assert predictions == expected
    yield format_comparison("Generated Python", treegen_time, "m2cgen", peer_time)

    rows = ", ".join("{" + ", ".join(map(repr, row)) + "}" for row in x.to_numpy().tolist())
    fields = ", ".join(f".{name} = x[i][{name[1:]}]" for name in model.inputs)
    files = {
        "predict.h": model.emit("c"),
        "peer.c": m2cgen.export_to_c(tree),
        "harness.c": C_HARNESS % {"rows": rows, "fields": fields},
    }
    yield run_harness("Generated C", files, "gcc -O2 harness.c -o harness && ./harness")
    script = JS_HARNESS % {
        "peer_source": m2cgen.export_to_javascript(tree),
        "records": x.to_json(orient="records", double_precision=15),
    }
    yield run_harness(
        "Generated JavaScript",
        {"predict.mjs": model.emit("javascript"), "harness.mjs": script},
        "node harness.mjs",
    )


def run_harness(label, files, command):
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_text(content)
        treegen_time, treegen_sum, peer_time, peer_sum = subprocess.run(
            command, shell=True, cwd=directory, capture_output=True, check=True
        ).stdout.split()
    assert treegen_sum == peer_sum
    return format_comparison(label, float(treegen_time), "m2cgen", float(peer_time))


def compare_large_tree(tree, model):
    from dataclasses import replace

    sys.setrecursionlimit(10_000)
    # Copy the tree on each run, so that no cached result is reused.
    treegen_time, source = measure_time(
        lambda: treegen.Model(Ensemble.from_tree(replace(model.ensemble.tree))).emit("python")
    )
    assert source.count("# rule") > 5_000  # Adjacent leaves with the same prediction are merged.
    yield format_comparison(
        "`emit`, 10,000 leaves", treegen_time, "m2cgen", measure_time(lambda: m2cgen.export_to_python(tree))[0]
    )
