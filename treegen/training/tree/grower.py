"""Level-wise tree growth, used by every algorithm, in memory or in a database."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from treegen import limits
from treegen.model.counts import MAX_COMPETITORS
from treegen.model.structure import LEAF, Array, compute_offsets
from treegen.training.config import TrainingConfig
from treegen.training.tree.grown_tree import GrownTree
from treegen.training.tree.kernels.ranking import rank_features
from treegen.training.tree.kernels.records import SPLIT_DTYPE, AppliedSplits, NodeLevel


class Splitter(Protocol):
    """Finds and applies splits. `InMemorySplitter` documents the methods; only a database calls `build_forest`."""

    level: NodeLevel

    def find_candidates(self, node_indices: Array, build_forest: Callable[[], GrownForest]) -> Array: ...
    def apply_splits(self, node_indices: Array, features: Array, candidates: Array) -> AppliedSplits: ...
    def compute_thresholds(self, features: Array, splits: Array) -> Array: ...


class GrownForest(NamedTuple):
    """Trees grown in one batch. Their nodes share one set of arrays, with the roots first."""

    nodes: GrownTree
    first_child: Array
    n_roots: int
    split_nodes_by_level: list[Array]
    n_rows_scanned: int  # The rows searched, summed over the levels.

    @property
    def depth(self) -> int:
        return len(self.split_nodes_by_level)

    def extract_tree(self, root: int, is_leaf: Array | None = None) -> GrownTree:
        n_children = self.nodes.n_children if is_leaf is None else np.where(is_leaf, 0, self.nodes.n_children)
        return self.nodes.extract_subtree(root, self.first_child, n_children)


class ForestBuilder:
    """Accumulates nodes, indexed level by level from the roots."""

    def __init__(self, config: TrainingConfig, splitter: Splitter) -> None:
        self.config = config
        self.splitter = splitter
        self.n_roots = self.n_nodes = len(splitter.level.counts)
        self.n_rows_scanned = 0
        self.counts = [splitter.level.counts]
        empty = np.zeros(0, np.int64)
        # These lists hold one array per level, describing its splits.
        self.split_nodes = [empty]
        self.n_children = [empty]
        self.rankings = [empty.reshape(0, 1 + MAX_COMPETITORS)]
        self.scores = [np.zeros((0, 1 + MAX_COMPETITORS))]
        self.splits = [np.zeros(0, SPLIT_DTYPE)]
        self.split_categories = [empty.reshape(2, 0)]

    def build_forest(self) -> GrownForest:
        split_nodes = np.concatenate(self.split_nodes)
        ranking = np.concatenate(self.rankings)
        scores = np.concatenate(self.scores)
        # Concatenating structured arrays is slow, so they are viewed as int64.
        splits = np.concatenate([level.view(np.int64) for level in self.splits]).view(SPLIT_DTYPE)
        categories = np.concatenate(self.split_categories, axis=1)
        counts = np.concatenate(self.counts)

        def expand_to_nodes(values: Array, leaf_value: float = 0) -> Array:
            expanded = np.full((self.n_nodes, *values.shape[1:]), leaf_value, values.dtype)
            expanded[split_nodes] = values
            return expanded

        totals = self.config.apply_class_weights(counts)
        best = scores[:, :1]
        relative_scores = np.where((ranking[:, 1:] >= 0) & (best > 0), scores[:, 1:] / np.where(best > 0, best, 1), 0.0)
        forest = GrownTree(
            self.config.schema,
            feature=expand_to_nodes(ranking[:, 0], LEAF),
            threshold=expand_to_nodes(self.splitter.compute_thresholds(ranking[:, 0], splits), np.nan),
            n_children=expand_to_nodes(np.concatenate(self.n_children)),
            missing_branch=expand_to_nodes(splits["missing"]),
            unseen_branch=expand_to_nodes(np.where(splits["n_categories"] > 0, splits["unseen"], 0)),
            n_categories=expand_to_nodes(splits["n_categories"]),
            category_codes=categories[0],
            category_branches=categories[1],
            totals=totals,
            counts=counts,
            prediction=self.config.compute_predictions(totals),
            competitors=expand_to_nodes(ranking[:, 1:], -1),
            competitor_scores=expand_to_nodes(relative_scores),
        )
        first_child = compute_offsets(forest.n_children) + self.n_roots
        return GrownForest(forest, first_child, self.n_roots, self.split_nodes[1:], self.n_rows_scanned)


def grow_trees(config: TrainingConfig, splitter: Splitter) -> Iterator[GrownTree]:
    forest = grow_forest(config, splitter)
    for root in range(forest.n_roots):
        yield prune_best_first(config, forest.nodes if forest.n_roots == 1 else forest.extract_tree(root))


def grow_forest(config: TrainingConfig, splitter: Splitter, root_ranks: Array | None = None) -> GrownForest:
    """Grow all roots. With `root_ranks`, (n_roots,), each root splits on the feature of that rank, where 0 is best."""
    settings = config.settings
    features = config.schema.features
    builder = ForestBuilder(config, splitter)
    # C4.5 excludes features with at least 0.3 categories per row from its average gain.
    is_high_cardinality = np.array([len(f.categories) >= 0.3 * splitter.level.counts[0].sum() for f in features], bool)
    is_in_average_gain = ~is_high_cardinality | is_high_cardinality.all()
    max_depth = min(limit for limit in (config.max_depth, config.max_leaves, np.inf) if limit is not None)
    level_start = 0
    is_splittable = splitter.level.is_splittable
    depth = 0
    is_used = np.zeros((builder.n_roots, len(features)), bool)  # The features on each node's path.
    bound = _BestFirstBound(config, builder.n_roots)
    while depth < max_depth and len(active := is_splittable.nonzero()[0]):
        candidates = splitter.find_candidates(active, builder.build_forest)
        builder.n_rows_scanned += int((splitter.level.nodes["stop"] - splitter.level.nodes["start"]).sum())
        if config.use_features_once:
            candidates["branches"][is_used[active].T] = 0
        ranking, scores = rank_features(
            candidates, splitter.level.nodes, settings, is_in_average_gain, 1 + MAX_COMPETITORS
        )
        if root_ranks is not None and depth == 0:
            top_k, _ = rank_features(
                candidates, splitter.level.nodes, settings, is_in_average_gain, root_ranks.max() + 1
            )
            ranking[:, 0] = top_k[np.arange(len(active)), root_ranks[active]]
        selected = bound.filter_reachable((ranking[:, 0] >= 0).nonzero()[0], active, candidates, ranking)
        if not len(selected):
            break
        best_features = ranking[selected, 0]
        best_candidates = candidates.take(best_features * len(active) + selected)
        n_children = best_candidates["branches"]
        applied = splitter.apply_splits(selected, best_features, best_candidates)

        builder.split_nodes.append(level_start + active[selected])
        builder.rankings.append(ranking.take(selected, axis=0))
        builder.scores.append(scores.take(selected, axis=0))
        builder.n_children.append(n_children)
        builder.splits.append(applied.splits)
        builder.split_categories.append(applied.split_categories)
        builder.counts.append(applied.children.counts)
        if config.use_features_once:
            is_used = is_used[active[selected]]
            is_used[np.arange(len(selected)), best_features] = True
            is_used = is_used.repeat(n_children, axis=0)
        level_start = builder.n_nodes
        is_splittable = applied.children.is_splittable
        depth += 1
        builder.n_nodes += len(is_splittable)
        max_leaves = limits.MAX_LEAVES * builder.n_roots
        limits.check_limit(builder.n_nodes // 2, max_leaves, "Leaves", "Set --min-leaf or --max-depth.")
    return builder.build_forest()


class _BestFirstBound:
    """Skips the splits that best-first growth cannot reach within `max_leaves`.

    Best-first growth takes splits in order of the minimum gain on their path, so only the top max_leaves - 1 matter.
    """

    def __init__(self, config: TrainingConfig, n_roots: int) -> None:
        applies = n_roots == 1 and not config.settings.multiway and not config.settings.cut_penalty
        self._max_splits = config.max_leaves - 1 if applies and config.max_leaves else 0
        self._min_path_gain = np.full(1, np.inf)
        self._top_gains = np.zeros(0)

    def filter_reachable(self, selected: Array, active: Array, candidates: Array, ranking: Array) -> Array:
        if not (self._max_splits and len(selected)):
            return selected
        min_gain = np.minimum(self._min_path_gain[active[selected]], candidates["gain"][ranking[selected, 0], selected])
        self._top_gains = np.sort(np.concatenate([self._top_gains, min_gain]))[-self._max_splits :]
        reachable = min_gain >= self._top_gains[0]
        self._min_path_gain = min_gain[reachable].repeat(2)
        return selected[reachable]


def prune_best_first(config: TrainingConfig, tree: GrownTree) -> GrownTree:
    """Return `tree` within `config.max_leaves`, keeping splits in descending order of gain while they fit."""
    if config.max_leaves is None or tree.n_leaves <= config.max_leaves:
        return tree
    impurity = config.compute_impurity(tree)
    gain = impurity - np.bincount(tree.parent[1:], impurity[1:], tree.n_nodes)
    is_leaf = np.ones(tree.n_nodes, bool)
    n_leaves = 1
    heap = [(0.0, 0)]
    while heap and n_leaves < config.max_leaves:
        _, node = heapq.heappop(heap)
        if tree.n_children[node] and n_leaves + tree.n_children[node] - 1 <= config.max_leaves:
            is_leaf[node] = False
            n_leaves += tree.n_children[node] - 1
            for child in tree.get_children(node):
                heapq.heappush(heap, (-gain[child], child))
    return tree.prune_at(is_leaf)
