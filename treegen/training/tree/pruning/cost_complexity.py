"""Cost-complexity pruning: the subtrees that minimize loss + alpha × leaf count."""

from typing import NamedTuple

import numpy as np

from treegen.jit.decorators import jit_kernel
from treegen.model.structure import Array
from treegen.training.config import TrainingConfig
from treegen.training.tree.grown_tree import GrownTree

_RELATIVE_TOLERANCE = 1e-9


class PruningPath(NamedTuple):
    """All the optimal subtrees of a tree. Alpha is a fraction of the root's loss, like rpart's cp."""

    parent: Array
    node_alpha: Array  # float64 (n_nodes,): the alpha from which each node is a leaf or removed.
    root_loss: float

    def compute_alphas(self) -> Array:
        """Return the alphas at which the optimal subtree changes, ascending from 0."""
        alphas = np.unique(np.append(self.node_alpha, 0.0))
        return alphas[np.append(True, np.diff(alphas) > _RELATIVE_TOLERANCE * alphas[1:])]

    def find_alpha(self, max_leaves: int) -> float:
        """Return the midpoint of the alphas that give the largest optimal subtree within `max_leaves`."""
        alphas = self.compute_alphas()
        index = int(np.argmax(self.count_leaves(alphas) <= max_leaves))
        if index + 1 == len(alphas):
            return float(alphas[index])
        return float(np.sqrt(alphas[index] * alphas[index + 1]) or alphas[index + 1] / 2)

    def compute_leaf_mask(self, alpha: float) -> Array:
        """Return whether each node is a leaf or removed in the optimal subtree at `alpha`."""
        return self.node_alpha <= alpha * (1 + 2 * _RELATIVE_TOLERANCE)

    def count_leaves(self, alphas: Array) -> Array:
        return self.sum_over_leaves(np.ones(len(self.node_alpha)), alphas).round().astype(int)

    def sum_over_leaves(self, values: Array, alphas: Array) -> Array:
        """Sum `values`, (n_nodes,), over the optimal subtree's leaves at each of the ascending `alphas`."""
        first = np.searchsorted(alphas * (1 + 2 * _RELATIVE_TOLERANCE), self.node_alpha)
        last = first[self.parent]
        last[0] = len(alphas)
        is_ever_leaf = first < last
        changes = np.bincount(first[is_ever_leaf], values[is_ever_leaf], len(alphas) + 1)
        return (changes - np.bincount(last[is_ever_leaf], values[is_ever_leaf], len(alphas) + 1)).cumsum()[:-1]


def compute_pruning_path(config: TrainingConfig, tree: GrownTree) -> PruningPath:
    loss = np.ascontiguousarray(config.compute_training_loss(tree.counts))
    split_penalty = config.compute_split_penalty(tree.n_categories, tree.counts, loss)
    alpha = np.zeros(tree.n_nodes)
    stack = np.empty(tree.n_nodes, np.int64)
    _compute_node_alphas(tree.first_child, tree.n_children, loss, split_penalty, stack, alpha)
    return PruningPath(tree.parent, alpha / loss[0] if loss[0] > 0 else alpha, float(loss[0]))


@jit_kernel
def _compute_node_alphas(
    first_child: Array, n_children: Array, loss: Array, split_penalty: Array, stack: Array, alpha: Array
) -> None:
    """Fill `alpha` with the maximum loss reduction per added leaf over all the subtrees of each node.

    Dinkelbach's method: the reduction per leaf of the optimal subtree at one estimate is the next estimate. The
    estimates increase, and converge in a few iterations.
    """
    for node in range(len(alpha) - 1, -1, -1):
        estimate = np.inf
        previous_leaves = 0
        while n_children[node]:
            stack[0] = node
            stack_size = 1
            n_leaves = 0
            subtree_loss = 0.0
            while stack_size:
                stack_size -= 1
                descendant = stack[stack_size]
                if descendant == node or alpha[descendant] > estimate:
                    subtree_loss += split_penalty[descendant]
                    for child in range(first_child[descendant], first_child[descendant] + n_children[descendant]):
                        stack[stack_size] = child
                        stack_size += 1
                else:
                    n_leaves += 1
                    subtree_loss += loss[descendant]
            reduction = loss[node] - subtree_loss
            per_leaf = reduction / (n_leaves - 1) if reduction > _RELATIVE_TOLERANCE * loss[node] else 0.0
            if previous_leaves and per_leaf <= estimate:
                break
            estimate = per_leaf
            previous_leaves = n_leaves
            alpha[node] = estimate
    for node in range(len(alpha)):
        for child in range(first_child[node], first_child[node] + n_children[node]):
            alpha[child] = min(alpha[child], alpha[node])
