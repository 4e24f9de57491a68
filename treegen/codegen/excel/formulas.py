"""The formulas of one row of the scoring sheet: the outputs, and the working columns that they are computed from."""

import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from openpyxl.utils import get_column_letter

from treegen.codegen import ir
from treegen.codegen.excel import inputs
from treegen.codegen.excel.cells import FIRST_SERIAL_DATE, UNIX_EPOCH_SERIAL
from treegen.codegen.excel.rule_tables import RuleTable
from treegen.codegen.outputs import MAX_EXPONENT, OutputColumns
from treegen.codegen.predicates import PredicateRenderer
from treegen.errors import LimitError, UnsupportedModelError
from treegen.model import values
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import SCORE_FEATURE
from treegen.model.schema import Feature

ROW = "\0"  # Stands for the row number. No formula holds this character otherwise.
VALUES_SHEET = "Values"

_MAX_FORMULA_LENGTH = 8_192
_MAX_COLUMNS = 16_384
_MAX_CHAIN_LENGTH = 30  # Excel nests at most 64 functions.
_MAX_ARGUMENTS = 250  # Excel allows 255.
_PLAIN_TEXT = re.compile(r"[ -~]{1,100}")  # Other text is put in a cell, as a formula's strings are limited.


class SheetColumn(NamedTuple):
    heading: str
    formula: str


