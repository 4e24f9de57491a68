"""Parses a decision table: a rule list in a spreadsheet, with a column for each input and a row for each rule."""

import re
from dataclasses import replace

from treegen.data.parsing.normalizer import normalize_category
from treegen.policy.ast import (
    Policy,
    PolicyError,
    PolicyLiteral,
    PolicyPredicate,
    PolicyRule,
    PredicateGroup,
    TableLocation,
)
from treegen.policy.lexer import TokenStream, split_lines
from treegen.policy.parser import is_operator_next, parse_condition
from treegen.policy.settings_parser import is_setting_next, read_setting

_WILDCARDS = ("", "-", "\u2013", "\u2014")
_QUOTES = "\"'\u2018"
_AMBIGUOUS_VALUE_PATTERN = re.compile(r"[*]|any|all|otherwise|else|not .*|.*(,| or ).*", re.IGNORECASE)
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_GROUPED_NUMBER_PATTERN = re.compile(r"(?<![\w.])[1-9][0-9]{0,2}[.][0-9]{2}0(?![\w.])")
_REASON_HEADERS = ("reason", "reasons", "reason text", "comment", "note", "notes", "why")
_NUMBER_HEADERS = ("rule", "rule no", "rule number", "rule id", "no", "#", "priority")
_CONDITION_PATTERN = re.compile(
    r"[(\s]*([<>=≤≥≠]|!=|(is|one of|none of|not one of)\s|(not\s+)?missing($|\s+or\s))", re.IGNORECASE
)


def parse_decision_table(grid: list[list[str]]) -> Policy:
    """Parse the cells of `grid`. Rows above the header may hold a title, or a policy's line such as 'use model'."""
    policy = Policy()
    header: dict[int, str] = {}
    for number, raw_cells in enumerate(grid, 1):
        row = TableLocation(number)
        texts = (" ".join(split_lines(cell)).strip() for cell in raw_cells)
        cells = {index: text for index, text in enumerate(texts) if text}
        for index, text in cells.items():
            if _SPREADSHEET_ERROR_PATTERN.fullmatch(text):
                raise PolicyError(_locate_cell(row, index), f"The cell holds the spreadsheet error {text}.")
        if not cells:
            continue
        first_text = next(iter(cells.values()))
        if first_text.startswith("#") and (len(cells) == 1 or first_text.startswith("# ")):
            continue
        if header:
            policy.all_rules.append(_parse_row(row, cells, header))
        elif len(cells) == 1:
            _read_preamble(policy, _locate_cell(row, min(cells)), first_text)
        else:
            header = cells
            policy.target = header[_find_output_column(row, header)]
    if not policy.all_rules:
        message = "A decision table needs a header that names the inputs and the output, and a row for each rule."
        raise PolicyError(TableLocation(max(len(grid), 1)), message)
    _check_default_row(policy.all_rules[-1], header)
    _check_outcome_spellings(policy.all_rules)
    policy.top_level_rules = policy.all_rules
    policy.setting_lines.setdefault("predict", TableLocation(policy.all_rules[0].line - 1))
    return policy


def _check_default_row(rule: PolicyRule, header: dict[int, str]) -> None:
    """Raise an error if the last row would be a default but for a column of rule numbers or of reasons."""
    assert isinstance(rule.condition, PredicateGroup)
    names = list(header.values())
    tested = [item.column if isinstance(item, PolicyPredicate) else "" for item in rule.condition.operands]
    if tested == [names[0]] and names[0].lower().rstrip(".") in _NUMBER_HEADERS:
        raise PolicyError(rule.line, f"Column {names[0]!r} is read as an input. Rows are in order, so delete it.")
    if tested == [names[-2]] and names[-1].lower() in _REASON_HEADERS:
        raise PolicyError(rule.line, f"Column {names[-1]!r} is read as the output. For reasons, name it 'because'.")


