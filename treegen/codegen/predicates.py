"""Rendering of instructions and predicates as lines of a backend's language."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treegen.codegen.escaping import escape_comment
from treegen.codegen.ir import Action, Block, CallAction, Conjunction, Disjunction, Predicate
from treegen.errors import UnsupportedModelError
from treegen.model.schema import Feature

_SINGLE_VALUE_OPERATORS = {"equals": "is", "in": "is", "not_in": "is_not"}
_MIN_SET_SIZE = 24  # A shorter list is searched as fast, and is more readable inline.


class RenderedLine(NamedTuple):
    kind: str
    indent: str
    test: str
    answer: str
    comment: str
    or_missing: bool  # Whether `test` is true for a missing value.


class _PredicateArguments(NamedTuple):
    kind: str
    fields: dict[str, str]
    operands: list[str]


@dataclass(frozen=True)
class PredicateRenderer:
    """Formats predicates for one backend. docs/templates.md lists the keys of `formats`, under `[tests]`."""

    formats: Mapping[str, str]
    indent: str
    format_reference: Callable[[Feature], str]  # Returns the expression for an input's value.
    format_operand: Callable[[Feature, Any], str]
    extra_fields: Mapping[str, str] = field(default_factory=dict)  # More placeholders for `formats`.
    set_name_format: str = "CATEGORIES_{number}"
    sets: dict[str, str] = field(default_factory=dict)  # Maps each long category list to the name of its constant.
    escape_comment: Callable[[str], str] = escape_comment
    enum_names: Container[str] = ()  # The features that are enums, whose kind in `formats` is "enum".
    format_missing: Callable[[Feature], str] = lambda feature: ""  # Fills {missing}: an input's missing value.

    def render_lines(self, block: Block, format_action: Callable[[Any], str]) -> list[RenderedLine]:
        """Render `block` for early returns or for a conditional expression."""
        lines = []
        for kind, depth, predicates, action in block:
            last = predicates[-1] if predicates else None
            or_missing = isinstance(last, Predicate) and (last.or_missing or last.operator == "missing")
            text = format_action(action) if action else ""
            condition = self.render_conjunction(predicates)
            comment = self._format_comment(action)
            lines.append(RenderedLine(kind, self.indent * depth, condition, text, comment, or_missing))
        return lines

    def render_statements(
        self, block: Block, block_formats: Mapping[str, str], format_action: Callable[[Any], list[str]]
    ) -> Iterator[str]:
        """Render `block` as an if / else if / else chain. `block_formats` is `EnsembleSyntax.blocks`."""
        has_if = [False]  # For each open block, whether its `if` has been emitted.
        for kind, depth, predicates, action in block:
            indent = self.indent * depth
            if kind == "close":
                if has_if.pop() and block_formats["end"]:
                    yield indent + self.indent + block_formats["end"].format()
                continue
            if predicates:
                keyword = "else_if" if has_if[-1] else "if"
                yield indent + block_formats[keyword].format(test=self.render_conjunction(predicates))
                has_if[-1] = True
            elif has_if[-1]:
                yield indent + block_formats["else"].format()
            if kind == "open":
                has_if.append(False)
                continue
            first, *others = format_action(action)
            if comment := self._format_comment(action):
                first += block_formats["comment"].format(comment)
            body_indent = indent + self.indent if has_if[-1] else indent
            yield from (body_indent + statement for statement in (first, *others))
        if has_if[-1] and block_formats["end"]:
            yield block_formats["end"].format()

    def _format_comment(self, action: Action | None) -> str:
        return "" if action is None or isinstance(action, CallAction) else self.escape_comment(action.comment)

    def render_conjunction(self, predicates: Conjunction, *, top_level: bool = True) -> str:
        if not predicates:
            return ""
        if len(predicates) == 1:
            return self._render_predicate(predicates[0], top_level=top_level)
        texts = []
        for predicate in predicates:
            text = self._render_predicate(predicate)
            has_or = isinstance(predicate, Predicate) and predicate.or_missing
            texts.append(self.formats.get("in_and", "{}").format(text) if has_or else text)
        text = self._join_predicates("and", texts)
        return text if top_level or "and_group" in self.formats else f"({text})"

    def _render_predicate(self, predicate: Predicate | Disjunction, *, top_level: bool = False) -> str:
        if isinstance(predicate, Disjunction):
            texts = [self.render_conjunction(alternative, top_level=False) for alternative in predicate.alternatives]
            return self._render_disjunction(texts, top_level)
        kind = "enum" if predicate.feature.name in self.enum_names else get_input_kind(predicate.feature)
        operator = str(predicate.operator)
        is_set = len(predicate.operands) >= _MIN_SET_SIZE and f"{kind}_in_set" in self.formats
        values = sorted(predicate.operands) if is_set else predicate.operands  # For binary search.
        operands = list(dict.fromkeys(self.format_operand(predicate.feature, value) for value in values))
        fields = {"x": self.format_reference(predicate.feature), "v": ", ".join(operands), **self.extra_fields}
        fields["alternatives"] = " | ".join(operands)
        fields["missing"] = self.format_missing(predicate.feature)
        if is_set:
            fields["set"] = self.sets.setdefault(fields["v"], self.set_name_format.format(number=len(self.sets) + 1))
            operator = "in_set" if predicate.operator == "in" else "not_in_set"
        arguments = _PredicateArguments(kind, fields, operands)
        return self._render_operator(arguments, operator, predicate.or_missing, top_level=top_level)

    def _render_operator(
        self, arguments: _PredicateArguments, operator: str, or_missing: bool, *, top_level: bool = False
    ) -> str:
        """Render `operator` with the backend's format for it or, if there is none, from simpler operators."""
        kind, fields, operands = arguments
        suffix = "_or_missing" if or_missing else ""
        if (
            len(operands) == 1
            and operator in _SINGLE_VALUE_OPERATORS
            and (format_string := self._find_format(kind, _SINGLE_VALUE_OPERATORS[operator] + suffix))
        ):
            return format_string.format_map(fields)
        if format_string := self._find_format(kind, operator + suffix):
            return format_string.format_map(fields)
        if operator == "equals":
            texts = [self._render_operator(arguments, part, False) for part in ("from", "at_most")]
            return self._join_predicates("and", texts)
        if operator == "present":
            return self._require_format("not").format(self._render_operator(arguments, "missing", False))
        if operator in ("not_in", "not_in_set"):
            negation = self._render_operator(arguments, operator.removeprefix("not_"), not or_missing)
            return self._require_format("not").format(negation)
        if or_missing:
            texts = [self._render_operator(arguments, part, False) for part in (operator, "missing")]
            return self._render_disjunction(texts, top_level)
        if operator == "in" and (equality := self._find_format(kind, "is")):
            texts = [equality.format_map(fields | {"v": operand}) for operand in operands]
            return self._render_disjunction(texts, top_level)
        return self._require_format(operator).format_map(fields)

    def _render_disjunction(self, texts: list[str], top_level: bool) -> str:
        if top_level and "or_alone" in self.formats:
            return self.formats["or_alone"].format(self._require_format("or").join(texts))
        return self._join_predicates("or", texts)

    def _join_predicates(self, connective: str, texts: list[str]) -> str:
        if len(texts) == 1:
            return texts[0]
        return self.formats.get(f"{connective}_group", "{}").format(self._require_format(connective).join(texts))

    def _find_format(self, kind: str, key: str) -> str | None:
        return self.formats.get(f"{kind}_{key}") or self.formats.get(key)

    def _require_format(self, key: str) -> str:
        if key not in self.formats:
            raise UnsupportedModelError(f"The backend's [tests] table lacks {key!r}, which the model needs.")
        return self.formats[key]


def get_input_kind(feature: Feature) -> str:
    """Return the kind by which a backend's formats are keyed: the value type, or "code" for a numeric category."""
    return "code" if feature.kind == "numeric-category" else feature.value_type
