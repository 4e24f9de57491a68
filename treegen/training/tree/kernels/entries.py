"""Sorting each column once into entries. An entry is an int64 that packs a rank, a class index and a row index.

Ranks order the float64 values exactly: equal values have the same rank, and missing values have the highest.
"""

import numpy as np

from treegen.data.dataset import Dataset
from treegen.jit.decorators import jit_inline, jit_kernel, uint
from treegen.jit.intrinsics import SCAN_BLOCK_SIZE, count_block_matches
from treegen.jit.threads import get_thread_count, run_parallel
from treegen.model.structure import Array

ROW_BITS = 26
CLASS_BITS = 10
RANK_BITS = 26
RANK_SHIFT = ROW_BITS + CLASS_BITS
ROW_MASK = (1 << ROW_BITS) - 1
CLASS_MASK = (1 << CLASS_BITS) - 1
MISSING_RANK = (1 << RANK_BITS) - 1
_RANK_MASK = MISSING_RANK << RANK_SHIFT
_CLASS_ONE_BIT = 1 << ROW_BITS

MIN_PARALLEL_ENTRIES = 50_000  # With fewer entries, waking a thread costs more than it saves.
_MAX_BINS = 1 << 14  # For counting sort. With more bins, its scattered writes miss the CPU cache.


@jit_inline
def get_row(entry: int) -> int:
    return entry & ROW_MASK


@jit_inline
def get_class(entry: int) -> int:
    return (entry >> ROW_BITS) & CLASS_MASK


@jit_inline
def get_rank(entry: int) -> int:
    return entry >> RANK_SHIFT


@jit_inline
def sum_weights(entries: Array, weights: Array, unweighted: bool) -> float:
    if unweighted:
        return float(len(entries))
    total = 0.0
    for entry in entries:
        total += weights[get_row(entry)]
    return total


@jit_inline
def count_block_positives(entries: Array, start: int) -> int:
    """Count the entries of class 1 among the SCAN_BLOCK_SIZE from `start`. Requires two classes."""
    return count_block_matches(entries, start, SCAN_BLOCK_SIZE, _CLASS_ONE_BIT, _CLASS_ONE_BIT)


@jit_inline
def find_run_end(entries: Array, start: int) -> tuple[int, int]:
    """Return the end of the run of equal ranks at `start` and, for two classes, its number of class 1 entries."""
    rank = entries[uint(start)] & _RANK_MASK
    n_positives = 0
    while start + SCAN_BLOCK_SIZE < len(entries) and entries[uint(start + SCAN_BLOCK_SIZE)] & _RANK_MASK == rank:
        n_positives += count_block_positives(entries, start)
        start += SCAN_BLOCK_SIZE
    remaining = len(entries) - start
    n_positives += count_block_matches(entries, start, remaining, _RANK_MASK | _CLASS_ONE_BIT, rank | _CLASS_ONE_BIT)
    return start + count_block_matches(entries, start, remaining, _RANK_MASK, rank), n_positives


def sort_columns(data: Dataset, out: Array) -> None:
    """Write each feature's sorted entries to its row of `out`. The rank of a category is its code."""
    n_rows = data.n_rows
    row_bits = n_rows.bit_length()
    low_bits = row_bits + max(len(data.schema.classes) - 1, 0).bit_length()
    labels = np.zeros(n_rows, np.int64) if data.schema.is_regression else np.ascontiguousarray(data.y, np.int64)
    n_classes = len(data.schema.classes) or 1
    payload = (labels << row_bits) | np.arange(n_rows)
    n_threads = get_thread_count() if n_rows * len(data.columns) >= MIN_PARALLEL_ENTRIES else 1
    buffers = np.empty((n_threads, n_rows))
    bins = np.empty((n_threads, min(n_rows, _MAX_BINS)), np.int64)

    def sort_column(index: int, worker: int) -> None:
        column = buffers[worker]
        entries = out[index, :n_rows]
        np.add(data.columns[index], 0.0, out=column)  # A contiguous copy without negative zeros.
        is_category = data.schema.features[index].is_categorical
        if _sort_by_counting(column, labels, n_classes, is_category, bins[worker], entries):
            return
        # NumPy's integer sort is several times faster than argsort, so a key's low bits hold the class and row.
        _build_sort_keys(column.view(np.int64), payload, low_bits, entries)
        entries.sort()
        if not _fix_sort_order(column, row_bits, low_bits, entries):
            entries[:] = payload[np.argsort(column, kind="stable")]
        _pack_entries(column, row_bits, low_bits, is_category, entries)

    run_parallel(sort_column, range(len(data.columns)), n_threads)


