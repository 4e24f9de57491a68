"""The records that the kernels and their Python callers exchange. `width` is n_classes, or 1 for regression."""

from typing import NamedTuple

import numpy as np

from treegen.model.structure import Array


class SplitSettings(NamedTuple):
    """Split search and stopping parameters. An algorithm is one of these plus a pruning method (presets.py)."""

    entropy: bool = False  # If false, Gini for classification and squared error for regression.
    gain_ratio: bool = False  # Compare features by gain over split information.
    multiway: bool = False  # A branch for each category, rather than two subsets.
    allow_zero_gain: bool = False  # Allow splits with no immediate gain, which XOR requires.
    regression: bool = False
    poisson: bool = False  # Each of these two replaces the squared error of a regression by a deviance.
    gamma: bool = False
    unweighted: bool = True  # Every row has weight 1, so kernels skip weight lookups.

    # Behavior specific to C4.5 (release 8).
    fractional_rows: bool = False  # A row with a missing value is divided among the branches.
    average_gain_guard: bool = False  # Only features of at least average gain compete by gain ratio.
    mdl_correction: bool = False  # A numeric feature's gain is reduced by log2 of its threshold count.
    scaled_min_leaf: bool = False  # In a large node, a threshold needs up to 25 rows on each side.
    two_large_branches: bool = False  # Only two branches of a split need min_leaf rows.

    # Penalties in bits that `auto` subtracts from a gain, to correct the bias toward features with many splits.
    cut_penalty: float = 0.0  # Per doubling of the number of possible splits.
    category_penalty: float = 0.0  # Per category beyond UNPENALIZED_CATEGORIES.

    min_leaf: float = 0.0
    min_split: float = 0.0
    min_gain: float = 0.0
    min_error: float = 0.0  # A node is not split if its weighted errors or squared error are at most this.
    min_entropy: float = 0.0  # Likewise for its entropy, summed over its rows.


class RowWeights(NamedTuple):
    """Each row's weights: float64 (n_rows,), by row index."""

    sample_weight: Array  # Counted by limits such as min_leaf.
    split_weight: Array  # Counted by the criterion: the sample weight times any class weight.
    contribution: Array  # Added to the node's totals: the split weight or, in regression, weight × (y - mean).
    # For a deviance, `contribution` is weight × y.


class CategoryTotals(NamedTuple):
    """One node's rows summed by category, with missing values as the last group. Arrays are (max_groups,)."""

    totals: Array  # float64 (max_groups, width).
    n_samples: Array
    split_weight: Array
    sort_key: Array
    order: Array  # int64: the group indices, sorted by `sort_key`.
    branch: Array  # int64: each group's branch in the best split so far.

    @staticmethod
    def allocate(max_groups: int, width: int) -> CategoryTotals:
        floats = np.empty((3, max_groups))
        return CategoryTotals(np.empty((max_groups, width)), *floats, *np.empty((2, max_groups), np.int64))


class ScanBuffers(NamedTuple):
    """One thread's scratch buffers, since kernels do not allocate. All but the last are (width,)."""

    zeros: Array  # Never written.
    missing: Array  # The totals of the rows with a missing value.
    non_missing: Array
    left: Array  # The totals on the left of the split that is being scored.
    left_count: Array  # int64: the totals on each side, for unweighted rows.
    right_count: Array
    class_terms: Array  # Each class's term in the entropy of both sides.
    n_log_n_table: Array  # From `build_n_log_n_table`, shared by all threads.

    @staticmethod
    def allocate(width: int, n_log_n: Array) -> ScanBuffers:
        padding = 16  # Keeps this thread's counters off the other threads' cache lines.
        block = np.zeros(7 * width + 2 * padding)[padding:-padding].reshape(7, width)
        zeros, missing, non_missing, left, class_terms = block[:5]
        left_count, right_count = block[5:].view(np.int64)
        return ScanBuffers(zeros, missing, non_missing, left, left_count, right_count, class_terms, n_log_n)


