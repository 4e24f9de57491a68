"""One rule of a tree or a rule list."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from treegen.model.formulas import Formula

if TYPE_CHECKING:
    from treegen.model.tree import Tree


@dataclass(frozen=True, eq=False)
class Rule:
    number: int
    tree: Tree
    leaf: int

    def compute_formula(self) -> Formula:
        return self.tree.compute_formula(self.leaf)
