"""Generated code for boosted models, compared with m2cgen's, and the pandas backend compared with `apply`.

Run it with `python -m benchmarks.generated`. Times are CPU times, and treegen's runs alternate with the peer's.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import m2cgen
from lightgbm import LGBMRegressor

import treegen
from benchmarks.measure import format_comparison, make_table
from tests.support import load_generated_python

C_HARNESS = """
#include <stdio.h>
#include <time.h>
#include "predict.h"
double score(double *input);
static double x[2000][20] = {%(rows)s};
static predict_row records[2000];
int main(void) {
    double best[2] = {1e9, 1e9}, sums[2];
    for (int i = 0; i < 2000; i++) records[i] = (predict_row){%(fields)s};
    for (int run = 0; run < 20; run++) {
        int is_peer = run %% 2;
        clock_t start = clock();
        sums[is_peer] = 0;
        for (int i = 0; i < 2000; i++) sums[is_peer] += is_peer ? score(x[i]) : predict(&records[i]);
        double elapsed = (double)(clock() - start) / CLOCKS_PER_SEC;
        if (elapsed < best[is_peer]) best[is_peer] = elapsed;
    }
    printf("%%g %%g %%.6f %%.6f", best[0] / 2000, best[1] / 2000, sums[0], sums[1]);
}
"""


def run_suite(tree_counts=(100, 500)):
    sys.setrecursionlimit(10_000)  # m2cgen recurses once for each tree.
    frame = make_table(30_000)
    x = frame.drop(columns="y")
    y = frame["y"]
    for n_trees in tree_counts:
        booster = LGBMRegressor(n_estimators=n_trees, max_depth=8, num_leaves=256, min_child_samples=5, verbose=-1)
        model = treegen.from_lightgbm(booster.fit(x, y))
        label = f"{n_trees} trees"
        yield compare_python(label, model, booster, x[:500])
        if n_trees == tree_counts[0]:
            yield compare_pandas(label, model, x, n_apply_rows=1_000)
            yield compare_c(label, model, booster, x[:2000])


def measure_interleaved(run_treegen, run_peer, n_rounds=5):
    """Call `run_treegen` and `run_peer` alternately, and return the minimum CPU time of each."""
    min_times = {run_treegen: float("inf"), run_peer: float("inf")}
    for _ in range(n_rounds):
        for function in min_times:
            start = time.process_time()
            function()
            min_times[function] = min(min_times[function], time.process_time() - start)
    return min_times[run_treegen], min_times[run_peer]


def compare_python(label, model, booster, x):
    peer_namespace = {}
    predict = load_generated_python(model)["predict"]
    exec(m2cgen.export_to_python(booster), peer_namespace)
    records = x.to_dict("records")
    arrays = x.to_numpy().tolist()
    assert abs(predict(records[0]) - peer_namespace["score"](arrays[0])) < 1e-9
    treegen_time, peer_time = measure_interleaved(
        lambda: list(map(predict, records)), lambda: list(map(peer_namespace["score"], arrays))
    )
    return format_comparison(f"Generated Python, {label}", treegen_time / len(x), "m2cgen", peer_time / len(x))


def compare_pandas(label, model, x, n_apply_rows):
    pandas_namespace = {}
    exec(model.emit("pandas"), pandas_namespace)
    predict_row = load_generated_python(model)["predict"]
    sample = x[:n_apply_rows]
    assert pandas_namespace["predict"](sample).tolist() == sample.apply(predict_row, axis=1).tolist()
    treegen_time, peer_time = measure_interleaved(
        lambda: pandas_namespace["predict"](x), lambda: sample.apply(predict_row, axis=1), n_rounds=3
    )
    return format_comparison(f"Generated pandas, {label}", treegen_time / len(x), "`apply`", peer_time / len(sample))


def compare_c(label, model, booster, x):
    rows = ", ".join("{" + ", ".join(map(repr, row)) + "}" for row in x.to_numpy().tolist())
    fields = ", ".join(f".{column} = x[i][{column[1:]}]" for column in model.inputs)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "predict.h").write_text(model.emit("c"))
        Path(directory, "peer.c").write_text(m2cgen.export_to_c(booster))
        Path(directory, "harness.c").write_text(C_HARNESS % {"rows": rows, "fields": fields})
        subprocess.run(["gcc", "-O2", "harness.c", "peer.c", "-o", "harness", "-lm"], cwd=directory, check=True)
        process = subprocess.run([Path(directory, "harness")], capture_output=True, check=True)
    treegen_time, peer_time, treegen_sum, peer_sum = map(float, process.stdout.split())
    assert abs(treegen_sum - peer_sum) < 1e-4
    return format_comparison(f"Generated C, {label}", treegen_time, "m2cgen", peer_time)


if __name__ == "__main__":
    for row in run_suite():
        print(" | ".join(row.values()), flush=True)
