"""Parses policy text into a `Policy`: its rules, their nesting and its settings."""

import re
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Literal

from treegen.model.slope import Slope
from treegen.policy import ast
from treegen.policy.ast import Policy, PolicyError, PolicyPredicate, PolicyRule, PredicateGroup, PredicateOperator
from treegen.policy.lexer import TokenStream, split_lines
from treegen.policy.settings_parser import read_points, read_rule_number, read_setting

MAX_BRACKET_DEPTH = 20

_OPERATOR_BY_SYMBOL: dict[str, PredicateOperator] = {
    "<": "below",
    "<=": "at_most",
    ">": "above",
    ">=": "at_least",
    "=": "in",
    "!=": "not_in",
}
# What may follow "is". A phrase comes before any shorter one that it starts with.
_OPERATOR_BY_PHRASE: dict[str, PredicateOperator] = _OPERATOR_BY_SYMBOL | {
    "at most": "at_most",
    "on or before": "at_most",
    "less than or equal to": "at_most",
    "at least": "at_least",
    "on or after": "at_least",
    "greater than or equal to": "at_least",
    "below": "below",
    "under": "below",
    "less than": "below",
    "before": "below",
    "above": "above",
    "over": "above",
    "more than": "above",
    "greater than": "above",
    "after": "above",
    "between": "between",
    "missing": "missing",
    "not missing": "present",
    "equal to": "in",
    "not equal to": "not_in",
    "exactly": "in",
    "no more than": "at_most",
    "no less than": "at_least",
    "one of": "in",
    "not one of": "not_in",
    "none of": "not_in",
    "not": "not_in",
}
_LIST_PHRASES = ("one of", "not one of", "none of")
_VALUE_TERMINATORS = ("and", "or", "then")
_GROUPED_NUMBER_PATTERN = re.compile(r"(?<![\w.])[0-9]{1,3}(,[0-9]{3})+(?![\w])")


def parse_policy(text: str) -> Policy:
    return _parse_lines(split_lines(text), first_line=1)


def _parse_lines(lines: list[str], first_line: int) -> Policy:
    policy = Policy()
    indents = []
    block_end = 0
    for index, content in enumerate(lines):
        if index < block_end:
            continue
        tokens = TokenStream(content, first_line + index)
        if tokens.is_at_end:
            continue
        if rule := _parse_rule(tokens):
            policy.all_rules.append(rule)
            indents.append(_get_indent(content))
        else:
            read_setting(tokens, policy)
        tokens.expect_end()
        if policy.setting_lines.get("use model") == tokens.line and policy.inner_source is None:
            if first_line > 1:
                raise PolicyError(tokens.line, "The inner model of a policy cannot have an inner model of its own.")
            block = list(takewhile(partial(_is_nested_line, _get_indent(content)), lines[index + 1 :]))
            policy.inner_source = _parse_inner_model(block, tokens.line)
            block_end = index + 1 + len(block)

    for rule, parent in zip(policy.all_rules, _resolve_nesting(policy.all_rules, indents), strict=True):
        siblings = policy.top_level_rules if parent is None else parent.children
        siblings.append(rule)
    return policy


def _get_indent(content: str) -> str:
    return content[: len(content) - len(content.lstrip())]


def _is_nested_line(header_indent: str, content: str) -> bool:
    return content.lstrip()[:1] in ("", "#") or len(_get_indent(content)) > len(header_indent)


def _parse_inner_model(lines: list[str], header_line: int) -> Policy | bytes:
    text = "\n".join(content for content in lines if not content.lstrip().startswith("#")).strip()
    if not text:
        raise PolicyError(header_line, "'use model' needs the path of a model file, or a model indented under it.")
    return text.encode() if text.startswith("{") else _parse_lines(lines, header_line + 1)


