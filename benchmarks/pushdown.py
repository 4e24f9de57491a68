"""Training through DuckDB on Parquet files larger than its memory limit."""

import tempfile
from pathlib import Path

import duckdb

import treegen
from benchmarks.measure import UNPRUNED_CART, compute_score, format_duration, measure_time, run_python

ROWS_PER_FILE = 1_000_000


def write_parquet_files(directory, n_files):
    """Write `n_files` files with 20 uniform columns and a label that depends on six of them and on noise."""
    columns = ", ".join(f"random() AS x{index}" for index in range(20))
    label = "CAST(x0 * x1 + x2 - x3 * x3 + abs(x4 - x5) + random() / 2 > 1 AS INTEGER) AS y"
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SELECT setseed(0.5)")
        for file_index in range(n_files):
            query = f"SELECT *, {label} FROM (SELECT {columns} FROM range({ROWS_PER_FILE}))"
            connection.execute(f"COPY ({query}) TO '{directory}/{file_index:02}.parquet' (COMPRESSION uncompressed)")


def run_suite():
    with tempfile.TemporaryDirectory() as directory:
        write_parquet_files(directory, 21)
        test_frame = duckdb.read_parquet(f"{directory}/20.parquet").df()
        model_path = Path(directory, "model.json")
        exact_model = treegen.train(f"{directory}/0[0-1].parquet", "y", **UNPRUNED_CART, max_depth=8, pushdown="never")
        for millions, pattern in ((2, "0[0-1]"), (20, "[0-1]?")):
            options = ["--algorithm", "cart", "--prune", "none", "--max-depth", "8", "--pushdown", "always"]
            arguments = [
                "-m",
                "treegen",
                "train",
                f"{directory}/{pattern}.parquet",
                "-t",
                "y",
                "-o",
                model_path,
                *options,
            ]
            seconds, peak_bytes = measure_time(lambda arguments=arguments: run_python(*arguments))
            model = treegen.load(model_path)
            assert model.ensemble.metadata.rows == millions * ROWS_PER_FILE
            accuracy = compute_score(model.predict(test_frame), test_frame["y"], "classification")
            exact_accuracy = compute_score(exact_model.predict(test_frame), test_frame["y"], "classification")
            yield {
                "rows × 20, depth 8": f"{model.ensemble.metadata.rows:,}",
                "time": format_duration(seconds),
                "peak memory": f"{peak_bytes / 1e9:.2f} GB",
                "accuracy": f"{accuracy:.4f}",
                "exact tree's": f"{exact_accuracy:.4f}",
            }