class FormulaBuilder:
    """The columns are the inputs, then `outputs`, then the name of any invalid input, and then `working`."""

    def __init__(self, model: Ensemble, names: OutputColumns, formats: dict[str, str], tables: list[RuleTable]) -> None:
        """`tables` has the table of the model's rules and, for a policy, then that of its inner model."""
        self._model = model
        self._first_working = len(model.inputs) + len(names.names) + 2
        self._problem = _format_cell(self._first_working - 1)
        self.working: list[SheetColumn] = []
        self.constants: list[list[Any]] = [["text"]]  # The columns of VALUES_SHEET, each with its heading first.
        self._cells: dict[str, str] = {}  # The cell of each input as it was read, by name.
        self._operand_cells: dict[tuple[str, float], str] = {}
        self._renderer = PredicateRenderer(
            formats, "", lambda feature: self._cells[_get_key(feature)], self._format_operand
        )

        scorer = model.scorer
        rules = ir.lower_standalone(model, 0, None, labels_only=False) if model.inner else [[]]
        if scorer.is_standalone:
            terms = ir.lower_standalone(scorer, 0, None, labels_only=False)
        else:
            terms = ir.lower_ensemble(scorer, 0, None, has_slopes=False)
        self._predicates = ir.collect_predicates([*rules, *terms])
        for number, feature in enumerate(model.inputs, 1):
            self._cells[feature.name] = self._add_reading(feature, _format_cell(number))
        problems = (
            f'IF(ISERROR({self._cells[item.name]}),{get_column_letter(number)}$1&" ","")'
            for number, item in enumerate(model.inputs, 1)
        )
        problem = "&".join(problems) or '""'

        if scorer.is_standalone:
            outputs = self._build_rule_outputs(terms[0][0], tables[-1], names)
        else:
            outputs = self._build_points_outputs(terms[0], tables[-1], names)
        if model.inner:
            score = self._add_column("tested score", outputs[names.scores[scorer.event_score_index]])
            self._cells[_get_key(SCORE_FEATURE)] = self._add_column(
                "exact score", self._format_number(SCORE_FEATURE, score)
            )
            outputs |= self._build_rule_outputs(rules[0][0], tables[0], names._replace(scores=[], probabilities=[]))
        self.outputs = [SheetColumn(name, f'IF({self._problem}="",{outputs[name]},NA())') for name in names.names]
        self.outputs.append(SheetColumn("invalid inputs", problem))
        for heading, formula in (*self.outputs, *self.working):
            if len(formula) + 7 * formula.count(ROW) >= _MAX_FORMULA_LENGTH:
                raise LimitError(f"The formula for {heading!r} is over Excel's {_MAX_FORMULA_LENGTH:,} characters.")

    def _add_column(self, heading: str, formula: str) -> str:
        number = self._first_working + len(self.working)
        if number > _MAX_COLUMNS:
            raise LimitError(f"The workbook would need more than Excel's {_MAX_COLUMNS:,} columns.")
        self.working.append(SheetColumn(heading, formula))
        return _format_cell(number)

    def _add_reading(self, feature: Feature, cell: str) -> str:
        markers = self._model.schema.get_missing_markers(feature)
        number = self._format_number(feature, cell) if feature.value_type == "number" else ""
        formula = inputs.format_reading(feature.value_type, cell, map(self._format_text, markers), number)
        return self._add_column(f"{feature.name}, as read", formula)

    def _format_number(self, feature: Feature, cell: str) -> str:
        """Return a formula for the number in `cell`, which Excel compares exactly with each operand of `feature`."""
        key = _get_key(feature)
        operands = sorted(
            {float(x) for item in self._predicates if _get_key(item.feature) == key for x in item.operands}
        )
        for low, high in pairwise(operands):
            if high - low < inputs.MIN_OPERAND_DISTANCE * max(abs(low), abs(high)):
                raise UnsupportedModelError(
                    f"Excel cannot tell {low!r} from {high!r}, in the tests of {feature.name!r}."
                )
        self.constants.append([feature.name, inputs.LOWEST_OPERAND, *operands])
        column = get_column_letter(len(self.constants))
        for row, operand in enumerate(operands, 3):
            self._operand_cells[key, operand] = f"{VALUES_SHEET}!${column}${row}"
        lookup = inputs.format_nearest_operand(cell, f"{VALUES_SHEET}!${column}$2:${column}${len(operands) + 2}")
        return inputs.format_exact_number(cell, self._add_column(f"{feature.name}, nearest threshold", lookup))

    def _format_text(self, text: str) -> str:
        if _PLAIN_TEXT.fullmatch(text) and "_x" not in text:
            return '"' + text.replace('"', '""') + '"'
        texts = self.constants[0]
        if text not in texts[1:]:
            texts.append(text)
        return f"{VALUES_SHEET}!$A${texts.index(text, 1) + 1}"

    def _format_operand(self, feature: Feature, value: Any) -> str:
        if feature.value_type == "text":
            return self._format_text(value)
        if feature.value_type == "number":
            is_short = float(f"{value:.15g}") == value and "e" not in values.format_number(value)
            return values.format_number(value) if is_short else self._operand_cells[_get_key(feature), value]
        if feature.value_type == "month":
            return values.format_month(value).replace("-", "")
        if feature.value_type != "date":
            return str(int(value))
        days, seconds = divmod(int(value), values.SECONDS_PER_DAY)
        if days + UNIX_EPOCH_SERIAL < FIRST_SERIAL_DATE:
            raise UnsupportedModelError(f"Excel has no dates before March 1900, which {feature.name!r} is tested for.")
        day = values.to_datetime(value)
        return f"DATE({day.year},{day.month},{day.day})*{values.SECONDS_PER_DAY}" + (f"+{seconds}" if seconds else "")

    def _add_chain(self, heading: str, block: ir.Block, format_action: Callable[[Any], str], default: str) -> str:
        """Add columns for the result of the first instruction of `block` that holds, and return the first's cell."""
        for item in ir.collect_predicates([[block]]):
            if len(item.operands) > _MAX_ARGUMENTS:
                raise LimitError(f"A test of {item.feature.name!r} has more than Excel's {_MAX_ARGUMENTS} arguments.")
        formula = default
        length = 0
        for line in reversed(self._renderer.render_lines(block, format_action)):
            if length == _MAX_CHAIN_LENGTH or (length and 2 * (len(formula) + len(line.test)) > _MAX_FORMULA_LENGTH):
                formula = self._add_column(f"{heading}, continued", formula)
                length = 0
            formula = f"IF({line.test},{line.answer},{formula})" if line.test else line.answer
            length += 1
        return self._add_column(heading, formula)

    def _build_rule_outputs(self, block: ir.Block, table: RuleTable, names: OutputColumns) -> dict[str, str]:
        rule = self._add_chain(f"matching rule of {table.sheet}", block, lambda action: str(action.rule), "NA()")
        row = self._add_column(f"its row in {table.sheet}", f"MATCH({rule},{table.format_range(0)},0)")
        outputs = {names.prediction: f"INDEX({table.format_range(table.first_output)},{row})"}
        if names.rule:
            outputs[names.rule] = rule
        if names.reason:
            outputs[names.reason] = f'INDEX({table.format_range(len(table.headings) - 1)},{row})&""'
        first_value = table.first_output + bool(self._model.scorer.schema.classes)
        for group in (names.scores, names.probabilities):
            outputs |= {name: f"INDEX({table.format_range(i)},{row})" for i, name in enumerate(group, first_value)}
        return outputs

    def _build_points_outputs(self, blocks: list[ir.Block], table: RuleTable, names: OutputColumns) -> dict[str, str]:
        model = self._model.scorer
        scores = []
        for index, name in enumerate(names.scores):
            cells = [table.format_cell(0, table.first_output + index)]
            for row, (tree, block) in enumerate(zip(model.trees, blocks, strict=True), 1):
                points = table.format_cell(row, table.first_output + index)

                format_points = partial(_format_points, points, tree.rule.value[index], index)
                cells.append(self._add_chain(f"rule {tree.rule.number}", block, format_points, "0"))
            # A long chain adds further columns, so the rules' cells may not be adjacent.
            scores.append(self._add_column(f"total {name}", "+".join(cells)))
        outputs = dict(zip(names.scores, scores, strict=True))
        return outputs | _format_link(model, scores, names, table)


