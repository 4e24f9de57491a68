"""A model's rules as the table of a sheet, from which the formulas read every output."""

import math
from typing import Any, NamedTuple

from openpyxl.utils import get_column_letter

from treegen.codegen.excel.cells import MAX_TEXT_LENGTH
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import format_conjuncts

HEADING_ROW = 5  # The rows above it describe the model.


class RuleTable(NamedTuple):
    sheet: str
    headings: list[str]
    rows: list[list[Any]]
    constants: dict[str, Any]  # They follow the table, after an empty row.

    @property
    def first_output(self) -> int:
        """The index of the first column after the rule's number and conditions."""
        return 2

    def format_cell(self, row: int, column: int) -> str:
        return f"{self.sheet}!${get_column_letter(column + 1)}${HEADING_ROW + 1 + row}"

    def format_range(self, column: int) -> str:
        return f"{self.format_cell(0, column)}:{self.format_cell(len(self.rows) - 1, column).partition('!')[2]}"

    def format_constant(self, name: str) -> str:
        return self.format_cell(len(self.rows) + 1 + list(self.constants).index(name), self.first_output)


def build_rule_table(model: Ensemble, sheet: str) -> RuleTable:
    return _build_outcome_table(model, sheet) if model.is_standalone else _build_points_table(model, sheet)


def _join_conditions(conditions: list[str], default: str) -> str:
    return " and ".join(conditions)[:MAX_TEXT_LENGTH] or default


def _build_outcome_table(model: Ensemble, sheet: str) -> RuleTable:
    tree = model.tree
    classes = () if model.inner else model.schema.classes
    texts = model.settings.reason_texts
    rows = []
    for leaf in tree.traversal.leaves:
        number = tree.rule_numbers[leaf]
        conditions = _join_conditions(format_conjuncts(model.schema, tree.compute_formula(leaf)), "otherwise")
        probabilities = tree.value[leaf].tolist() if classes else []
        rows.append(
            [number, conditions, tree.predictions[leaf], *probabilities, *([texts.get(number)] if texts else [])]
        )
    headings = ["rule", "if", "prediction", *(f"probability of {label}" for label in classes)]
    return RuleTable(sheet, headings + ["because"] * bool(texts), rows, {})


def _build_points_table(model: Ensemble, sheet: str) -> RuleTable:
    transform = model.transform
    classes = model.schema.classes
    rows: list[list[Any]] = [[None, "to start with", *transform.base]]
    for tree in model.trees:
        conditions = _join_conditions(tree.rule.format_conditions(), "always")
        rows.append([tree.rule.number, conditions, *tree.rule.value.tolist()])
    constants: dict[str, Any] = {"scale": float(transform.scale)}
    if transform.offset:
        constants["offset"] = transform.offset
    if cutoff := transform.cutoff:  # The lowest total that passes it.
        constants["cutoff"] = math.ceil(cutoff.score) if cutoff.inclusive else math.floor(cutoff.score) + 1
    constants |= {f"class {number}": label for number, label in enumerate(classes, 1)}
    headings = ["points"] if model.n_scores == 1 else [f"points for {label}" for label in classes]
    return RuleTable(sheet, ["rule", "if", *headings], rows, constants)
