"""`build` with default options, timed as a subprocess, on long tables and on edge-case shapes."""

import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.measure import format_comparison, format_duration, make_table, run_python

N_LONG_ROWS = 400_000
SKLEARN_FIT_SCRIPT = """
import sys, pandas as pd
from sklearn import tree
frame = pd.read_csv(sys.argv[1])
getattr(tree, sys.argv[2])().fit(frame.drop(columns="y"), frame["y"])
"""


class ProcessTimes(NamedTuple):
    wall: float
    cpu: float


def measure_process_times(*arguments: object) -> ProcessTimes:
    """Run Python with `arguments` and return its wall-clock and CPU times in seconds."""

    def read_clocks() -> ProcessTimes:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return ProcessTimes(time.perf_counter(), usage.ru_utime + usage.ru_stime)

    start = read_clocks()
    run_python(*arguments)
    end = read_clocks()
    return ProcessTimes(end.wall - start.wall, end.cpu - start.cpu)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    pyarrow.csv.write_csv(pa.table(frame.round(6)), path)


def make_high_cardinality_table(n_rows: int = 300_000, n_categories: int = 100_000) -> pd.DataFrame:
    frame = make_table(n_rows, 5)
    shop_ids = np.random.default_rng(3).permutation(n_rows) % n_categories
    return frame.assign(shop=np.char.add("s", shop_ids.astype(str)))


def iter_edge_case_tables() -> Iterator[tuple[str, pd.DataFrame]]:
    yield "1,000 × 10,000 columns", make_table(1_000, 10_000)
    frame = make_table(50_000, n_classes=100)
    yield "50,000 × 20, 100 classes", frame.assign(y="class " + frame["y"].astype(str))
    yield "300,000 × 6, one of 100,000 categories", make_high_cardinality_table()


def run_suite() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as directory:
        csv_path = Path(directory, "rows.csv")
        build_arguments = ["-m", "treegen", "build", csv_path, "-t", "y", "-o", directory]
        write_csv(make_table(1_000), csv_path)
        run_python(*build_arguments)  # Compiles the kernels.
        for target_kind, n_classes, estimator_name in [
            ("classes", 2, "DecisionTreeClassifier"),
            ("numbers", 0, "DecisionTreeRegressor"),
        ]:
            write_csv(make_table(N_LONG_ROWS, n_classes=n_classes), csv_path)
            treegen_times = measure_process_times(*build_arguments)
            peer_times = measure_process_times("-c", SKLEARN_FIT_SCRIPT, csv_path, estimator_name)
            label = f"`build`, {N_LONG_ROWS:,} × 20, {target_kind}"
            peer_name = "one scikit-learn fit"
            yield format_comparison(label, treegen_times.wall, peer_name, peer_times.wall)
        for name, frame in iter_edge_case_tables():
            write_csv(frame, csv_path)
            times = measure_process_times(*build_arguments)
            yield {"`build` on": name, "time": format_duration(times.wall), "CPU time": format_duration(times.cpu)}


if __name__ == "__main__":
    for row in run_suite():
        print(*row.values(), sep=" | ", flush=True)