def _format_points(cell: str, unit: float, index: int, action: ir.AddAction) -> str:
    """Return the points of `action` for score `index`. `cell` holds `unit`, which a slope gives for each step."""
    return cell if unit in (0, action.amounts[index]) else f"{action.amounts[index] / unit:.0f}*{cell}"


def _format_link(model: Ensemble, scores: list[str], names: OutputColumns, table: RuleTable) -> dict[str, str]:
    """Return the formulas of a scorecard's prediction and probabilities."""
    transform = model.transform
    scale = table.format_constant("scale")

    def format_exp(exponent: str) -> str:
        return f"EXP(MAX(MIN({exponent},{MAX_EXPONENT}),-{MAX_EXPONENT}))"

    scaled = f"({scores[0]}-{table.format_constant('offset')})/{scale}" if transform.offset else f"{scores[0]}/{scale}"
    if model.schema.is_regression:
        if transform.link == "exp":
            return {names.prediction: format_exp(scaled) + "-1" * transform.minus_one}
        return {names.prediction: f"MAX({scaled},0)" if transform.non_negative else scaled}
    highest = f"MAX({','.join(scores)})"
    labels = [table.format_constant(f"class {number}") for number in range(1, len(model.schema.classes) + 1)]
    if cutoff := transform.cutoff:
        test = f"{scores[transform.cutoff_score_index]}>={table.format_constant('cutoff')}"
        prediction = f"IF({test},{labels[cutoff.positive]},{labels[1 - cutoff.positive]})"
    else:
        position = (
            "MIN(" + ",".join(f"IF({score}={highest},{n},{len(scores)})" for n, score in enumerate(scores, 1)) + ")"
        )
        prediction = f"CHOOSE({position},{','.join(labels)})"
    if transform.link == "logistic":
        signs = ("-", "") if cutoff and cutoff.positive == 0 else ("", "-")
        probabilities = [f"1/(1+{format_exp(sign + scaled)})" for sign in signs]
    else:
        powers = [format_exp(f"({score}-{highest})/{scale}") for score in scores]
        probabilities = [f"{power}/({'+'.join(powers)})" for power in powers]
    return {names.prediction: prediction} | dict(zip(names.probabilities, probabilities, strict=True))


def _get_key(feature: Feature) -> str:
    """Return the name of `feature`, or for a policy's score a key that no column has."""
    return ROW if feature is SCORE_FEATURE else feature.name


def _format_cell(column_number: int) -> str:
    return f"{get_column_letter(column_number)}{ROW}"
