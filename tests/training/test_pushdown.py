"""Training pushed down to a database engine."""

import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import treegen
from tests.support import PENGUINS, ROOT, assert_verified, make_random_table, read_csv, run_cli
from treegen.codegen.sql.dialects import DIALECTS
from treegen.codegen.sql.values import format_inline_table
from treegen.database.engines.factory import connect_engine
from treegen.database.engines.servers import wrap_spark_session
from treegen.errors import DataError, OptionError
from treegen.training.pushdown import spark_blocks, spark_scanner

parametrize_pushdown_engines = pytest.mark.parametrize("database", ["duckdb", "postgres", "spark"], indirect=True)
UNPRUNED_CART = {"algorithm": "cart", "prune": "none"}


def create_table(database, frame):
    dialect = DIALECTS[database.dialect]
    columns = {
        name: [None if pd.isna(v) else str(v) if isinstance(v, pd.Timestamp) else v for v in values.tolist()]
        for name, values in frame.items()
    }
    storage = " USING parquet" * (database.dialect == "spark")
    database.run(
        "DROP TABLE IF EXISTS birds",
        f"CREATE TABLE birds{storage} AS SELECT * FROM {format_inline_table(dialect, columns, 't')}",
    )


def train_in_database(database, target, **options):
    return treegen.train(db=database.url, table="birds", target=target, pushdown="always", **options)


def assert_same_tree(actual, expected):
    assert str(actual) == str(expected)
    np.testing.assert_allclose(actual.ensemble.tree.counts, expected.ensemble.tree.counts, rtol=1e-9, atol=1e-9)


@parametrize_pushdown_engines
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("species", {}),
        ("sex", {"criterion": "entropy", "min_leaf": 4, "max_depth": 4, "weight": "year", "class_weight": "balanced"}),
        ("bill_depth_mm", {"max_leaves": 12, "kind": {"year": "category"}}),
        ("island", {"algorithm": "id3", "max_depth": 3}),
    ],
    ids=["classes", "weighted", "regression", "id3"],
)
def test_pushdown_matches_in_memory_tree_below_bin_limit(database, target, options):
    create_table(database, read_csv(PENGUINS))
    assert_same_tree(
        train_in_database(database, target, **UNPRUNED_CART | options),
        treegen.train(read_csv(PENGUINS), target, **UNPRUNED_CART | options),
    )


@parametrize_pushdown_engines
def test_binning_separates_values_of_any_distribution(database):
    steps = np.arange(60.0)
    distributions = {
        "even": steps / 10,
        "skewed": 1.3**steps,
        "adjacent": 1 + steps * 2.0**-52,
        "vast": (steps - 30) * 5e306,
    }
    frame = pd.DataFrame(distributions).assign(y=np.random.default_rng(0).permutation(steps) + 0.5)
    create_table(database, frame)
    for name in distributions:
        options = UNPRUNED_CART | {"features": [name], "max_depth": 3 if database.dialect == "spark" else None}
        assert_same_tree(train_in_database(database, "y", **options), treegen.train(frame, "y", **options))


@parametrize_pushdown_engines
@pytest.mark.parametrize("seed", [0, 2, 5])
def test_pushdown_matches_in_memory_tree_on_adversarial_columns(database, seed):
    frame = make_random_table(seed, n_classes=0 if seed == 5 else 3).assign(
        row_id=range(120), w=np.sqrt(np.arange(120))
    )
    options = UNPRUNED_CART | {
        "kind": {"code": "category"},
        "weight": "w",
        "max_depth": 4 if database.dialect == "spark" else None,
    }
    create_table(database, frame)
    model = train_in_database(database, "y", **options)
    assert "row_id" not in model.features
    assert_same_tree(model, treegen.train(frame, "y", **options))


def make_noisy_table(n_rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"a": rng.normal(size=n_rows), "b": rng.lognormal(size=n_rows), "c": rng.choice(list("pqrs"), n_rows)}
    )
    frame["d"] = np.where(rng.random(n_rows) < 0.8, 0, rng.random(n_rows) * 100)
    signal = frame["a"] * np.log(frame["b"]) + (frame["c"] < "r") - (frame["d"] > 0)
    return frame.assign(y=signal + rng.normal(size=n_rows) / 2 > 0.3).mask(rng.random((n_rows, 5)) < [0.05, 0, 0, 0, 0])


