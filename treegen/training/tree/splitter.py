"""Finding and applying splits for rows that are held in memory."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.jit.threads import get_thread_count, run_parallel
from treegen.model.structure import Array, compute_offsets
from treegen.model.thresholds import choose_thresholds
from treegen.training.config import TrainingConfig
from treegen.training.tree.kernels import records
from treegen.training.tree.kernels.categorical_splits import find_categorical_splits
from treegen.training.tree.kernels.criteria import build_n_log_n_table
from treegen.training.tree.kernels.entries import MIN_PARALLEL_ENTRIES, ROW_MASK, sort_columns
from treegen.training.tree.kernels.numeric_splits import find_numeric_splits
from treegen.training.tree.kernels.partition import apply_splits, build_root_level, partition_columns, select_entries
from treegen.training.tree.kernels.records import AppliedSplits, NodeLevel, SortedColumns

_BATCH_ENTRIES = 2_000_000
_TASK_ENTRIES = 100_000  # A task partitions and then searches about this many entries, while they are in cache.
_MAX_FRACTIONAL_ENTRIES = 50_000_000  # Fractional rows may grow to this many entries, or to twice the dataset.


class SortedSample(NamedTuple):
    """A subset of the dataset's rows, with the sorted entries of any superset of it."""

    rows: Array  # (n_sample_rows,): dataset row indices.
    entries: Array  # int64 (n_features, n_superset_rows).

    def select_rows(self, rows: Array, n_rows: int) -> SortedSample:
        """Return the sample of `rows` with its own sorted entries. `n_rows` is the size of the dataset."""
        new_indices = np.full(n_rows, -1, np.int32)
        entries = np.empty((len(self.entries), len(rows)), np.int64)
        new_indices[rows] = rows
        select_entries(self.entries, new_indices, entries, 0, len(rows))
        return SortedSample(rows, entries)


