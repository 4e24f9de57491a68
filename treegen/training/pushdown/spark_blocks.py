"""Code for Spark's executors, which packs binned rows into blocks of bytes and aggregates them.

This module is pickled by value, so it imports nothing from treegen. Its arguments hold lists instead of arrays, because
one version of NumPy may not unpickle the arrays of another.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

BLOCK_COLUMNS = "block BINARY"
GROUP_COLUMNS = "piece INT, keys BINARY, stats BINARY"

_BLOCK_BYTES = 1 << 15  # Spark caches 10,000 blocks together, and they must stay well under 2 GB.
_CHUNK_BYTES = 1 << 23  # The size of the rows that are aggregated together.
_GRID_CELLS = 2048
_MAX_DENSE_KEYS = 1 << 21  # Up to this many possible keys, a dense array is faster than a sort.
# How each statistic is merged: the weight and, for regression, two sums, the minimum and the maximum.
_AGGREGATIONS = ("sum", "sum", "sum", "min", "max")


class BlockLayout(NamedTuple):
    n_bins: list[int]  # For each feature. Its last bin holds the missing values.
    n_classes: int  # 0 for regression.
    is_weighted: bool
    center: float

    def build_dtype(self) -> Any:
        """Return the structured dtype of one packed row. Its field "part" is the hash bucket."""
        fields: list[Any] = [("bins", np.min_scalar_type(max(self.n_bins) - 1), (len(self.n_bins),)), ("part", "u1")]
        fields.append(("y", "u2" if self.n_classes else "f8"))
        if self.is_weighted:
            fields.append(("w", "f8"))
        return np.dtype(fields)


class RoutingTable(NamedTuple):
    """A tree over bins. Each list but the last two has one item per node. A leaf is its own child."""

    depth: int
    feature: list[int]
    threshold: list[int]  # Higher bins take the second branch.
    first_child: list[int]
    missing_branch: list[int]
    unseen_branch: list[int]  # -1 unless the split is categorical.
    node_id: list[int]  # The ID that the node's rows are aggregated under, or -1 to skip them.
    category_keys: list[int]  # node × max(n_bins) + bin for each category of each split, ascending.
    category_branches: list[int]


class GroupAggregates(NamedTuple):
    keys: Any  # int64 (n_groups,)
    statistics: Any  # float64 (n_statistics, n_groups)


class _GridBinner:
    """A branchless binary search within the cells of a uniform grid, which is faster than `np.searchsorted`."""

    def __init__(self, edges: list[float]) -> None:
        self._missing_bin = len(edges) + 1
        self._low, self._high = (edges[0], edges[-1]) if edges and 1e-100 < edges[-1] - edges[0] < 1e100 else (0.0, 1.0)
        cell_counts = np.bincount(self._find_cells(np.array(edges, float)), minlength=_GRID_CELLS + 1)
        self._cell_starts = cell_counts.cumsum() - cell_counts
        self._n_steps = int(cell_counts.max()).bit_length()
        self._edges = np.append(edges, np.full(1 << self._n_steps, np.nan))  # No value is >= NaN.

    def _find_cells(self, values: Any) -> Any:
        clipped = np.fmin(np.fmax(values, self._low), self._high)  # Unlike clip, these leave no NaN.
        return ((clipped - self._low) * (_GRID_CELLS / (self._high - self._low))).astype(np.int64)

    def find_bins(self, values: Any) -> Any:
        """Return the number of edges <= each of `values`."""
        bins = self._cell_starts.take(self._find_cells(values))
        for step in reversed(range(self._n_steps)):
            bins += (values >= self._edges[(1 << step) - 1 :].take(bins)) * (1 << step)
        bins[np.isnan(values)] = self._missing_bin
        return bins


def pack_blocks(layout: BlockLayout, edges: dict[int, list[float]], batches: Iterable[Any]) -> Iterator[Any]:
    """Yield packed blocks. Features in `edges` arrive as one list of doubles per row, in order; others as bins."""
    binners = {index: _GridBinner(values) for index, values in edges.items()}
    dtype = layout.build_dtype()
    block_rows = max(1, _BLOCK_BYTES // dtype.itemsize)
    for batch in batches:
        rows = np.empty(batch.num_rows, dtype)
        if binners:
            numbers = batch.column("numbers").flatten().to_numpy(zero_copy_only=False)
            for offset, (index, binner) in enumerate(binners.items()):
                rows["bins"][:, index] = binner.find_bins(numbers[offset :: len(binners)].copy())
        for index in set(range(len(layout.n_bins))).difference(binners):
            rows["bins"][:, index] = batch.column(f"b{index}").to_numpy()
        for name in dtype.names[1:]:
            rows[name] = batch.column(name).to_numpy()
        blocks = [rows[start : start + block_rows].tobytes() for start in range(0, len(rows), block_rows)]
        yield pa.RecordBatch.from_arrays([pa.array(blocks, pa.binary())], ["block"])


def count_by_bin(
    layout: BlockLayout, routing: RoutingTable, first_bucket: int, batches: Iterable[Any]
) -> Iterator[Any]:
    """Yield one piece per feature, with key (node ID × total bins + bin) × n_classes + class."""
    stride = layout.n_classes or 1
    max_bins = max(layout.n_bins)
    totals: dict[int, GroupAggregates] = {}
    for rows in _iter_chunks(layout, batches):
        node_ids = _route_rows(layout, routing, rows)
        selected = np.flatnonzero((node_ids >= 0) & (rows["part"] >= first_bucket))
        rows = rows.take(selected)
        node_ids = node_ids.take(selected)
        statistics = _compute_row_statistics(layout, rows)
        # Order by class before bin for now, so that each feature's keys take one addition.
        base_keys = (node_ids * stride + _get_class_indices(layout, rows)) * max_bins
        for index in range(len(layout.n_bins)):
            _accumulate_groups(totals, index, aggregate_by_key(base_keys + rows["bins"][:, index], statistics))
    offsets = np.cumsum([0, *layout.n_bins])
    for index, groups in totals.items():
        cell, bins = np.divmod(groups.keys, max_bins)
        node_id, label = np.divmod(cell, stride)
        keys = (node_id * offsets[-1] + offsets[index] + bins) * stride + label
        totals[index] = GroupAggregates(keys, groups.statistics)
    yield from _to_batches(totals)


def count_by_leaf(
    layout: BlockLayout, routing: RoutingTable, last_bucket: int, batches: Iterable[Any]
) -> Iterator[Any]:
    """Yield one piece, with key (min(bucket, `last_bucket`) × n_nodes + leaf) × n_classes + class."""
    totals: dict[int, GroupAggregates] = {}
    for rows in _iter_chunks(layout, batches):
        bucket = np.minimum(rows["part"], last_bucket).astype(np.int64)
        leaf_keys = bucket * len(routing.node_id) + _route_rows(layout, routing, rows)
        keys = leaf_keys * (layout.n_classes or 1) + _get_class_indices(layout, rows)
        _accumulate_groups(totals, 0, aggregate_by_key(keys, _compute_row_statistics(layout, rows)))
    yield from _to_batches(totals)


def merge_batches(batches: Iterable[Any]) -> Iterator[Any]:
    yield from _to_batches(aggregate_batches(batches))


def aggregate_batches(batches: Iterable[Any]) -> dict[int, GroupAggregates]:
    """Merge the `batches` of several tasks by piece."""
    totals: dict[int, GroupAggregates] = {}
    for batch in batches:
        for piece, key_bytes, statistic_bytes in zip(*batch.columns, strict=True):
            keys = np.frombuffer(key_bytes.as_py(), np.int64)
            statistics = np.frombuffer(statistic_bytes.as_py()).reshape(-1, len(keys))
            _accumulate_groups(totals, piece.as_py(), GroupAggregates(keys, statistics))
    return totals


def _iter_chunks(layout: BlockLayout, batches: Iterable[Any]) -> Iterator[Any]:
    blocks = []
    size = 0
    for batch in batches:
        for block in batch.column(0):
            blocks.append(block.as_py())
            size += len(blocks[-1])
            if size >= _CHUNK_BYTES:
                yield np.frombuffer(b"".join(blocks), layout.build_dtype())
                blocks = []
                size = 0
    if blocks:
        yield np.frombuffer(b"".join(blocks), layout.build_dtype())


def _route_rows(layout: BlockLayout, routing: RoutingTable, rows: Any) -> Any:
    """Return the `node_id` of the leaf that each row reaches."""
    feature = np.array(routing.feature)
    first_child = np.array(routing.first_child)
    missing = np.array(routing.missing_branch)
    unseen = np.array(routing.unseen_branch)
    all_bins = np.ascontiguousarray(rows["bins"]).ravel()
    threshold = np.array(routing.threshold, all_bins.dtype)
    missing_bin = (np.array(layout.n_bins)[feature] - 1).astype(all_bins.dtype)
    keys = np.array(routing.category_keys)
    branches = np.array(routing.category_branches)
    starts = np.arange(len(rows)) * len(layout.n_bins)
    nodes = np.zeros(len(rows), np.int64)
    for _ in range(routing.depth):
        bins = all_bins.take(starts + feature.take(nodes))
        children = first_child.take(nodes) + (bins > threshold.take(nodes))
        if len(keys):
            selected = np.flatnonzero(unseen.take(nodes) >= 0)
            parents = nodes[selected]
            row_keys = parents * max(layout.n_bins) + bins[selected]
            index = np.minimum(np.searchsorted(keys, row_keys), len(keys) - 1)
            children[selected] = first_child[parents] + np.where(
                keys[index] == row_keys, branches[index], unseen[parents]
            )
        selected = np.flatnonzero(bins == missing_bin.take(nodes))
        children[selected] = first_child[nodes[selected]] + missing[nodes[selected]]
        nodes = children
    return np.array(routing.node_id).take(nodes)


def _get_class_indices(layout: BlockLayout, rows: Any) -> Any:
    return rows["y"] if layout.n_classes else 0


def _compute_row_statistics(layout: BlockLayout, rows: Any) -> list[Any]:
    """Return the statistics of each row as a group of one."""
    if layout.n_classes and not layout.is_weighted:
        return [None]  # With no weights, bincount counts the rows, which is quicker than adding ones.
    weight = rows["w"].copy() if layout.is_weighted else np.ones(len(rows))
    if layout.n_classes:
        return [weight]
    y = rows["y"].copy()
    shift = y - layout.center
    return [weight, weight * shift, weight * shift * shift, y, y]


def aggregate_by_key(keys: Any, statistics: Any) -> GroupAggregates:
    """Merge the `statistics` of equal `keys`, sorted by key. Groups with zero weight are dropped."""
    n_slots = int(keys.max(initial=0)) + 1
    if n_slots <= _MAX_DENSE_KEYS:
        slot_keys = None
        slots = keys
    else:
        slot_keys, slots = np.unique(keys, return_inverse=True)
        n_slots = len(slot_keys)
    combined = [
        _reduce_by_slot(_AGGREGATIONS[index], slots, values, n_slots) for index, values in enumerate(statistics)
    ]
    used = np.flatnonzero(combined[0] > 0)
    used_keys = used if slot_keys is None else slot_keys[used]
    return GroupAggregates(used_keys, np.array([values[used] for values in combined], float))


def _reduce_by_slot(aggregation: str, slots: Any, values: Any, n_slots: int) -> Any:
    if aggregation == "sum":
        return np.bincount(slots, values, n_slots)
    function, initial = (np.minimum, np.inf) if aggregation == "min" else (np.maximum, -np.inf)
    extremes = np.full(n_slots, initial)
    function.at(extremes, slots, values)
    return extremes


def _accumulate_groups(totals: dict[int, GroupAggregates], piece: int, groups: GroupAggregates) -> None:
    if piece in totals:
        keys = np.hstack([totals[piece].keys, groups.keys])
        totals[piece] = aggregate_by_key(keys, np.hstack([totals[piece].statistics, groups.statistics]))
    elif len(groups.keys):
        totals[piece] = groups


def _to_batches(totals: dict[int, GroupAggregates]) -> Iterator[Any]:
    for piece, groups in totals.items():
        buffers = [pa.array([array.tobytes()]) for array in (groups.keys, groups.statistics)]
        yield pa.RecordBatch.from_arrays([pa.array([piece], pa.int32()), *buffers], ["piece", "keys", "stats"])
