"""Running local search (choosing its rows, alpha and budget), and finding the competitor features of its result."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.model.counts import MAX_COMPETITORS, compute_impurity
from treegen.model.structure import Array
from treegen.training.config import TrainingConfig
from treegen.training.folds import RowGroups
from treegen.training.tree.auto.distillation import generate_distillation_data
from treegen.training.tree.auto.local_search import WORK_BUDGET, TreeLocalSearch, prune_to_max_leaves
from treegen.training.tree.auto.mutable_tree import MutableNode, build_mutable_tree, finalize_tree
from treegen.training.tree.grower import grow_trees
from treegen.training.tree.grown_tree import GrownTree
from treegen.training.tree.kernels.ranking import rank_features
from treegen.training.tree.pruning.cost_complexity import PruningPath, compute_pruning_path
from treegen.training.tree.pruning.selection import PruningResult
from treegen.training.tree.pruning.validation import compute_relative_size
from treegen.training.tree.splitter import InMemorySplitter, SortedSample, build_sorted_entries

# A change must lower the cost by this multiple of alpha, or it would mostly fit noise.
DEFAULT_MARGIN = 0.5
LOG_LOSS_MARGIN = 0.2
DISTILLATION_MARGIN = 0.1
# Alpha was validated on greedy trees. A search that minimizes errors overfits more, so it uses a higher alpha.
ALPHA_MULTIPLIER = 1.5
# On an expensive table the budget tapers, so that a few more rows cost no quality. Past this size no step fits in it.
_MAX_RELATIVE_SIZE = 3.0
_ALPHA_FACTORS = (1, 0.6, 0.3)  # With max_leaves, pruning a larger tree often gives a better result.


class _RefinementContext(NamedTuple):
    config: TrainingConfig
    data: Dataset
    entries: Array
    greedy_tree: GrownTree
    path: PruningPath
    margin: float

    def run_search(self, start_alpha: float, alpha: float, budget: float) -> MutableNode:
        search = TreeLocalSearch(self.config, self.data, self.entries, alpha * self.path.root_loss, self.margin, budget)
        initial_tree = self.greedy_tree.prune_at(self.path.compute_leaf_mask(start_alpha))
        return search.improve_tree(build_mutable_tree(initial_tree))


def refine_tree(
    result: PruningResult, data: Dataset, entries: Array, max_leaves: int | None, seed: int, row_groups: RowGroups
) -> GrownTree:
    """Return the best tree that local search finds at the alpha selected in `result`, within `max_leaves`."""
    if result.n_leaves == 1 or max_leaves == 1:
        return result.prune_at_alpha(np.inf)
    relative_size = 1.0 if max_leaves else max(compute_relative_size(data), 1.0)
    if relative_size > _MAX_RELATIVE_SIZE:
        return result.tree
    context = _build_context(result, data, entries, seed, row_groups)
    alpha = context.path.find_alpha(result.n_leaves)
    if max_leaves and max_leaves < result.n_leaves:
        root = _search_with_max_leaves(context, max_leaves, alpha if result.selected_index > 0 else 0.0)
    else:
        has_errors = result.config.loss == "zero-one" and result.curve.fold_loss[:, result.selected_index].any()
        if has_errors and not max_leaves and alpha * ALPHA_MULTIPLIER < context.path.node_alpha[0]:
            alpha *= ALPHA_MULTIPLIER
        root = context.run_search(alpha, alpha, WORK_BUDGET / relative_size**2)
        limit = max_leaves or result.max_leaves
        if len(root.list_nodes()) >= 2 * limit:
            prune_to_max_leaves(root, int(limit), 0.0)
    tree, rows_by_node = finalize_tree(result.config, root, data)
    return add_competitors(result.config, data, entries, tree, rows_by_node)


def _search_with_max_leaves(context: _RefinementContext, max_leaves: int, min_alpha: float) -> MutableNode:
    """Search at several alphas, prune those trees and the greedy tree to `max_leaves`, and return the cheapest."""
    alpha = context.path.find_alpha(max_leaves)
    budget = WORK_BUDGET / len(_ALPHA_FACTORS)
    roots = [context.run_search(alpha * factor, alpha * factor, budget) for factor in _ALPHA_FACTORS]
    roots.append(context.run_search(context.path.find_alpha(4 * max_leaves) / 2, 0.0, 0))
    costs = [prune_to_max_leaves(root, max_leaves, min_alpha * context.path.root_loss) for root in roots]
    return roots[int(np.argmin(costs))]


def _build_context(
    result: PruningResult, data: Dataset, entries: Array, seed: int, groups: RowGroups
) -> _RefinementContext:
    config = result.config
    synthetic = None
    # The forest is scored out of bag, which grouped rows would bias upward.
    if config.schema.is_regression and not config.deviance and result.is_validated and groups.group_ids is None:
        rng = np.random.default_rng([seed, 2])
        synthetic = generate_distillation_data(config, data, entries, result.curve.validation_loss.min(), rng)
    if synthetic is None:
        margin = LOG_LOSS_MARGIN if config.loss == "log" else DEFAULT_MARGIN
        return _RefinementContext(config, data, entries, result.full_tree, result.path, margin)
    scale = synthetic.n_rows / data.n_rows
    config = config.with_settings(
        cut_penalty=0.0,
        category_penalty=config.settings.category_penalty * scale,
        min_leaf=config.settings.min_leaf * scale,
        min_split=config.settings.min_split * scale,
    )
    entries = build_sorted_entries(synthetic)
    sample = SortedSample(np.arange(synthetic.n_rows), entries)
    (greedy_tree,) = grow_trees(config, InMemorySplitter(config, synthetic, [sample]))
    path = compute_pruning_path(config, greedy_tree)
    return _RefinementContext(config, synthetic, entries, greedy_tree, path, DISTILLATION_MARGIN)


def add_competitors(
    config: TrainingConfig, data: Dataset, entries: Array, tree: GrownTree, rows_by_node: list[Array]
) -> GrownTree:
    """Return `tree` with the best other features at each split. After lookahead, these may outscore the split."""
    config = config.with_settings(cut_penalty=0.0)
    impurity = config.compute_impurity(tree)
    splits = np.flatnonzero(tree.n_children)
    split_weight = tree.support if config.schema.is_regression else tree.counts @ config.split_class_weight
    children = tree.first_child[splits, None] + [0, 1]
    gain = impurity[splits] - impurity[children].sum(axis=1)
    by_ratio = config.settings.gain_ratio
    score = gain / (compute_impurity(split_weight[children], use_entropy=True) if by_ratio else split_weight[splits])
    samples = {0: SortedSample(rows_by_node[0], entries)}
    ranking = np.empty((len(splits), MAX_COMPETITORS), np.int64)
    scores = np.empty((len(splits), MAX_COMPETITORS))
    for level in tree.depth_slices[:-1]:
        indices = np.flatnonzero((splits >= level.start) & (splits < level.stop))
        if level.start:
            samples = {
                node: samples[tree.parent[node]].select_rows(rows_by_node[node], data.n_rows)
                for node in splits[indices].tolist()
            }
        splitter = InMemorySplitter(config, data, list(samples.values()))
        candidates = splitter.find_candidates(np.arange(len(indices)))
        candidates["branches"][tree.feature[splits[indices]], np.arange(len(indices))] = 0
        span = slice(indices[0], indices[-1] + 1)
        is_in_average_gain = np.ones(len(candidates), bool)
        nodes = splitter.level.nodes
        ranking[span], scores[span] = rank_features(
            candidates, nodes, config.settings, is_in_average_gain, MAX_COMPETITORS
        )
    competitors = tree.competitors.copy()
    relative_scores = tree.competitor_scores.copy()
    competitors[splits] = np.where(score[:, None] > 0, ranking, -1)
    relative_scores[splits] = np.where(competitors[splits] >= 0, scores, 0) / np.where(score > 0, score, 1)[:, None]
    return replace(tree, competitors=competitors, competitor_scores=relative_scores)
