"""Shared test helpers and constants."""

import importlib.util
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import treegen
from treegen.codegen.render import render_artifact
from treegen.inference.predictor import Predictions
from treegen.model.ensemble import Ensemble
from treegen.options import EmitOptions
from treegen.verification.batches import TestBatch
from treegen.verification.runners.toolchain import run_program

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples" / "data"
PENGUINS = EXAMPLES / "penguins.csv"
REFERENCE_DATA_DIR = Path(os.environ.get("TREEGEN_REFERENCE_DATA", ROOT.parent / "shared" / "data"))

ADVERSARIAL_STRINGS = [
    *["O'Neil", "a,b", "back\\slash", "ends\\", "new\nline", "cr\rlf", '"""', "*/", "/*", "{{x}}", "{% x %}", "${x}"],
    *["</script><img onerror=x>", "100%", "%s", "?", "??/", ":name", "$1", "--", ";", "`", "\\u000a", "\u2028"],
    *["a", "A", "á", "a ", " a", "😀", "😁", "北京", "None", "NULL", "nan", "007", "7"],
]


def require_installed(is_installed, dependency_name):
    """Skip the test unless `is_installed` is truthy. In CI, fail it instead."""
    if not is_installed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{dependency_name} is not installed")


def require_package(name):
    require_installed(importlib.util.find_spec(name), name)


def require_reference_data(name):
    """Return the path of a public dataset that is not shipped, because of its size or ownership."""
    path = REFERENCE_DATA_DIR / name
    if not REFERENCE_DATA_DIR.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "the reference tables are absent (TREEGEN_REFERENCE_DATA)"
        )
    return path


def read_csv(path):
    return pd.read_csv(path, keep_default_na=False, na_values=[""])


def run_cli(*arguments, **process_options):
    command = [sys.executable, "-m", "treegen", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, **process_options)


def load_generated_python(model, **options):
    """Execute the Python generated for `model` and return its namespace."""
    namespace = {}
    exec(model.emit("python", **options), namespace)
    return namespace


def run_generated_code(model, backend, columns, **options):
    """Return the outputs and errors of the `backend` code for `model` on the raw values in `columns`."""
    artifact = render_artifact(model.ensemble, backend, None, EmitOptions(**options))
    n_rows = len(next(iter(columns.values())))
    batch = TestBatch({name: columns[name] for name in model.inputs}, Predictions(model.ensemble, {}, n_rows))
    return run_program(model.ensemble, artifact, artifact.backend.run, [batch])[0]


def replace_tree_fields(model, **fields):
    """Return a copy of the single-tree `model` with the tree's arrays in `fields` replaced."""
    return treegen.Model(Ensemble.from_tree(replace(model.ensemble.tree, **fields)))


def assert_verified(checks):
    """Assert that all `checks` are verified. Outside CI, ignore the report's check if Node.js is not installed."""
    checks = [check for check in checks if check.name != "report.html" or os.environ.get("CI") or shutil.which("node")]
    assert checks and all(check.status == "verified" and check.probes for check in checks), checks


def make_random_table(seed, n_rows=120, n_classes=3):
    """Return columns of every kind, with missing values, ties, extremes and adversarial text, and a random target."""
    rng = np.random.default_rng(seed)

    def insert_missing(values):
        return pd.Series(values, dtype=object).mask(rng.random(n_rows) < rng.choice([0, 0.1, 0.4]), None)

    def to_timestamps(counts, unit):  # pandas 2.2 can overflow when it converts a NaN.
        return pd.to_datetime(counts.astype(float).fillna(0), unit=unit).mask(counts.isna())

    extremes = [0.0, -0.0, 5e-324, 1e-300, 0.1, np.nextafter(0.1, 1), 2.0**53, 2.0**53 + 2, 1e300, np.inf, -np.inf]
    frame = pd.DataFrame(
        {
            "amount": insert_missing(rng.normal(size=n_rows) * 10.0 ** rng.integers(-6, 9)).astype(float),
            "order": insert_missing(rng.integers(-3, 4, n_rows)).astype(float),
            "income ($)": insert_missing(rng.choice(extremes, n_rows)).astype(float),
            'size "in"': insert_missing(
                rng.choice(np.array(ADVERSARIAL_STRINGS, object)[rng.permutation(len(ADVERSARIAL_STRINGS))[:9]], n_rows)
            ),
            "class": insert_missing(rng.choice(["a", "A", "a ", "b"], n_rows)),
            "flag": insert_missing([bool(v) for v in rng.random(n_rows) < 0.5]),
            "code": pd.Categorical(insert_missing(rng.choice([1, 2, 30, -4], n_rows)).astype(float)),
            "day": to_timestamps(insert_missing(rng.integers(19_000, 19_900, n_rows)), "D"),
            "moment": to_timestamps(insert_missing(rng.integers(17e8, 17e8 + 200_000, n_rows)), "s"),
        }
    )
    labels = [["O'Neil", "a\\b", '"x"\n', "é"], [0, 2, -5, 2**40], [True, False], [1.0, 2.0]][seed % 4]
    frame["y"] = (
        rng.normal(size=n_rows)
        if not n_classes
        else [labels[k % len(labels)] for k in rng.integers(0, n_classes, n_rows)]
    )
    return frame


slow = pytest.mark.skipif(not os.environ.get("CI"), reason="it is slow; set CI to run it")

ENGINES = ["sqlite", "duckdb", "postgres", "mysql", "mariadb", "spark", "clickhouse"]  # Of the `database` fixture.
# Trino takes seconds to plan each query, so it runs only the tests that have this mark.
with_trino = pytest.mark.parametrize("database", [*ENGINES, pytest.param("trino", marks=slow)], indirect=True)
