"""Spark scans that aggregate packed blocks with NumPy, which is faster than GROUP BY."""

import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from treegen.database.engines.base import EngineError
from treegen.database.engines.servers import SparkEngine
from treegen.model.structure import TreeStructure
from treegen.training.pushdown import spark_blocks
from treegen.training.pushdown.profile import TableProfile
from treegen.training.pushdown.spark_blocks import BlockLayout, GroupAggregates, RoutingTable
from treegen.training.pushdown.sql_scanner import build_binning_sql

# If the tasks could send the driver more groups than this in total, the executors merge them first.
_MAX_UNMERGED_GROUPS = 4_000_000
_N_MERGE_TASKS = 16
# Small batches let Python start work while Spark sends more.
_SMALL_BATCH_CONFIG = {"spark.sql.execution.arrow.maxRecordsPerBatch": "32"}


def can_count_blocks(engine: SparkEngine) -> bool:
    """Return whether the executors can run `spark_blocks` with NumPy and Arrow, by running a one-row job."""
    layout = BlockLayout(n_bins=[2], n_classes=2, is_weighted=False, center=0.0)
    try:
        row = engine.session.sql("SELECT 0 AS b0, 0 AS y, 0 AS part")
        packed = _map_in_arrow(row, partial(spark_blocks.pack_blocks, layout, {}), spark_blocks.BLOCK_COLUMNS)
        with _create_temp_view(engine, packed) as view:
            engine.run_query(f"SELECT * FROM {view}")
    except Exception:  # Driver checks, cluster policies and task failures share no exception base class.
        return False
    return True


@contextmanager
def open_block_scanner(engine: SparkEngine, profile: TableProfile) -> Iterator[BlockScanner]:
    n_bins = [bins.missing_bin + 1 for bins in profile.bins]
    layout = BlockLayout(n_bins, len(profile.schema.classes), profile.is_weighted, profile.center)
    features = enumerate(profile.schema.features)
    edges = {index: profile.bins[index].edges for index, feature in features if feature.value_type != "text"}
    with engine.wrap_errors():
        rows = engine.session.sql(build_binning_sql(profile, engine.dialect, unbinned=edges))
        packed = _map_in_arrow(rows, partial(spark_blocks.pack_blocks, layout, edges), spark_blocks.BLOCK_COLUMNS)
    with _create_temp_view(engine, packed) as view, engine.materialize_query(f"SELECT * FROM {view}") as table:
        scanner = BlockScanner(engine, layout, table)  # Its first query packs the rows, in batches of the usual size.
        with engine.override_settings(_SMALL_BATCH_CONFIG):
            yield scanner


class BlockScanner:
    """A `BinScanner` over `table`, which holds the packed rows."""

    def __init__(self, engine: SparkEngine, layout: BlockLayout, table: str) -> None:
        self._engine = engine
        self._layout = layout
        self._table = table
        tasks = f"SELECT spark_partition_id() AS task FROM {table}"
        n_partitions = engine.run_query(f"SELECT MAX(task) + 1 AS n FROM ({tasks})")["n"][0] or 1
        self._n_tasks = min(n_partitions, engine.n_cores or n_partitions)  # Starting a task costs as much as its work.

    def count_by_bin(self, tree: TreeStructure | None, node_ids: dict[int, int], first_bucket: int) -> GroupAggregates:
        routing = self._build_routing_table(tree, node_ids)
        count = partial(spark_blocks.count_by_bin, self._layout, routing, first_bucket)
        return self._run_scan(count, len(node_ids) * sum(self._layout.n_bins))

    def count_by_leaf(self, tree: TreeStructure, last_bucket: int) -> GroupAggregates:
        leaves = {node: node for node in np.flatnonzero(tree.is_leaf).tolist()}
        count = partial(spark_blocks.count_by_leaf, self._layout, self._build_routing_table(tree, leaves), last_bucket)
        return self._run_scan(count, len(leaves) * (last_bucket + 1))

    def _run_scan(self, count: Callable[..., Any], groups_per_class: int) -> GroupAggregates:
        with self._engine.wrap_errors():
            packed = self._engine.session.table(self._table).coalesce(self._n_tasks)
            counts = _map_in_arrow(packed, count, spark_blocks.GROUP_COLUMNS)
            if self._n_tasks * groups_per_class * (self._layout.n_classes or 1) > _MAX_UNMERGED_GROUPS:
                shuffled = counts.repartition(_N_MERGE_TASKS, "piece")
                counts = _map_in_arrow(shuffled, spark_blocks.merge_batches, spark_blocks.GROUP_COLUMNS)
        with _create_temp_view(self._engine, counts) as view:
            result = self._engine.fetch_table(f"SELECT * FROM {view}")
        batches = pa.table(
            [result.fetch_column(index) for index in range(len(result.names))], result.names
        ).to_batches()
        pieces = spark_blocks.aggregate_batches(batches).values()
        if not pieces:
            raise EngineError("spark: the table changed while treegen was training on it.")
        keys = np.hstack([piece.keys for piece in pieces])
        return GroupAggregates(keys, np.hstack([piece.statistics for piece in pieces]))

    def _build_routing_table(self, tree: TreeStructure | None, node_ids: dict[int, int]) -> RoutingTable:
        if tree is None:
            return RoutingTable(0, [0], [0], [0], [0], [-1], [0], category_keys=[], category_branches=[])
        nodes = np.arange(tree.n_nodes)
        max_bins = max(self._layout.n_bins)
        threshold = np.where(np.isfinite(tree.threshold) & ~tree.is_leaf, tree.threshold, max_bins - 1)
        return RoutingTable(
            depth=tree.depth,
            feature=np.where(tree.is_leaf, 0, tree.feature).tolist(),
            threshold=threshold.astype(int).tolist(),
            first_child=np.where(tree.is_leaf, nodes, tree.first_child).tolist(),
            missing_branch=np.where(tree.is_leaf, 0, tree.missing_branch).tolist(),
            unseen_branch=np.where(np.isnan(tree.threshold) & ~tree.is_leaf, tree.unseen_branch, -1).tolist(),
            node_id=[node_ids.get(node, -1) for node in range(tree.n_nodes)],
            category_keys=(nodes.repeat(tree.n_categories) * max_bins + tree.category_codes.astype(int)).tolist(),
            category_branches=tree.category_branches.tolist(),
        )


def _map_in_arrow(frame: Any, function: Callable[..., Any], columns: str) -> Any:
    from pyspark import cloudpickle

    cloudpickle.register_pickle_by_value(spark_blocks)  # So that the executors need no treegen.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="pyspark")  # About pandas, which is not used.
        return frame.mapInArrow(lambda batches: function(batches), columns)  # Spark takes only a plain function.


@contextmanager
def _create_temp_view(engine: SparkEngine, frame: Any) -> Iterator[str]:
    """Yield a view name for `frame`, so that it runs as an ordinary query, which Ctrl-C can cancel."""
    name = f"treegen_{secrets.token_hex(6)}"
    with engine.wrap_errors():
        frame.createTempView(name)
    try:
        yield name
    finally:
        with suppress(Exception):
            engine.session.catalog.dropTempView(name)
