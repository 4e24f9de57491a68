"""Local search for a tree of lower cost than the greedy tree, where cost is loss + alpha × leaf count."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from treegen.data.dataset import Dataset
from treegen.model.structure import Array
from treegen.training.config import ERROR_PENALTY_BITS, TrainingConfig
from treegen.training.tree.auto import mutable_tree
from treegen.training.tree.auto.mutable_tree import MutableNode, build_mutable_tree
from treegen.training.tree.grower import GrownForest, grow_forest
from treegen.training.tree.splitter import InMemorySplitter, SortedSample, iter_root_batches
from treegen.utils.logging import report_progress

_Level = list[tuple[MutableNode, SortedSample]]
_TOP_FEATURES = 5  # Features tried at a node with one criterion.
_TOP_FEATURES_PER_CRITERION = 4  # With two criteria.
# The budget counts work, not time, so results are reproducible. Its unit is one row of one column at one node.
WORK_BUDGET = 250_000_000
_WORK_PER_LEVEL = 60_000
_WORK_PER_NODE = 4_000  # Fixed Python overheads, in the same unit.


class TreeLocalSearch:
    def __init__(
        self, config: TrainingConfig, data: Dataset, entries: Array, alpha: float, margin: float, budget: float
    ) -> None:
        """Prepare a search that accepts a change only if it lowers the cost by `margin` × `alpha`.

        `entries` is int64 (n_features, n_rows): the presorted columns from `build_sorted_entries`.
        """
        # Splitting a node whose loss is below alpha cannot lower the cost.
        if config.loss in ("zero-one", "squared-error") and not config.deviance:
            config = config.with_settings(min_error=alpha)
        elif config.loss == "log" and config.costs is None:
            # Each misclassified row implies at least 2 bits of entropy, which bounds the loss by this factor.
            config = config.with_settings(min_entropy=alpha / (1 + ERROR_PENALTY_BITS / 2))
        self._config = replace(config, max_leaves=None)
        self._data = data
        self._full_sample = SortedSample(np.arange(data.n_rows), entries)
        self._alpha = alpha
        self._margin = margin
        self._budget = budget
        self._work_done = 0.0

    def improve_tree(self, root: MutableNode) -> MutableNode:
        self._prune_subtree(root, self._full_sample.rows)
        level = [(root, self._full_sample)]
        depth = 0
        while level and self._work_done < self._budget:
            report_progress("Searching for a smaller tree", self._work_done, self._budget)
            self._run_lookahead([(node, sample) for node, sample in level if node.loss > self._alpha], depth)
            level = list(self._iter_children(level))
            depth += 1
        self._work_done = 0.0
        self._prune_subtree(root, self._full_sample.rows)
        self._raise_subtrees(root)
        return root

    def _iter_children(self, level: _Level) -> Iterator[tuple[MutableNode, SortedSample]]:
        for node, sample in level:
            if node.split:
                for child, rows in zip(node.children, node.split.partition_rows(self._data, sample.rows), strict=True):
                    if child.loss > self._alpha:
                        yield child, sample.select_rows(rows, self._data.n_rows)

    def _run_lookahead(self, level: _Level, depth: int) -> None:
        """Try other top-ranked features at each node of `level`, each with the greedy subtree that follows from it."""
        config = self._config
        if config.max_depth is not None:
            config = replace(config, max_depth=config.max_depth - depth)
        if not config.try_gain_ratio:
            self._try_features(config, level, range(1, _TOP_FEATURES))
            return
        # Gain ratio tends to isolate small pure groups, which often saves leaves with many classes.
        self._try_features(config, level, range(1, _TOP_FEATURES_PER_CRITERION))
        self._try_features(config.with_settings(gain_ratio=True), level, range(_TOP_FEATURES_PER_CRITERION))

    def _try_features(self, config: TrainingConfig, level: _Level, ranks: range) -> None:
        trials = [(node, sample, rank) for rank in ranks[: len(self._data.columns)] for node, sample in level]
        best: dict[MutableNode, tuple[float, MutableNode, Array]] = {}
        for batch in iter_root_batches(self._data, [sample for _, sample, _ in trials]):
            if self._work_done >= self._budget:
                break
            nodes, samples, root_ranks = zip(*trials[batch], strict=True)
            forest = grow_forest(config, InMemorySplitter(config, self._data, list(samples)), np.array(root_ranks))
            self._work_done += forest.n_rows_scanned * len(self._data.columns) + forest.depth * _WORK_PER_LEVEL
            cost, is_leaf = self._compute_min_costs(forest)
            for root in np.argsort(cost[: len(nodes)], kind="stable").tolist():
                node = nodes[root]
                best_cost = best[node][0] if node in best else node.cost - self._margin * self._alpha
                if cost[root] < best_cost - self._compute_tolerance(node):
                    best[node] = cost[root], build_mutable_tree(forest.extract_tree(root, is_leaf)), samples[root].rows
        for node, (_, subtree, rows) in best.items():
            node.copy_split_from(subtree)
            self._prune_subtree(node, rows)

    def _compute_tolerance(self, node: MutableNode) -> float:
        return 1e-9 * (node.loss + self._alpha)

    def _compute_min_costs(self, forest: GrownForest) -> tuple[Array, Array]:
        """Return the minimum cost of each node's subtree, and whether the node attains it as a leaf."""
        loss = self._config.compute_training_loss(forest.nodes.counts)
        leaf_cost = loss + self._alpha
        penalty = self._config.compute_split_penalty(forest.nodes.n_categories, forest.nodes.counts, loss)
        cost = leaf_cost.copy()
        for splits in reversed(forest.split_nodes_by_level):
            first = forest.first_child[splits]
            cost[splits] = np.minimum(leaf_cost[splits], penalty[splits] + cost[first] + cost[first + 1])
        return cost, cost >= leaf_cost * (1 - 1e-9)

    def _prune_subtree(self, root: MutableNode, rows: Array, *, dry_run: bool = False) -> float:
        """Return the minimum cost of the subtree `root` on `rows`. Unless `dry_run` is set, prune it to that cost."""
        nodes, rows_by_node = mutable_tree.route_subtree_rows(root, self._data, rows)
        self._work_done += len(nodes) * _WORK_PER_NODE + 8 * sum(map(len, rows_by_node))
        counts = mutable_tree.aggregate_node_rows(self._data, rows_by_node)
        losses = self._config.compute_training_loss(counts)
        n_categories = np.array([node.n_categories for node in nodes])
        penalties = self._config.compute_split_penalty(n_categories, counts, losses)
        costs: dict[MutableNode, float] = {}
        for node, loss, penalty in reversed(list(zip(nodes, losses.tolist(), penalties.tolist(), strict=True))):
            leaf_cost = loss + self._alpha
            split_cost = np.inf
            if node.split:
                split_cost = penalty + sum(costs[child] for child in node.children)
            costs[node] = min(leaf_cost, split_cost)
            if not dry_run:
                node.loss = loss
                node.split_penalty = penalty
                node.cost = costs[node]
                if leaf_cost <= split_cost * (1 + 1e-9):
                    node.convert_to_leaf()
        return costs[root]

    def _raise_subtrees(self, root: MutableNode) -> None:
        """Replace a split with a child subtree that has lower cost on all its rows. This merges equivalent branches."""
        queue = [(root, self._full_sample.rows)]
        for node, rows in queue:
            while self._work_done < self._budget / 3 and (splits := [child for child in node.children if child.split]):
                costs = [self._prune_subtree(child, rows, dry_run=True) for child in splits]
                if min(costs) >= node.cost - self._compute_tolerance(node):
                    break
                node.copy_split_from(splits[int(np.argmin(costs))])
                self._prune_subtree(node, rows)
            if node.split:
                queue += zip(node.children, node.split.partition_rows(self._data, rows), strict=True)
        self._prune_subtree(root, self._full_sample.rows)