class SortedColumns(NamedTuple):
    entries: Array  # int64 (n_slots, capacity). See entries.py.
    slots: Array  # int64 (n_features,): each feature's row of `entries`.
    category_branches: Array  # int32 (n_features, capacity): each candidate's branch per category, from node.start.
    is_category: Array  # bool (n_features,).

    def select_features(self, features: slice) -> SortedColumns:
        return SortedColumns(self.entries, *(by_feature[features] for by_feature in self[1:]))


class RowMoves(NamedTuple):
    """Each row's destination, by its current row index."""

    new_index: Array  # int32: the next row index. For a row that takes all branches, a negative offset from child.stop.
    branch: Array  # int32. Unset for binary splits without fractional rows.
    left_bits: Array  # uint8 bitset of the rows that go left, which replaces both if rows keep their indices; or empty.

    @staticmethod
    def allocate(n_rows: int, settings: SplitSettings) -> RowMoves:
        """Allocate only a bitset, which stays in cache, for unweighted classification with binary splits."""
        if settings.unweighted and not (settings.regression or settings.multiway):
            return RowMoves(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(n_rows // 8 + 1, np.uint8))
        return RowMoves(np.empty(n_rows, np.int32), np.empty(n_rows, np.int32), np.empty(0, np.uint8))


class NodeLevel(NamedTuple):
    nodes: Array  # NODE_DTYPE (n_nodes,).
    counts: Array  # As in `GrownTree.counts`.
    totals: Array  # float64 (n_nodes, width): the contributions of each node's rows, summed by class.
    is_splittable: Array  # bool (n_nodes,): whether the node is impure and large enough to split.
    rows: RowWeights
    dataset_rows: Array  # int32 (n_rows,): maps a row index to its row in the dataset.

    def select_nodes(self, indices: Array) -> NodeLevel:
        nodes, counts, totals, is_splittable = (by_node.take(indices, axis=0) for by_node in self[:4])
        return NodeLevel(nodes, counts, totals, is_splittable, self.rows, self.dataset_rows)


class AppliedSplits(NamedTuple):
    splits: Array  # SPLIT_DTYPE (n_splits,).
    split_categories: Array  # int64 (2, n): the category codes of all the splits, and their branches.
    children: NodeLevel


class PartitionPlan(NamedTuple):
    parents: Array  # NODE_DTYPE, as is `children`.
    candidates: Array  # CANDIDATE_DTYPE, one per parent.
    moves: RowMoves
    children: Array
    is_splittable: Array


NODE_DTYPE = np.dtype(
    [
        ("start", "i8"),  # The node's entries are [start:stop] of every column.
        ("stop", "i8"),
        ("n_samples", "f8"),  # The sum of its rows' sample weights.
        ("split_weight", "f8"),
        ("tolerance", "f8"),  # Scores that differ by less are ties.
        ("gain_per_bit", "f8"),  # The gain that equals one bit of evidence at this node, under the criterion.
    ]
)

# The best split of one node on one feature. There is none if `branches` is 0.
CANDIDATE_DTYPE = np.dtype(
    [
        ("gain", "f8"),  # Summed over the node's rows, not averaged.
        ("split_information", "f8"),
        ("branches", "i4"),
        ("n_known", "i4"),  # The number of non-missing entries.
        ("cut", "i4"),  # The number of entries in branch 0 or, if categorical, of categories present.
        ("missing", "i4"),  # The branch of the missing entries, or NO_MISSING or ALL_BRANCHES.
    ]
)
NO_MISSING = -1
ALL_BRANCHES = -2

# An applied split. The threshold lies between dataset rows `below` and `above`; `above` is -1 for "is missing".
SPLIT_DTYPE = np.dtype([(name, "i8") for name in ("below", "above", "missing", "unseen", "n_categories")])

TIE_TOLERANCE = 1e-10  # A node's tolerance, as a fraction of its split weight or squared error.
WEIGHT_TOLERANCE = 1e-6  # Sums of fractional rows may fall this far short of a limit and still meet it.
UNPENALIZED_CATEGORIES = 5  # `category_penalty` applies only to categories beyond this count.
VARIANCES_PER_BIT = 1.3862943611198906  # 2 ln 2: under normal errors, the drop in squared error worth one bit.