def compute_accuracy(model, frame):
    return np.mean(model.predict(frame) == frame["y"])


def test_pushdown_accuracy_matches_in_memory_above_bin_limit(tmp_path):
    frame = make_noisy_table(300_000, 0)
    test_frame = make_noisy_table(100_000, 1)
    for index in range(3):
        frame.sort_values("y")[index * 100_000 :][:100_000].to_parquet(tmp_path / f"{index}.parquet")
    model = treegen.train(tmp_path / "*.parquet", "y", pushdown="always", **UNPRUNED_CART, max_depth=8)
    assert "in 8 scans after profiling, with 3 columns cut at quantiles" in model.ensemble.metadata.method
    assert compute_accuracy(model, test_frame) == pytest.approx(
        compute_accuracy(treegen.train(frame, "y", **UNPRUNED_CART, max_depth=8), test_frame), abs=0.003
    )
    assert [rule.training.support for rule in model.rules()] == np.bincount(model.predict_rule(frame))[1:].tolist()


@parametrize_pushdown_engines
def test_auto_prunes_on_holdout_and_reports_method(database, tmp_path):
    create_table(database, make_noisy_table(4000, 0))
    result = treegen.build(db=database.url, table="birds", target="y", out=tmp_path, pushdown="always")
    assert_verified(result.checks)
    assert (tmp_path / f"predict.{database.dialect}.sql").exists()
    assert result.checks[1].rows == 4000
    assert result.model.ensemble.metadata.method.startswith("auto with entropy, pruned by a hold-out")
    assert result.model.ensemble.metadata.score.value == pytest.approx(
        compute_accuracy(result.model, make_noisy_table(20_000, 1)), abs=0.06
    )
    assert compute_accuracy(result.model, make_noisy_table(20_000, 1)) > 0.75
    assert result.model.n_leaves < result.model.sizes[-1]["leaves"]


@pytest.mark.parametrize("database", ["duckdb"], indirect=True)
def test_pruning_keeps_tree_with_few_distinct_rows(database):
    create_table(database, pd.DataFrame({"a": [0, 0, 1, 1] * 100, "b": [0, 1] * 200, "y": [0, 1, 1, 0] * 100}))
    assert train_in_database(database, "y").n_leaves == 4


def test_small_table_is_fetched_and_trained_in_memory(database):
    if database.dialect == "clickhouse":
        database.run(f"CREATE TABLE birds ENGINE = Log AS SELECT * FROM file('{PENGUINS}')")
    else:
        create_table(database, read_csv(PENGUINS))
    model = treegen.train(db=database.url, table="birds", target="species", **UNPRUNED_CART)
    assert "fetched from" in model.ensemble.metadata.method
    assert str(model) == str(treegen.train(PENGUINS, "species", **UNPRUNED_CART))


@pytest.mark.parametrize(
    "options", [{"algorithm": "c45"}, {"prune": "cv"}, {"confidence": 0.1}, {"decimal": "comma"}], ids=str
)
def test_unsupported_option_is_rejected_by_name(options):
    with pytest.raises(OptionError, match=f"--{next(iter(options))}.* cannot be pushed down"):
        treegen.train(PENGUINS, "species", pushdown="always", **options)


@pytest.mark.parametrize("database", ["duckdb"], indirect=True)
def test_database_file_is_not_modified(database, tmp_path):
    create_table(database, read_csv(PENGUINS))
    before = (tmp_path / "db").read_bytes()
    arguments = ["--db", database.url, "--table", "main.birds", "-t", "species", "--pushdown", "always"]
    assert "pushed down" in run_cli("build", *arguments, "-o", tmp_path / "out").stdout
    assert run_cli("train", *arguments, "-o", tmp_path / "db").returncode == 2
    assert (tmp_path / "db").read_bytes() == before


def test_parquet_nan_is_treated_as_missing_in_duckdb(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pa.table({"x": [1.0, 2.0, np.nan, np.nan], "y": list("aabb")}), tmp_path / "t.parquet")
    result = treegen.build(tmp_path / "*.parquet", "y", tmp_path / "out", pushdown="always", **UNPRUNED_CART)
    assert result.model.to_dict() == {"x": {"not missing": "a", None: "b"}}
    assert_verified(result.checks)


