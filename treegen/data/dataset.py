"""An encoded table, which is the input of every training algorithm."""

from dataclasses import dataclass, replace

import numpy as np

from treegen.model.schema import Schema
from treegen.model.structure import Array


@dataclass(frozen=True)
class Dataset:
    schema: Schema
    columns: list[Array]  # The encoded values of each feature, float64 (n_rows,). NaN is missing.
    y: Array  # (n_rows,): int64 class indices, or float64 regression targets.
    weight: Array | None = None  # Positive float64 (n_rows,). None means that every weight is 1.
    weights_are_counts: bool = False  # A row of weight 3 stands for three rows. Otherwise the weights average 1.
    group: Array | None = None  # float64 (n_rows,) group codes, or NaN. Validation keeps each group in one fold.

    @property
    def n_rows(self) -> int:
        return len(self.y)

    @property
    def weights(self) -> Array:
        return np.ones(self.n_rows) if self.weight is None else self.weight

    def take(self, rows: Array) -> Dataset:
        return replace(
            self,
            columns=[column[rows] for column in self.columns],
            y=self.y[rows],
            weight=None if self.weight is None else self.weight[rows],
            group=None if self.group is None else self.group[rows],
        )
