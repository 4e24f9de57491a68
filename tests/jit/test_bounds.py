"""Kernels do not check indices. This test compiles them with bounds checks and runs them on edge-case tables."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

SCRIPT = """
import numpy as np
import treegen
from tests.support import make_random_table
from treegen.jit.decorators import jit_kernel

@jit_kernel
def read_item(values, index):
    return values[index]

try:
    read_item(np.zeros(2), 2)
except IndexError:
    print("checks are on")

for seed in range(6):
    for n_rows in (3, 60, 400):
        for n_classes in (0, 2, 4):
            frame = make_random_table(seed, n_rows, n_classes)
            frame["many"] = [f"k{n * n % 41}" for n in range(n_rows)]
            frame["w"] = np.arange(n_rows) % 3 + 1 + seed % 2 / 2
            for algorithm in ("auto", "cart", "id3", "c45") if n_classes else ("auto", "cart"):
                for options in ({"ignore": ["w"]}, {"weight": "w", "prune": "none", "max_leaves": 20, "min_leaf": 2}):
                    treegen.train(frame, "y", algorithm=algorithm, **options).predict(frame)
"""


@pytest.mark.skipif(not os.environ.get("CI"), reason="it compiles every kernel again, so it runs only in CI")
def test_kernels_index_within_bounds(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=os.environ | environment, capture_output=True, encoding="utf-8"
    )
    assert (result.returncode, result.stdout.strip()) == (0, "checks are on"), result.stderr[-3000:]