def _parse_rule(tokens: TokenStream) -> PolicyRule | None:
    if keyword := tokens.accept("if", "else if", "otherwise if", "otherwise , if"):
        rule = PolicyRule(tokens.line, parse_condition(tokens), is_otherwise=keyword != "if")
        tokens.accept(",")
        if not tokens.accept("then :", "then", ":"):
            raise tokens.build_syntax_error("'and', 'or' or 'then'")
    elif keyword := tokens.accept("otherwise", "else", "always"):
        rule = PolicyRule(tokens.line, ast.ALWAYS_TRUE, is_otherwise=keyword != "always")
        tokens.accept("then", ":", ",")
    elif tokens.is_next("for each"):
        rule = PolicyRule(tokens.line, ast.ALWAYS_TRUE)
    else:
        return None
    if tokens.is_at_end:
        return rule

    _accept_slope(tokens, rule)
    start = tokens.position
    if (verb := tokens.accept("add", "subtract")) and tokens.is_number_next():
        rule.points = read_points(tokens, sign=1 if verb == "add" else -1)
    elif rule.slope:
        raise tokens.build_syntax_error("the points for each step, as in 'add 3 points'")
    else:
        tokens.position = start
        rule.prediction = tokens.read_literal("a prediction", until=("if", "then", "otherwise", "else", "because"))
    if tokens.accept("because", ", because"):
        rule.reason_text = _read_reason_text(tokens)
    rule.is_locked = bool(tokens.accept("[ locked ]"))
    if tokens.accept("[ rule"):
        rule.number = read_rule_number(tokens)
        rule.is_numbered = True
        tokens.expect("]")
    if tokens.accept("[ locked ]"):
        rule.is_locked = True
    rule.is_average = bool(rule.points and tokens.accept("[ average ]"))
    if not rule.reason_text and tokens.accept("because"):
        rule.reason_text = _read_reason_text(tokens)
    return rule


def _accept_slope(tokens: TokenStream, rule: PolicyRule) -> None:
    """Read `for each 1000 of income above 20000, up to 90000,` if it is next."""
    start = tokens.position
    if not (tokens.accept("for each") and tokens.is_number_next()):
        tokens.position = start
        return
    step = tokens.read_number("the size of a step")
    tokens.expect("of")
    column, is_quoted = tokens.read_literal("a column's name", until=("above",))
    tokens.expect("above")
    low = tokens.read_number("the lower bound")
    if not tokens.accept(", up to", "up to"):
        raise tokens.build_syntax_error("', up to' and the upper bound")
    rule.slope = Slope(column, low, tokens.read_number("the upper bound"), step)
    tokens.accept(",")
    if error := rule.slope.find_error():
        raise PolicyError(tokens.line, error)
    bound = PolicyPredicate(tokens.line, column, "above", (ast.PolicyLiteral(repr(low)),), is_quoted=is_quoted)
    rule.condition = PredicateGroup("and", (rule.condition, bound))


def _read_reason_text(tokens: TokenStream) -> str:
    text = tokens.read_literal("the reason, in double quotes").text
    if not text.strip():
        raise PolicyError(tokens.line, "The text after 'because' is empty.")
    return text


def parse_condition(tokens: TokenStream, depth: int = 0, column: str | None = None) -> PolicyPredicate | PredicateGroup:
    """Parse predicates joined by 'and' or 'or'. With `column`, they all test it, and the text does not name it."""
    if depth > MAX_BRACKET_DEPTH:
        raise PolicyError(tokens.line, f"Brackets are nested more than {MAX_BRACKET_DEPTH} deep.")
    operands = [_parse_operand(tokens, depth, column)]
    connective: Literal["and", "or"] = "or" if tokens.is_next("or") else "and"
    while tokens.accept(connective):
        operands.append(_parse_operand(tokens, depth, column))
    if tokens.is_next("and") or tokens.is_next("or"):
        raise PolicyError(tokens.line, "'and' and 'or' together are ambiguous. Put brackets around one operand.")
    return operands[0] if len(operands) == 1 else PredicateGroup(connective, tuple(operands))


def _parse_operand(tokens: TokenStream, depth: int, column: str | None) -> PolicyPredicate | PredicateGroup:
    if not tokens.accept("("):
        return _parse_predicate(tokens, column)
    inner = parse_condition(tokens, depth + 1, column)
    tokens.expect(")")
    return inner


def is_operator_next(tokens: TokenStream) -> bool:
    return any(map(tokens.is_next, _OPERATOR_BY_PHRASE))