@pytest.mark.parametrize("termination", ["interrupt", "dropped connection"])
@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_early_termination_leaks_no_query_file_or_password(database, termination, tmp_path):
    database.run(
        "CREATE VIEW scored AS SELECT n AS x, n % 2 AS y FROM generate_series(1, 99) AS n"
        " WHERE pg_sleep(n / n) IS NOT NULL"
    )
    active_queries = (
        "FROM pg_stat_activity WHERE state = 'active' AND query LIKE '%scored%' AND pid <> pg_backend_pid()"
    )
    arguments = ["build", "--db", database.url, "--table", "scored", "-t", "y", "-o", "out"]
    with subprocess.Popen(
        [sys.executable, "-m", "treegen", *arguments],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not database.run(f"SELECT 1 {active_queries} AND wait_event = 'PgSleep'"):
            time.sleep(0.1)
        if termination == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            database.run(f"SELECT pg_terminate_backend(pid) {active_queries}")
        message = process.stderr.read()
    assert (process.returncode, message.count("\n")) == (130 if termination == "interrupt" else 2, 1), message
    assert "s3cr3t" not in message
    assert not database.run(f"SELECT 1 {active_queries}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_output_files_omit_password(database, tmp_path):
    create_table(database, read_csv(PENGUINS))
    assert treegen.build(db=database.url, table="birds", target="species", out=tmp_path).files
    assert not any("s3cr3t" in path.read_text("utf-8") for path in tmp_path.iterdir())


def test_spark_dataframe_is_trained_and_scored_without_udf(spark, penguins):
    frame = spark.read.csv(str(PENGUINS), header=True, inferSchema=True).cache()
    model = treegen.train(frame, "species", **UNPRUNED_CART)
    assert (str(model), frame.storageLevel.useMemory) == (str(penguins), True)
    scored = model.predict(frame)
    assert scored.columns == [*frame.columns, "prediction"]
    assert "Python" not in scored._jdf.queryExecution().executedPlan().toString()
    assert [row.prediction for row in scored.collect()] == penguins.predict(PENGUINS).tolist()
    assert [list(row[-3:]) for row in model.predict_proba(frame).collect()] == penguins.predict_proba(PENGUINS).tolist()


def test_spark_counts_in_sql_when_executors_lack_python(spark, monkeypatch):
    frame = spark.createDataFrame(make_noisy_table(3000, 0).to_dict("records")).repartition(3)
    options = {"pushdown": "always", "max_depth": 4}
    assert spark_scanner.can_count_blocks(wrap_spark_session(spark))
    from_blocks = treegen.train(frame, "y", **options)
    monkeypatch.setattr(spark.sparkContext, "pythonExec", "no-such-python")
    assert not spark_scanner.can_count_blocks(wrap_spark_session(spark))
    from_sql = treegen.train(frame, "y", **options)
    assert_same_tree(from_blocks, from_sql)
    assert from_blocks.ensemble.metadata.score == from_sql.ensemble.metadata.score


def test_spark_connect_counts_and_merges_blocks_on_executors(spark_connect, monkeypatch):
    monkeypatch.setattr(spark_scanner, "_MAX_UNMERGED_GROUPS", 0)
    options = UNPRUNED_CART | {"max_depth": 2}
    with connect_engine(spark_connect) as engine:
        assert spark_scanner.can_count_blocks(engine)
        frame = engine.session.read.csv(str(PENGUINS), header=True, inferSchema=True).repartition(3)
        model = treegen.train(frame, "bill_depth_mm", pushdown="always", **options)
    assert_same_tree(model, treegen.train(PENGUINS, "bill_depth_mm", **options))


@pytest.mark.parametrize("n_bins", [256, 257, 100_001])
def test_block_counts_are_correct_with_chunks_and_sparse_keys(n_bins, monkeypatch):
    monkeypatch.setattr(spark_blocks, "_CHUNK_BYTES", 1)
    rng = np.random.default_rng(n_bins)
    edges = np.sort(rng.normal(size=n_bins - 2))
    values = np.append(rng.normal(size=20_000), [np.nan, np.inf, -np.inf, *edges[:9]])
    y = np.arange(20_012) % 30
    layout = spark_blocks.BlockLayout([n_bins], n_classes=30, is_weighted=False, center=0.0)
    blocks = spark_blocks.pack_blocks(
        layout, {0: edges.tolist()}, [pa.record_batch({"numbers": values[:, None].tolist(), "y": y, "part": y % 10})]
    )
    root = spark_blocks.RoutingTable(0, [0], [0], [0], [0], [-1], [0], [], [])
    (groups,) = spark_blocks.aggregate_batches(spark_blocks.count_by_bin(layout, root, 2, blocks)).values()
    bins = np.where(np.isnan(values), n_bins - 1, np.searchsorted(edges, values, "right"))
    keys, counts = np.unique((bins * 30 + y)[y % 10 >= 2], return_counts=True)
    assert dict(zip(groups.keys, groups.statistics[0], strict=True)) == dict(zip(keys, counts, strict=True))


def test_spark_executors_send_only_aggregates_to_driver(spark):
    result = subprocess.run(
        [sys.executable, "-m", "tests.spark_cluster"], cwd=ROOT, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("pushdown", ["auto", "always"])
def test_csv_glob_matches_single_file(pushdown, tmp_path):
    rows = "yes,007,1,yes\nno,7,NA,no\n?,7,2,yes\nno,007,3,no\nno,7,3,?\n" * 5
    for name, content in (("part1.csv", rows), ("part2.csv", rows), ("whole.csv", rows * 2)):
        (tmp_path / name).write_text("member,code,t,y\n" + content)
    result = treegen.build(tmp_path / "part*.csv", "y", tmp_path / "out", pushdown=pushdown, **UNPRUNED_CART)
    expected = treegen.train(tmp_path / "whole.csv", "y", **UNPRUNED_CART)
    assert (str(result.model), result.model.features, result.checks.failed) == (str(expected), expected.features, False)


def test_csv_that_needs_normalization_is_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("amount,y\n$1,a\n$2,b\n")
    with pytest.raises(DataError, match=r"'amount'.*--pushdown never"):
        treegen.train(tmp_path / "t.csv", "y", pushdown="always")


def test_column_named_t_does_not_collide_with_table_alias(tmp_path):
    make_noisy_table(2000, 0).assign(t=np.arange(2000) % 2).to_parquet(tmp_path / "t.parquet")
    assert treegen.train(tmp_path / "t.parquet", "y", pushdown="always").ensemble.metadata.score


@pytest.mark.parametrize("bins", [8, 255])
def test_baseline_covers_sorted_table_without_fetching_rows(bins, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": np.sort(rng.lognormal(size=40_000)), "shop": np.tile([*"abcd"], 10_000)})
    frame["y"] = (frame["x"] > 2) ^ (frame["shop"] == "b")
    frame.loc[::10, "x"] = np.nan
    frame.to_parquet(path := tmp_path / "rows.parquet")
    monkeypatch.delattr("treegen.database.relation.Relation.fetch_rows")
    baselines = treegen.train(path, "y", pushdown="always", bins=bins, max_depth=3).ensemble.metadata.population.inputs
    assert baselines["shop"].counts == (10_000, 10_000, 10_000, 10_000, 0, 0)
    below, *between, above, missing = baselines["x"].counts
    assert (below, above, missing) == (0, 0, 4_000)
    assert between == np.histogram(frame["x"].dropna(), baselines["x"].edges)[0].tolist()
    assert max(between) < 6_000


@pytest.mark.parametrize("seed", range(3))
def test_table_with_repeated_row_shows_no_drift_from_itself(seed, tmp_path):
    x = np.append(np.zeros(100_000), np.random.default_rng(0).lognormal(5, size=100_000))
    pd.DataFrame({"x": x, "y": x > 150}).to_parquet(path := tmp_path / "rows.parquet")
    assert not treegen.train(path, "y", pushdown="always", seed=seed).monitor(path).drifted


@pytest.mark.parametrize("pushdown", ["always", "never"])
def test_rare_outliers_in_one_large_leaf_are_clipped(pushdown, tmp_path):
    index = np.arange(40_000)
    rows = pd.DataFrame({"x": index % 4, "y": index % 4 * 100.0 + np.random.default_rng(0).normal(size=len(index))})
    rows.loc[index % 8000 == 1, "y"] = 999_999_999
    rows.to_parquet(tmp_path / "rows.parquet")
    model = treegen.train(tmp_path / "rows.parquet", "y", pushdown=pushdown)
    assert model.predict({"x": [0, 1, 2, 3]}).tolist() == pytest.approx([0, 100, 200, 300], abs=1)
    assert any("outlier" in note for note in model.notes)