@jit_kernel
def _sort_by_counting(column: Array, labels: Array, width: int, is_category: bool, bins: Array, entries: Array) -> bool:
    """Fill `entries` by counting sort, or return False unless the values are integers in a range that fits `bins`."""
    min_value = np.inf
    max_value = -np.inf
    for value in column:
        if value > np.floor(value):
            return False
        if value < min_value:
            min_value = value
        if value > max_value:
            max_value = value
    if not 0 < (max_value - min_value + 2) * width <= len(bins):
        return False
    n_values = int(max_value - min_value) + 1
    starts = bins[: (n_values + 1) * width]  # One bin per value and class. The bins of missing values come last.
    for i in range(len(starts)):
        starts[i] = 0
    for row in range(len(column)):
        offset = n_values if np.isnan(column[row]) else int(column[row] - min_value)
        starts[uint(offset * width + labels[row])] += 1
    n_filled = 0
    for i in range(len(starts)):
        starts[i], n_filled = n_filled, n_filled + starts[i]
    first_rank = int(min_value) if is_category else 0
    for row in range(len(column)):
        offset = n_values if np.isnan(column[row]) else int(column[row] - min_value)
        rank = MISSING_RANK if offset == n_values else first_rank + offset
        bin_index = uint(offset * width + labels[row])
        entries[uint(starts[bin_index])] = (rank << RANK_SHIFT) | (labels[row] << ROW_BITS) | row
        starts[bin_index] += 1
    return True


@jit_kernel
def _build_sort_keys(bits: Array, payload: Array, low_bits: int, keys: Array) -> None:
    """Fill `keys` with integers that sort like the float64 values whose bit patterns are `bits`, with NaN last."""
    magnitude_mask = 0x7FFFFFFFFFFFFFFF
    infinity = 0x7FF0000000000000
    for row in range(len(bits)):
        magnitude = bits[row] & magnitude_mask
        key = magnitude_mask if magnitude > infinity else -magnitude if bits[row] < 0 else magnitude
        keys[row] = (key >> low_bits << low_bits) | payload[row]


@jit_kernel
def _fix_sort_order(column: Array, row_bits: int, low_bits: int, keys: Array) -> bool:
    """Insertion-sort `keys` that tie because their low bits were truncated. Return False after too many swaps."""
    mask = (1 << row_bits) - 1
    remaining_swaps = 4 * len(keys)
    for i in range(1, len(keys)):
        key = keys[i]
        j = i
        while j and not (key ^ keys[j - 1]) >> low_bits and column[keys[j - 1] & mask] > column[key & mask]:
            keys[j] = keys[j - 1]
            keys[j - 1] = key
            j -= 1
            remaining_swaps -= 1
        if remaining_swaps < 0:
            return False
    return True


@jit_kernel
def _pack_entries(column: Array, row_bits: int, low_bits: int, is_category: bool, keys: Array) -> None:
    """Convert sorted `keys` to entries in place. `column` is read only where the key does not determine the rank."""
    mask = (1 << row_bits) - 1
    n_known = len(keys)
    while n_known and np.isnan(column[keys[n_known - 1] & mask]):
        n_known -= 1
    rank = -1
    previous = ~keys[0]
    for i in range(len(keys)):
        key = keys[i]
        if i >= n_known:
            rank = MISSING_RANK
        elif is_category:
            rank = int(column[key & mask])
        else:
            rank += (key ^ previous) >> low_bits != 0 or column[key & mask] != column[previous & mask]
        label = (key & ((1 << low_bits) - 1)) >> row_bits
        keys[i] = (rank << RANK_SHIFT) | (label << ROW_BITS) | (key & mask)
        previous = key