def iter_root_batches(data: Dataset, roots: list[SortedSample]) -> Iterator[slice]:
    """Yield batches of `roots` that share each level's fixed cost, within the dataset's size or _BATCH_ENTRIES."""
    width = len(data.columns) + len(data.schema.classes) + 2
    capacity = max(data.n_rows, _BATCH_ENTRIES // width)
    first = 0
    n_filled = 0
    for index, root in enumerate(roots):
        if n_filled + len(root.rows) > capacity:
            yield slice(first, index)
            first = index
            n_filled = 0
        n_filled += len(root.rows)
    if roots:
        yield slice(first, len(roots))


class SplitFinder:
    def __init__(self, config: TrainingConfig, max_rows: int, n_threads: int) -> None:
        width = len(config.schema.classes) or 1
        self._settings = settings = config.settings
        self.max_groups = max([len(feature.categories) for feature in config.schema.features], default=0) + 2
        table = build_n_log_n_table(max_rows if settings.entropy and settings.unweighted else 0)
        self._groups = [records.CategoryTotals.allocate(self.max_groups, width) for _ in range(n_threads)]
        self._buffers = [records.ScanBuffers.allocate(width, table) for _ in range(n_threads)]

    def __call__(self, columns: SortedColumns, level: NodeLevel, candidates: Array, worker: int) -> None:
        buffers = self._buffers[worker]
        is_category = columns.is_category.tolist()
        if not all(is_category):
            find_numeric_splits(columns, level, self._settings, buffers, candidates)
        if any(is_category):
            find_categorical_splits(columns, level, self._settings, self._groups[worker], buffers.left, candidates)


class InMemorySplitter:
    """Holds the current level of nodes, starting with one root per sample in `roots`, or one for the whole dataset."""

    def __init__(self, config: TrainingConfig, data: Dataset, roots: list[SortedSample] | None = None):
        n_features = len(data.columns)
        self._config = config
        self._data = data
        self._y = np.array(data.y if config.settings.regression else (), float)
        lengths = np.array([data.n_rows] if roots is None else [len(root.rows) for root in roots])
        capacity = int(lengths.sum())
        self._n_threads = get_thread_count() if capacity * n_features >= MIN_PARALLEL_ENTRIES else 1
        max_rows = capacity
        if config.settings.fractional_rows and not config.settings.unweighted:
            max_rows = min(max(2 * capacity, _MAX_FRACTIONAL_ENTRIES // (n_features + 8)), ROW_MASK)
            capacity = min(2 * capacity, max_rows)
        self._split_finder = SplitFinder(config, data.n_rows if roots is None else int(lengths.max()), self._n_threads)
        entries = np.empty((n_features + self._n_threads, capacity), np.int64)
        branches = np.empty((n_features, capacity if config.is_category.any() else 0), np.int32)
        self._columns = SortedColumns(entries, np.arange(n_features), branches, config.is_category)
        self._spare_slots = np.arange(n_features, len(entries)).reshape(-1, 1)
        self._moves = records.RowMoves.allocate(max_rows, config.settings)
        self._cursors = np.empty((self._n_threads, self._split_finder.max_groups + 16), np.int64)
        self._pending_partition: records.PartitionPlan | None = None  # Splits not yet applied to the sorted columns.

        if roots is None:
            sort_columns(data, entries)
            self.level = build_root_level(config, lengths, np.arange(data.n_rows), data.weights.copy(), data.y)
        else:
            self._copy_roots(roots, compute_offsets(lengths))
            rows = np.concatenate([root.rows for root in roots])
            self.level = build_root_level(config, lengths, rows, data.weights[rows], data.y[rows])

    def _copy_roots(self, roots: list[SortedSample], starts: Array) -> None:
        new_indices = np.full(self._data.n_rows, -1, np.int32)
        for (rows, entries), start in zip(roots, starts.tolist(), strict=True):
            new_indices[rows] = np.arange(start, start + len(rows))
            select_entries(entries, new_indices, self._columns.entries, start, len(rows))
            new_indices[rows] = -1

    def find_candidates(self, node_indices: Array, build_forest: object = None) -> Array:
        """Restrict the level to `node_indices`, and return their candidates, CANDIDATE_DTYPE (n_features, n_nodes)."""
        level = self.level = self.level.select_nodes(node_indices)
        pending = self._pending_partition
        self._pending_partition = None
        n_features = len(self._columns.slots)
        n_entries = int(level.nodes["stop"][-1])
        candidates = np.empty((n_features, len(node_indices)), records.CANDIDATE_DTYPE)
        n_threads = self._n_threads if n_entries * n_features >= MIN_PARALLEL_ENTRIES else 1
        step = max(1, min(_TASK_ENTRIES // n_entries, -(-n_features // n_threads)))

        def search_features(first: int, worker: int) -> None:
            batch = slice(first, first + step)
            batch_columns = self._columns.select_features(batch)
            if pending:
                partition_columns(batch_columns, pending, self._spare_slots[worker], self._cursors[worker])
            self._split_finder(batch_columns, level, candidates[batch], worker)

        run_parallel(search_features, range(0, n_features, step), n_threads)
        return candidates

    def apply_splits(self, node_indices: Array, features: Array, candidates: Array) -> AppliedSplits:
        """Split the nodes `node_indices` by the `candidates` of their `features`. Their children become the level."""
        parents = self.level if len(node_indices) == len(self.level.nodes) else self.level.select_nodes(node_indices)
        applied = apply_splits(self._config, self._columns, parents, features, candidates, self._y, self._moves)
        self.level = children = applied.children
        plan = records.PartitionPlan(parents.nodes, candidates, self._moves, children.nodes, children.is_splittable)
        self._pending_partition = plan
        self._ensure_capacity(int(children.nodes["stop"][-1]))
        return applied

    def _ensure_capacity(self, n_rows: int) -> None:
        """Grow the columns to hold `n_rows` fractional rows. Allocating the maximum in advance would be slow."""
        entries = self._columns.entries
        branches = self._columns.category_branches
        if n_rows <= entries.shape[1]:
            return
        capacity = min(2 * n_rows, len(self._moves.new_index))
        resized = np.empty((len(entries), capacity), np.int64)
        resized[:, : entries.shape[1]] = entries
        if branches.size:
            branches = np.empty((len(branches), capacity), np.int32)
        self._columns = self._columns._replace(entries=resized, category_branches=branches)

    def compute_thresholds(self, features: Array, splits: Array) -> Array:
        """Return the threshold of each split, or NaN if it is categorical."""
        low, high = np.full((2, len(features)), np.nan)
        by_feature = np.argsort(features.astype(np.int16), kind="stable")  # A radix sort.
        below = splits["below"].take(by_feature)
        above = splits["above"].take(by_feature)
        for index, (start, stop) in enumerate(pairwise([0, *np.cumsum(np.bincount(features)).tolist()])):
            if start < stop and not self._config.is_category[index]:
                column = self._data.columns[index]
                indices = by_feature[start:stop]
                low[indices] = column[below[start:stop]]
                high[indices] = column[above[start:stop]]
        high[splits["above"] < 0] = np.nan
        return choose_thresholds(self._config.schema, features, low, high)


def build_sorted_entries(data: Dataset) -> Array:
    """Return sorted entries, int64 (n_features, n_rows), from which any sample can be grown without sorting again."""
    entries = np.empty((len(data.columns), data.n_rows), np.int64)
    sort_columns(data, entries)
    return entries