def prune_to_max_leaves(root: MutableNode, max_leaves: int, alpha: float) -> float:
    """Prune to the minimum-cost subtree within `max_leaves`, and return its cost. Each node's `loss` must be set."""
    min_losses: dict[MutableNode, Array] = {}  # Element i is the minimum loss with i + 1 leaves.
    n_left: dict[MutableNode, Array] = {}  # Element i is how many of those leaves are on the left.
    for node in reversed(root.list_nodes()):
        left, right = (min_losses[child] for child in node.children) if node.split else (np.zeros(0), np.zeros(0))
        losses = np.full(max(1, min(len(left) + len(right), max_leaves)), np.inf)
        losses[0] = node.loss
        n_left[node] = np.zeros(len(losses), np.int64)
        swapped = len(left) > len(right)
        for count, loss in enumerate(right if swapped else left, 1):
            sums = node.split_penalty + loss + (left if swapped else right)[: max(len(losses) - count, 0)]
            improved = np.flatnonzero(sums < losses[count : count + len(sums)])
            losses[count + improved] = sums[improved]
            n_left[node][count + improved] = improved + 1 if swapped else count
        min_losses[node] = losses
    costs = min_losses[root] + alpha * np.arange(1, len(min_losses[root]) + 1)
    queue = [(root, int(np.flatnonzero(costs <= costs.min() * (1 + 1e-9))[0]) + 1)]
    for node, count in queue:
        if count == 1:
            node.convert_to_leaf()
        else:
            queue += zip(node.children, (n_left[node][count - 1], count - n_left[node][count - 1]), strict=True)
    return float(costs.min())
