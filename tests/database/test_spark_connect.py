"""Spark Connect, on a server that listens on loopback."""

import socket
import subprocess
import sys

import pytest

import treegen
from tests.support import PENGUINS, ROOT, assert_verified
from treegen.database.engines.base import EngineError

UNPRUNED = {"algorithm": "cart", "prune": "none"}

# PySpark keeps one mode for a whole process, and other tests use a classic session, so this runs in a subprocess.
DATAFRAME_SCRIPT = """
import sys
import treegen
from pyspark.sql import SparkSession

url, path = sys.argv[1:]
frame = SparkSession.builder.remote(url).getOrCreate().read.csv(path, header=True, inferSchema=True)
options = {"algorithm": "cart", "prune": "none", "max_depth": 2}
expected = treegen.train(path, "species", **options)
assert str(treegen.train(frame, "species", **options)) == str(expected)
model = treegen.train(frame, "species", pushdown="always", **options)
assert "pushed down" in model.ensemble.metadata.method and str(model) == str(expected)
large = frame.sparkSession.range(10_000_001).selectExpr("id % 7 AS x", "id % 7 > 3 AS y")
assert "pushed down" in treegen.train(large, "y", **options).ensemble.metadata.method
scored = model.predict(frame)
assert type(scored) is type(frame) and scored.columns == [*frame.columns, "prediction"]
assert [row.prediction for row in scored.collect()] == expected.predict(path).tolist()
assert not model.verify(db=url).failed
assert frame.count() == scored.count()  # The user's session is still open.
"""
MISSING_GRPC_SCRIPT = """
import sys
sys.modules["grpc"] = None
from treegen.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def source(spark_connect):
    from pyspark.sql.connect.session import SparkSession

    session = SparkSession(spark_connect)
    session.read.csv(str(PENGUINS), header=True, inferSchema=True).write.saveAsTable("birds")
    session.client.close()
    return {"db": spark_connect, "table": "birds"}


@pytest.mark.parametrize(("pushdown", "expected_method"), [("never", "fetched from Spark"), ("always", "pushed down")])
def test_training_matches_in_memory_tree(source, pushdown, expected_method):
    model = treegen.train(target="species", pushdown=pushdown, max_depth=3, **source, **UNPRUNED)
    assert expected_method in model.ensemble.metadata.method
    assert str(model) == str(treegen.train(PENGUINS, "species", max_depth=3, **UNPRUNED))


def test_verify_runs_on_server(source, penguins):
    assert_verified(penguins.verify(**source))


def test_dataframe_is_trained_on_and_scored_remotely(spark_connect, tmp_path):
    (tmp_path / "program.py").write_text(DATAFRAME_SCRIPT)
    command = [sys.executable, tmp_path / "program.py", spark_connect, PENGUINS]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]


def test_unreachable_server_raises_error(spark_connect):
    with socket.socket() as bound_socket:  # It is bound, but does not listen.
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(EngineError, match="Cannot connect to spark"):
            treegen.train(db=f"sc://127.0.0.1:{bound_socket.getsockname()[1]}", table="birds", target="species")


def test_missing_package_error_names_package(spark_connect, tmp_path):
    (tmp_path / "program.py").write_text(MISSING_GRPC_SCRIPT)
    arguments = ["train", "--db", spark_connect, "--table", "birds", "-t", "species", "-o", tmp_path / "model.json"]
    process = subprocess.run([sys.executable, tmp_path / "program.py", *arguments], capture_output=True, text=True)
    assert process.returncode == 2
    assert "needs the package grpc: install treegen with its [spark] extra" in " ".join(process.stderr.split())