def _check_outcome_spellings(rules: list[PolicyRule]) -> None:
    spellings: dict[str, str] = {}
    for rule in rules:
        assert rule.prediction is not None
        text, is_quoted = rule.prediction
        if not is_quoted and (first := spellings.setdefault(normalize_category(text), text)) != text:
            remedy = "Spell them alike or, for two outcomes, put them in double quotes."
            cause = f"{text!r} differs from {first!r} only in case, spacing, punctuation or Unicode form."
            raise PolicyError(rule.prediction_line, f"{cause} {remedy}")


def _locate_cell(row: TableLocation, index: int) -> TableLocation:
    letters = ""
    while index >= 0:
        letters = chr(ord("A") + index % 26) + letters
        index = index // 26 - 1
    return row.with_column(letters)


def _read_preamble(policy: Policy, cell: TableLocation, text: str) -> None:
    if not is_setting_next(TokenStream(" ".join(re.findall(r"\w+", text)), cell)):
        return
    tokens = TokenStream(text, cell)
    read_setting(tokens, policy)
    tokens.expect_end()
    if "use model" in policy.setting_lines and policy.inner_source is None:
        raise PolicyError(cell, "'use model' needs the path of a model file.")


def _find_output_column(row: TableLocation, header: dict[int, str]) -> int:
    *earlier_indices, last_index = header
    for index in earlier_indices:
        if header[index].lower() == "because":
            raise PolicyError(_locate_cell(row, index), "'because' must be the last column, after the output.")
    return earlier_indices[-1] if header[last_index].lower() == "because" else last_index


def _parse_row(row: TableLocation, cells: dict[int, str], header: dict[int, str]) -> PolicyRule:
    output_index = _find_output_column(row, header)
    conditions = []
    reason_text = ""
    for index, text in cells.items():
        cell = _locate_cell(row, index)
        if index not in header:
            remedy = "Name the column in the header. In a CSV file, a cell that holds a comma needs quotes."
            raise PolicyError(cell, f"{text!r} is in a column with no name. {remedy}")
        if text in _WILDCARDS:
            continue
        if index < output_index:
            conditions.append(_parse_cell(cell, header[index], text))
        elif index > output_index:
            reason_text = text
    output_cell = _locate_cell(row, output_index)
    if cells.get(output_index, "") in _WILDCARDS:
        raise PolicyError(output_cell, f"The rule has no value for {header[output_index]!r}.")
    rule = PolicyRule(row, PredicateGroup("and", tuple(conditions)), _parse_value(output_cell, cells[output_index]))
    return replace(rule, reason_text=reason_text, is_otherwise=not conditions, prediction_line=output_cell)


def _parse_cell(cell: TableLocation, column: str, text: str) -> PolicyPredicate | PredicateGroup:
    if _CONDITION_PATTERN.match(text) or _is_worded_comparison(cell, text) or text[0] in _QUOTES:
        if '"' not in text and (match := _GROUPED_NUMBER_PATTERN.search(text)):
            readings = f"{match[0].replace('.', '')} or {float(match[0]):g}"
            raise PolicyError(cell, f"{match[0]!r} could be {readings}. Write one of those.")
        tokens = TokenStream(text, cell)
        condition = parse_condition(tokens, column=column)
        tokens.expect_end()
        return condition
    if _AMBIGUOUS_VALUE_PATTERN.fullmatch(text):
        raise PolicyError(
            cell,
            f"{text!r} could be one value or a condition. Write 'is one of a, b' or 'is not a', a number with no "
            "separators, '-' to match anything, or the value in double quotes.",
        )
    return PolicyPredicate(cell, column, "in", (PolicyLiteral(text),))


def _is_worded_comparison(cell: TableLocation, text: str) -> bool:
    """Return whether `text` is like 'at least 21', where words other than a number could be a category."""
    phrase = re.match(r"([a-z ]+) [-+.]?[0-9]", text, re.IGNORECASE)
    return phrase is not None and is_operator_next(TokenStream(phrase[1], cell))


def _parse_value(cell: TableLocation, text: str) -> PolicyLiteral:
    if not text.startswith('"'):
        return PolicyLiteral(text)
    tokens = TokenStream(text, cell)
    value = tokens.read_literal("a value")
    tokens.expect_end()
    return value
