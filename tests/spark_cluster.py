"""Train on Spark executors in separate processes. Run as a script, because a process has only one Spark context."""

import os

import pyspark

import treegen
from tests import servers
from treegen.database.engines.servers import wrap_spark_session
from treegen.training.pushdown.spark_scanner import can_count_blocks

os.environ.setdefault("SPARK_HOME", os.path.dirname(pyspark.__file__))
# The larger table is 72 MB. Spark aborts any job that would send the driver more than the limit set here.
with servers.run_spark("local-cluster[2,1,1024]", **{"spark.driver.maxResultSize": "1m"}) as spark:
    assert can_count_blocks(wrap_spark_session(spark))
    java = spark.sparkContext._jvm.java.lang
    heap_sizes = []
    for n_rows in (30_000, 3_000_000):
        frame = (
            spark.range(n_rows, numPartitions=4)
            .selectExpr("rand(1) AS a", "rand(2) AS b")
            .selectExpr("*", "a + b > 1 AS y")
        )
        model = treegen.train(frame, "y", algorithm="cart", prune="none", max_depth=3, pushdown="always")
        assert model.ensemble.tree.statistics.support[0] == n_rows
        assert model.predict(frame).where("prediction = y").count() > 0.85 * n_rows
        java.System.gc()
        heap_sizes.append(java.Runtime.getRuntime().totalMemory() - java.Runtime.getRuntime().freeMemory())
    assert spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size() == 3  # The driver and two executors.
    assert heap_sizes[1] - heap_sizes[0] < 30e6, heap_sizes
