"""Training on Spark, compared with MLlib on the same Parquet files, with the same depth and bin count."""

import tempfile

import treegen
from benchmarks.measure import UNPRUNED_CART, format_comparison, measure_time
from benchmarks.pushdown import write_parquet_files
from tests import servers


def run_suite():
    from pyspark.ml.classification import DecisionTreeClassifier
    from pyspark.ml.feature import VectorAssembler

    with tempfile.TemporaryDirectory() as directory, servers.run_spark(**{"spark.driver.memory": "8g"}) as session:
        write_parquet_files(directory, 4)
        frame = session.read.parquet(directory)
        assembled = VectorAssembler(inputCols=frame.columns[:-1], outputCol="features").transform(frame)
        for bins in (32, 255):
            peer = DecisionTreeClassifier(labelCol="y", maxDepth=8, maxBins=bins)
            options = UNPRUNED_CART | {"max_depth": 8, "bins": bins, "pushdown": "always"}
            if bins == 32:  # Warm up the JVM, so that run order does not bias the times.
                peer.fit(assembled)
                treegen.train(frame, "y", **options)
            treegen_time, model = measure_time(lambda options=options: treegen.train(frame, "y", **options))
            peer_time, peer_model = measure_time(lambda peer=peer: peer.fit(assembled))
            correct_counts = [
                scored.where("prediction = y").count()
                for scored in (model.predict(frame), peer_model.transform(assembled))
            ]
            assert abs(correct_counts[0] - correct_counts[1]) < 0.003 * 4_000_000, correct_counts
            yield format_comparison(f"4,000,000 rows, {bins} bins", treegen_time, "MLlib", peer_time)
