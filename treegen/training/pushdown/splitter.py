"""The `Splitter` for rows in a database.

A scan routes the rows through the current tree, and groups them by node, feature, bin and class. Each group then acts
as one weighted row, so the in-memory split kernels apply unchanged.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from treegen import limits
from treegen.model.counts import MEAN
from treegen.model.schema import Feature, Schema
from treegen.model.structure import Array, TreeStructure, compute_offsets
from treegen.model.thresholds import choose_thresholds
from treegen.training.config import TrainingConfig
from treegen.training.pushdown.profile import TableProfile
from treegen.training.pushdown.spark_blocks import GroupAggregates, aggregate_by_key
from treegen.training.tree.grower import GrownForest
from treegen.training.tree.grown_tree import GrownTree
from treegen.training.tree.kernels.entries import MISSING_RANK, RANK_SHIFT, ROW_BITS
from treegen.training.tree.kernels.partition import apply_splits, build_root_level, build_row_weights
from treegen.training.tree.kernels.records import CANDIDATE_DTYPE, AppliedSplits, NodeLevel, RowMoves, SortedColumns
from treegen.training.tree.splitter import SplitFinder
from treegen.utils.logging import report_progress

MAX_GROUPS = 20_000_000  # In one level.
MAX_NODES = 40_000


class AggregatedRows(NamedTuple):
    """Groups as weighted rows, in 1-D arrays. A regression group is two rows with its mean and variance."""

    key: Array
    weight: Array
    y: Array


class BinScanner(Protocol):
    """Aggregates binned rows in the database. The trees that it takes split on bins, not values.

    A group's statistics are its weight and, for regression, the weighted sums of (y - center) and of its square, then
    the minimum and maximum of y.
    """

    def count_by_bin(self, tree: TreeStructure | None, node_ids: dict[int, int], first_bucket: int) -> GroupAggregates:
        """Aggregate the rows from `first_bucket` on that reach the leaves in `node_ids` (ID 0 if `tree` is None).

        The key is (node ID × total bins + bin) × n_classes + class.
        """

    def count_by_leaf(self, tree: TreeStructure, last_bucket: int) -> GroupAggregates:
        """Aggregate all rows, with key (min(bucket, `last_bucket`) × n_nodes + leaf) × n_classes + class."""


class ScanRunner:
    """Runs the scans of a `BinScanner`, and returns their groups as rows sorted by key."""

    def __init__(self, scanner: BinScanner, profile: TableProfile) -> None:
        self._scanner = scanner
        self.profile = profile
        self.n_scans = 0
        self.class_stride = len(profile.schema.classes) or 1
        self.bin_offsets = profile.bin_offsets

    def count_root(self, first_bucket: int) -> tuple[AggregatedRows, AggregatedRows]:
        """Return the groups of the root scan, and those of the first feature, which count each row once."""
        groups = self._to_aggregated_rows(self._scanner.count_by_bin(None, {0: 0}, first_bucket))
        is_first_feature = groups.key < self.bin_offsets[1] * self.class_stride
        return groups, AggregatedRows(*(values[is_first_feature] for values in groups))

    def count_by_bin(self, tree: GrownTree, node_ids: dict[int, int], first_bucket: int) -> AggregatedRows:
        return self._to_aggregated_rows(self._scanner.count_by_bin(self._to_binned_tree(tree), node_ids, first_bucket))

    def count_by_leaf(self, tree: GrownTree, last_bucket: int) -> AggregatedRows:
        return self._to_aggregated_rows(self._scanner.count_by_leaf(self._to_binned_tree(tree), last_bucket))

    def _to_binned_tree(self, tree: GrownTree) -> GrownTree:
        threshold = tree.threshold.copy()
        for node in np.flatnonzero(np.isfinite(threshold)):
            threshold[node] = np.searchsorted(self.profile.bins[tree.feature[node]].edges, threshold[node], "right")
        features = [
            Feature(f"b{index}", "numeric-category", tuple(map(float, range(len(feature.categories)))))
            if feature.is_categorical
            else Feature(f"b{index}")
            for index, feature in enumerate(tree.schema.features)
        ]
        return replace(tree, schema=Schema(tuple(features), "y", tree.schema.classes), threshold=threshold)

    def _to_aggregated_rows(self, groups: GroupAggregates) -> AggregatedRows:
        self.n_scans += 1
        profile = self.profile
        keys = groups.keys
        limits.check_limit(len(keys), MAX_GROUPS, "Groups in one level", "Set --max-depth, or fewer --bins.")
        order = np.argsort(keys, kind="stable")  # A stable sort exploits the runs that are already sorted.
        weight, *sums = groups.statistics[:, order]
        if not profile.schema.is_regression:
            return AggregatedRows(keys[order], weight / profile.unit_weight, keys[order] % self.class_stride)
        mean = sums[0] / weight
        is_pure = sums[2] == sums[3]  # The minimum equals the maximum.
        std = np.where(is_pure, 0, np.sqrt(np.maximum(sums[1] / weight - mean**2, 0)))
        y = np.where(is_pure, sums[2], mean + profile.center)[:, None] + std[:, None] * [-1, 1]
        return AggregatedRows(keys[order].repeat(2), weight.repeat(2) / (2 * profile.unit_weight), y.ravel())


class DatabaseSplitter:
    """A `Splitter` that scans once per level. `root` is the result of `ScanRunner.count_root`."""

    def __init__(
        self, config: TrainingConfig, runner: ScanRunner, root: tuple[AggregatedRows, AggregatedRows], first_bucket: int
    ) -> None:
        self._config = config = config.with_settings(unweighted=False)
        self._scan_runner = runner
        self._first_bucket = first_bucket
        self._groups = root[0]
        self._searcher = SplitFinder(config, 0, 1)
        self._node_stride = runner.bin_offsets[-1] * runner.class_stride
        _, weight, y = root[1]
        self.level = build_root_level(config, np.array([len(y)]), np.arange(len(y)), weight, y)
        self._parent_indices = np.zeros(0, np.int64)
        self._depth = 0

    def find_candidates(self, node_indices: Array, build_forest: Callable[[], GrownForest]) -> Array:
        report_progress(f"Counting level {self._depth + 1} in the database")
        if self._depth:
            self._groups = self._count_children(node_indices, build_forest().nodes)
        self._depth += 1
        self._build_sorted_columns(self.level.select_nodes(node_indices))
        candidates = np.empty((len(self._starts), len(node_indices)), CANDIDATE_DTYPE)
        for feature in range(len(candidates)):
            feature_slice = slice(feature, feature + 1)
            level = self._select_feature_groups(feature, np.arange(len(node_indices)))
            self._searcher(self._columns.select_features(feature_slice), level, candidates[feature_slice], 0)
        return candidates

    def _count_children(self, nodes: Array, tree: GrownTree) -> AggregatedRows:
        """Return the groups of `nodes`. Integer counts subtract exactly, so the largest sibling is not scanned."""
        remedy = "Set --max-depth or --min-leaf."
        limits.check_limit(tree.n_nodes, MAX_NODES, "Nodes of a tree grown in a database", remedy)
        parent = self._parent_indices
        stride = self._node_stride
        rank = np.full(len(parent), -1)
        rank[nodes] = np.arange(len(nodes))
        derived = np.full(self._groups.key.max(initial=-1) // stride + 1, -1)  # Each parent's unscanned child.
        if not tree.schema.is_regression and self._scan_runner.profile.unit_weight == 1:
            by_size = nodes[np.argsort(self.level.nodes["n_samples"][nodes], kind="stable")]
            derived[parent[by_size]] = by_size
        scanned = np.flatnonzero(np.where(derived[parent] < 0, rank >= 0, derived[parent] != np.arange(len(parent))))
        node_ids = {tree.n_nodes - len(parent) + child: child for child in scanned.tolist()}
        groups = self._scan_runner.count_by_bin(tree, node_ids, self._first_bucket)
        child, slot = np.divmod(groups.key, stride)
        if (derived < 0).all():
            return groups._replace(key=rank[child] * stride + slot)
        group_parent, parent_slot = np.divmod(self._groups.key, stride)
        children = np.concatenate([child, derived[parent[child]], derived[group_parent]])
        keys = np.where(children < 0, -1, rank[children]) * stride + np.concatenate([slot, slot, parent_slot])
        weight = np.concatenate([groups.weight, -groups.weight, self._groups.weight])
        merged = aggregate_by_key(keys[keys >= 0], [weight[keys >= 0]])
        return AggregatedRows(merged.keys, merged.statistics[0], merged.keys % self._scan_runner.class_stride)

    def _build_sorted_columns(self, level: NodeLevel) -> None:
        """Encode the groups, already sorted by node, feature and bin, as entries whose row is the group's index."""
        groups = self._groups
        runner = self._scan_runner
        node, slot = np.divmod(groups.key // runner.class_stride, runner.bin_offsets[-1])
        label = groups.key % runner.class_stride
        feature = np.searchsorted(runner.bin_offsets, slot, "right") - 1
        n_features = len(runner.bin_offsets) - 1
        self._bin_indices = slot - runner.bin_offsets[feature]
        group_indices = np.arange(len(slot), dtype=np.int32)
        rank = np.where(slot + 1 == runner.bin_offsets[feature + 1], MISSING_RANK, self._bin_indices)
        entries = (rank << RANK_SHIFT) | (label << ROW_BITS) | group_indices
        is_category = self._config.is_category
        sides = np.empty((n_features, len(rank) if is_category.any() else 0), np.int32)
        self._columns = SortedColumns(entries[None], np.zeros(n_features, np.int64), sides, is_category)
        lengths = np.bincount(node * n_features + feature, minlength=len(level.nodes) * n_features)
        self._starts = compute_offsets(lengths).reshape(-1, n_features).T
        self._lengths = lengths.reshape(-1, n_features).T
        regression = self._config.settings.regression
        value = groups.y - level.counts[node, MEAN] if regression else self._config.split_class_weight[label]
        rows = build_row_weights(self._config, groups.weight, groups.weight * value)
        self.level = level._replace(rows=rows, dataset_rows=group_indices)

    def _select_feature_groups(self, features: int | Array, nodes: Array) -> NodeLevel:
        """Return the level of `nodes`, each with the groups of one feature as its rows."""
        level = self.level.select_nodes(nodes)
        level.nodes["start"] = self._starts[features, nodes]
        level.nodes["stop"] = level.nodes["start"] + self._lengths[features, nodes]
        return level

    def apply_splits(self, node_indices: Array, features: Array, candidates: Array) -> AppliedSplits:
        parents = self._select_feature_groups(features, node_indices)
        moves = RowMoves.allocate(len(self._bin_indices), self._config.settings)
        y = self._groups.y.astype(float)
        applied = apply_splits(self._config, self._columns, parents, features, candidates, y, moves)
        for side in ("below", "above"):
            applied.splits[side] = np.where(applied.splits[side] < 0, -1, self._bin_indices[applied.splits[side]])
        self.level = applied.children
        self._parent_indices = node_indices.repeat(candidates["branches"])
        return applied

    def compute_thresholds(self, features: Array, splits: Array) -> Array:
        low, high, cuts = np.full((3, len(features)), np.nan)
        for i, (feature, below, above) in enumerate(zip(features, splits["below"], splits["above"], strict=True)):
            bins = self._scan_runner.profile.bins[feature]
            if bins.values is not None:
                low[i] = bins.values[below]
                high[i] = np.nan if above < 0 else bins.values[above]
            elif bins.thresholds is not None:
                cuts[i] = np.inf if above < 0 else bins.thresholds[(below + above - 1) // 2]
        return np.where(np.isnan(cuts), choose_thresholds(self._config.schema, features, low, high), cuts)
