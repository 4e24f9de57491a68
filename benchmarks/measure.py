"""Timing, memory measurement and synthetic tables, shared by treegen and every peer."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

UNPRUNED_CART = {"algorithm": "cart", "prune": "none"}


def measure_time(function, time_budget=2.0, max_runs=7):
    """Return the minimum time and the last result, repeating until `time_budget` seconds or `max_runs` is reached."""
    times = []
    while not times or (sum(times) < time_budget and len(times) < max_runs):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def format_duration(seconds):
    unit, name = next(pair for pair in [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")] if seconds >= pair[0])
    return f"{seconds / unit:.{2 - (seconds >= 10 * unit) - (seconds >= 100 * unit)}f} {name}"


def format_comparison(label, treegen_time, peer_name, peer_time):
    """Return a row of the results table. Times are in seconds."""
    ratio = peer_time / treegen_time
    return {
        "work": label,
        "treegen": format_duration(treegen_time),
        "peer": peer_name,
        "times as fast": f"{ratio:.{1 + (ratio < 3)}f}",
    }


def measure_added_memory(function):
    """Return the increase in this process's peak RSS, in bytes, while `function` runs. Linux only."""

    def read_status_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak RSS.
    before = read_status_bytes("VmRSS")
    function()
    return read_status_bytes("VmHWM") - before


# A child process inherits its parent's peak RSS, so a small intermediate process takes the measurement.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_python(*arguments, **environment):
    """Run Python with `arguments` and additional `environment` variables, and return its peak RSS in bytes."""
    command = [sys.executable, "-S", "-c", _PEAK_MEMORY_SCRIPT, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    return 1024 * int(process.stdout)


def make_table(n_rows, n_columns=20, n_classes=2, seed=1):
    """Return a synthetic table with target column y. `n_classes=0` selects regression.

    Half of the columns (3 to 50) are informative, and 5% of the class labels are randomized.
    """
    from sklearn.datasets import make_classification, make_regression

    n_informative = min(max(n_columns // 2, 3), 50)
    if n_classes:
        x, y = make_classification(
            n_rows, n_columns, n_informative=n_informative, n_classes=n_classes, flip_y=0.05, random_state=seed
        )
    else:
        x, y = make_regression(n_rows, n_columns, n_informative=n_informative, noise=20, random_state=seed)
    return pd.DataFrame({f"x{index}": np.ascontiguousarray(x[:, index]) for index in range(n_columns)} | {"y": y})


def compute_score(y_pred, y_true, task):
    """Return the accuracy for classification, or R² for regression."""
    y_true = np.asarray(y_true)
    return np.mean(y_pred == y_true) if task == "classification" else 1 - np.mean((y_pred - y_true) ** 2) / y_true.var()