def _parse_predicate(tokens: TokenStream, implied_column: str | None) -> PolicyPredicate:
    line = tokens.line
    if implied_column is None:
        column, is_quoted = tokens.read_literal("a column's name", until=("is", *_VALUE_TERMINATORS))
    else:
        column = implied_column
        is_quoted = False
    if tokens.accept("is") or implied_column is not None:
        phrase = tokens.accept(*_OPERATOR_BY_PHRASE) or "="
    elif sign := tokens.accept(*_OPERATOR_BY_SYMBOL):
        phrase = sign
    else:
        raise tokens.build_syntax_error(f"a condition on {column!r}, like 'is above 5', 'is true' or 'is one of a, b'")
    operator = _OPERATOR_BY_PHRASE[phrase]
    if phrase == "not" and is_operator_next(tokens):
        raise PolicyError(tokens.line, "'is not' takes a value. Invert the comparison, or put the value in quotes.")

    if operator in ("missing", "present"):
        values = []
    elif phrase in _LIST_PHRASES:
        start = tokens.position
        values = tokens.read_literals("a value", _VALUE_TERMINATORS)
        if match := _GROUPED_NUMBER_PATTERN.search(tokens.get_unquoted_text(start)):
            raise PolicyError(
                tokens.line,
                f"{match[0]!r} could be one number or a list. Write a number with no separators, and put a space after "
                "each comma of a list.",
            )
    else:
        values = [tokens.read_literal("a value", _VALUE_TERMINATORS)]
        if operator == "between":
            tokens.expect("and")
            values.append(tokens.read_literal("a value", _VALUE_TERMINATORS))
        if tokens.is_next(",") and not tokens.is_next(", then"):
            remedy = "Write numbers as 35000 or 0.5, and a list as 'is one of a, b'."
            raise PolicyError(tokens.line, f"A comma follows the value {values[-1].text!r}. {remedy}")
    return PolicyPredicate(line, column, operator, tuple(values), _accept_or_missing(tokens), is_quoted)


def _accept_or_missing(tokens: TokenStream) -> bool:
    if tokens.accept("( or missing )", "( or is missing )", "or is missing"):
        return True
    # Anything else after "or missing" is the rest of a column's name, such as "missing payments".
    start = tokens.position
    if tokens.accept("or missing") and (
        tokens.is_at_end or any(map(tokens.is_next, (*_VALUE_TERMINATORS, ":", ")", ",")))
    ):
        return True
    tokens.position = start
    return False


def _resolve_nesting(rules: list[PolicyRule], indents: list[str]) -> list[PolicyRule | None]:
    """Return the parent of each of `rules`. Editors differ in tab width, so the result must not depend on it."""
    nestings = []
    for tab_width in (2, 4, 8) if any("\t" in indent for indent in indents) else ():
        with suppress(PolicyError):
            nestings.append(_find_parents(rules, indents, tab_width))
    if not nestings:
        return _find_parents(rules, indents, tab_width=4)
    for rule, *parents in zip(rules, *nestings, strict=True):
        if len(set(parents)) > 1:
            raise PolicyError(rule.line, "Tabs and spaces are mixed, so it is not clear which 'if' this is under.")
    return nestings[0]


def _find_parents(rules: list[PolicyRule], indents: list[str], tab_width: int) -> list[PolicyRule | None]:
    parents: list[PolicyRule | None] = []
    blocks: list[tuple[int, PolicyRule | None]] = []  # Stack of open blocks: (indent width, header rule).
    previous = None
    for rule, indent in zip(rules, indents, strict=True):
        width = len(indent.expandtabs(tab_width))
        if previous is None or previous.is_block_header:
            if previous and width <= blocks[-1][0]:
                raise _build_empty_block_error(previous)
            blocks.append((width, previous))
        while len(blocks) > 1 and width < blocks[-1][0]:
            blocks.pop()
        if width != blocks[-1][0]:
            raise PolicyError(rule.line, "The indent of this rule does not line up with the rules above it.")
        parents.append(blocks[-1][1])
        previous = rule
    if previous and previous.is_block_header:
        raise _build_empty_block_error(previous)
    return parents


def _build_empty_block_error(rule: PolicyRule) -> PolicyError:
    return PolicyError(rule.line, "This rule has no prediction, and no indented rules follow it.")
