"""The tree that training works on, with the statistics that growth and pruning need, and the result of a fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treegen.model.counts import WEIGHT
from treegen.model.metadata import PruningPathEntry
from treegen.model.structure import Array, TreeStructure
from treegen.model.tree import NodeStatistics, Tree


@dataclass(frozen=True, eq=False)
class GrownTree(TreeStructure):
    totals: Array  # float64 (n_nodes, ...), as in model/counts.py. Normalized class totals are the probabilities.
    counts: Array  # The same for the training rows that reach the node, without class weights or fractional rows.
    prediction: Array  # (n_nodes,): the predicted class index or value.
    competitors: Array  # int64 (n_nodes, MAX_COMPETITORS): the next best features at each split, or -1.
    competitor_scores: Array  # float64, same shape: their scores as fractions of the split feature's score.

    @cached_property
    def support(self) -> Array:
        """The training weight that reaches each node."""
        return self.counts[:, WEIGHT] if self.schema.is_regression else self.counts.sum(axis=1)

    @cached_property
    def probabilities(self) -> Array:
        sums = self.totals.sum(axis=1, keepdims=True)
        return self.totals / np.where((sums == 0) | (np.abs(sums - 1) < 1e-12), 1, sums)

    def _take_node_fields(self, nodes: Array, is_split: Array) -> dict[str, Any]:
        return {
            "totals": self.totals[nodes],
            "counts": self.counts[nodes],
            "prediction": self.prediction[nodes],
            "competitors": np.where(is_split[:, None], self.competitors[nodes], -1),
            "competitor_scores": np.where(is_split[:, None], self.competitor_scores[nodes], 0.0),
        }

    def to_tree(self) -> Tree:
        competitors = {"competitors": self.competitors, "competitor_scores": self.competitor_scores}
        return Tree(
            **self.get_structure_fields(),
            value=self.prediction[:, None] if self.schema.is_regression else self.probabilities,
            class_indices=None if self.schema.is_regression else self.prediction,
            statistics=NodeStatistics.from_counts(self.counts, is_regression=self.schema.is_regression, **competitors),
            follows_majority=True,
        )


class TreeFit(NamedTuple):
    tree: GrownTree
    pruning_description: str
    pruning_path: tuple[PruningPathEntry, ...] = ()
    metric_name: str = ""  # The metric of the scores in `pruning_path`.
    smoothing: float = 0.0
    clip_bounds: tuple[float, float] | None = None
