"""Assembles the workbook: a sheet of inputs with their formulas, the rules, and the values that the formulas test."""

from dataclasses import replace
from typing import Any

from openpyxl import Workbook
from openpyxl.formatting.rule import FormulaRule
from openpyxl.styles import Font, PatternFill
from openpyxl.utils import get_column_letter

from treegen.codegen.excel.cells import write_value
from treegen.codegen.excel.formulas import ROW, VALUES_SHEET, FormulaBuilder
from treegen.codegen.excel.inputs import NUMBER_FORMATS
from treegen.codegen.excel.rule_tables import HEADING_ROW, RuleTable, build_rule_table
from treegen.codegen.outputs import OutputColumns, build_output_columns
from treegen.errors import UnsupportedModelError
from treegen.model.captions import describe_model, describe_scores
from treegen.model.ensemble import Ensemble
from treegen.options import EmitOptions

N_INPUT_ROWS = 200  # The rows that have formulas. Users fill them down for more.

_OUTPUT_FILL = PatternFill("solid", fgColor="DDEBF7")
_COLUMN_WIDTH = 18


def build_output_names(model: Ensemble) -> OutputColumns:
    """Return the names of the output columns. A workbook has every output."""
    options = EmitOptions(probabilities=bool(model.scorer.schema.classes))
    options = replace(options, rule_number=model.is_standalone)
    return build_output_columns(model, [feature.name for feature in model.inputs], options)


def build_workbook(model: Ensemble, formats: dict[str, str], header: str) -> Any:
    """`formats` is the backend's [tests] table, and `header` the line that identifies the model."""
    scorer = model.scorer
    if not (scorer.is_standalone or scorer.has_integer_scores) or scorer.transform.calibration:
        raise UnsupportedModelError(
            "Excel rounds a sum that nearly cancels, so it takes a tree, a rule list or a scorecard with integer "
            f"points, or a policy around one; got kind={scorer.kind!r} with fractional scores."
        )
    if scorer.max_abs_score >= 1e14 and scorer.has_points:
        raise UnsupportedModelError(f"Excel's 15 digits cannot hold totals up to {scorer.max_abs_score:g} exactly.")
    parts = {"Rules": model} | ({"Model": scorer} if model.inner else {})
    tables = [build_rule_table(part, name) for name, part in parts.items()]
    formulas = FormulaBuilder(model, build_output_names(model), formats, tables)
    workbook = Workbook()
    workbook.properties.creator = "treegen"
    _write_scoring_sheet(workbook.worksheets[0], model, formulas)
    for table, part in zip(tables, parts.values(), strict=True):
        remark = describe_scores(part) if part.has_points else "The first rule that matches a row decides."
        _write_rule_sheet(workbook.create_sheet(table.sheet), table, [header, describe_model(part), remark])
    sheet = workbook.create_sheet(VALUES_SHEET)
    for column, constants in enumerate(formulas.constants, 1):
        for row, value in enumerate(constants, 1):
            write_value(sheet.cell(row, column), value)
    return workbook


def _write_headings(sheet: Any, row: int, headings: list[str]) -> None:
    for column, heading in enumerate(headings, 1):
        write_value(sheet.cell(row, column), heading)
        sheet.cell(row, column).font = Font(bold=True)
        sheet.column_dimensions[get_column_letter(column)].width = _COLUMN_WIDTH
    sheet.freeze_panes = f"A{row + 1}"


def _write_scoring_sheet(sheet: Any, model: Ensemble, formulas: FormulaBuilder) -> None:
    sheet.title = "Score"
    n_inputs = len(model.inputs)
    computed = [*formulas.outputs, *formulas.working]
    _write_headings(sheet, 1, [feature.name for feature in model.inputs] + [column.heading for column in computed])
    for row in range(2, N_INPUT_ROWS + 2):
        for number, feature in enumerate(model.inputs, 1):
            sheet.cell(row, number).number_format = NUMBER_FORMATS.get(feature.value_type, "General")
        for number, column in enumerate(computed, n_inputs + 1):
            sheet.cell(row, number).value = "=" + column.formula.replace(ROW, str(row))
    last_output = n_inputs + len(formulas.outputs)
    for number in range(n_inputs + 1, last_output + 1):
        sheet.cell(1, number).fill = _OUTPUT_FILL
    first, last = get_column_letter(last_output + 1), get_column_letter(n_inputs + len(computed))
    sheet.column_dimensions.group(first, last)
    if n_inputs:  # An empty row is scored as missing in every input, so its outputs are only dimmed.
        is_empty = FormulaRule(formula=[f"COUNTA($A2:${get_column_letter(n_inputs)}2)=0"], font=Font(color="BFBFBF"))
        sheet.conditional_formatting.add(f"{get_column_letter(n_inputs + 1)}2:{last}{N_INPUT_ROWS + 1}", is_empty)


def _write_rule_sheet(sheet: Any, table: RuleTable, remarks: list[str]) -> None:
    for row, remark in enumerate(remarks, 1):
        write_value(sheet.cell(row, 1), remark)
    _write_headings(sheet, HEADING_ROW, table.headings)
    sheet.column_dimensions["A"].width = 8
    sheet.column_dimensions["B"].width = 80
    constants = [[None, name, value] for name, value in table.constants.items()]
    for row, cells in enumerate([*table.rows, [], *constants], HEADING_ROW + 1):
        for column, value in enumerate(cells, 1):
            write_value(sheet.cell(row, column), value)
