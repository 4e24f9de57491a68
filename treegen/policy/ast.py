"""The syntax tree of a policy, before column names, categories and classes are resolved."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from treegen.errors import CorruptModelError, find_closest_match, format_names
from treegen.model.schema import ColumnFormat, Feature
from treegen.model.settings import ModelSettings
from treegen.model.slope import Slope

PredicateOperator = Literal["in", "not_in", "below", "at_most", "above", "at_least", "between", "missing", "present"]


SCORE_SUBJECTS = ("the score", "the probability", "the prediction")


class TableLocation(int):
    """The row number of a decision table, used in place of a line number. `column` is a letter, or empty."""

    column = ""

    def with_column(self, column: str) -> TableLocation:
        location = TableLocation(self)
        location.column = column
        return location


class ClaimLocation(int):
    """The position of a character in a claim, from 1, used in place of a line number."""


def format_location(line: int) -> str:
    if isinstance(line, ClaimLocation):
        return f"column {int(line)}"
    if not isinstance(line, TableLocation):
        return f"line {line}"
    return f"cell {line.column}{int(line)}" if line.column else f"row {int(line)}"


class PolicyError(CorruptModelError):
    """An error at one line of a policy. `wrap_policy_errors` adds the file name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"{format_location(line)}: {cause}")


def format_suggestion(name: str, choices: list[str]) -> str:
    if match := find_closest_match(name, choices):
        return f"Did you mean {match!r}?"
    return f"Choose from {format_names(choices)}." if choices else "There are none."


class PolicyLiteral(NamedTuple):
    """A column name, category, number or class label. A quoted literal is always a string."""

    text: str
    is_quoted: bool = False


class PolicyPredicate(NamedTuple):
    line: int
    column: str
    operator: PredicateOperator
    values: tuple[PolicyLiteral, ...] = ()
    or_missing: bool = False
    is_quoted: bool = False  # Whether the name is in quotes, and so cannot be one of SCORE_SUBJECTS.

    @property
    def names_score(self) -> bool:
        return not self.is_quoted and self.column.lower() in SCORE_SUBJECTS


class PredicateGroup(NamedTuple):
    connective: Literal["and", "or"]
    operands: tuple[PolicyPredicate | PredicateGroup, ...]


ALWAYS_TRUE = PredicateGroup("and", ())


class ClassAmount(NamedTuple):
    """Points, a probability or a weight, with its class label if the line names one."""

    amount: float
    label: PolicyLiteral | None = None


@dataclass(eq=False)
class PolicyRule:
    """One `if` or `otherwise` line. It has a prediction, points, or nested rules."""

    line: int
    condition: PolicyPredicate | PredicateGroup
    prediction: PolicyLiteral | None = None
    points: list[ClassAmount] | None = None
    slope: Slope | None = None  # `condition` then ends with the predicate that its column is above the lower bound.
    prediction_line: int = 0  # The cell of the prediction, in a decision table.
    reason_text: str = ""
    number: int = 0
    is_otherwise: bool = False
    is_locked: bool = False
    is_average: bool = False  # Whether a refresh sets its points to the average of the rules on its columns.
    is_numbered: bool = False  # Whether the text gives its number.
    children: list[PolicyRule] = field(default_factory=list)

    @property
    def is_block_header(self) -> bool:
        return self.prediction is None and self.points is None


class ColumnDeclaration(NamedTuple):
    line: int
    feature: Feature
    is_spare: bool = False  # The model does not use the column, and stores only its kind.


class RuleProbabilities(NamedTuple):
    line: int
    amounts: list[ClassAmount]
    is_estimated: bool  # False for a 'probabilities' line, which locks the rule.


class CutoffDeclaration(NamedTuple):
    """The score threshold from which a scorecard predicts `label`."""

    label: PolicyLiteral
    score: float
    inclusive: bool


@dataclass
class Policy:
    top_level_rules: list[PolicyRule] = field(default_factory=list)
    all_rules: list[PolicyRule] = field(default_factory=list)  # In line order.
    setting_lines: dict[str, int] = field(default_factory=dict)  # The line number of each setting, by keyword.
    target: str | None = None
    target_format: ColumnFormat = field(default_factory=ColumnFormat)
    classes: list[PolicyLiteral] | None = None
    is_regression: bool = False
    event: PolicyLiteral | None = None
    columns: dict[str, ColumnDeclaration] = field(default_factory=dict)
    missing_markers: tuple[str, ...] = ()
    text_markers: tuple[str, ...] = ()
    table: str | None = None
    table_columns: tuple[str, ...] = ()
    settings: ModelSettings = field(default_factory=ModelSettings)  # Those that need no column or class resolved.
    monotone: dict[str, tuple[int, Literal["up", "down"]]] = field(default_factory=dict)  # Each with its line.
    class_weights: list[ClassAmount] | None = None
    reasons: dict[int, tuple[str, ...]] = field(default_factory=dict)  # By rule number.
    rule_checksums: dict[int, str] | None = None  # Hash of each rule's emitted outcome, by rule number.
    probabilities: dict[int, RuleProbabilities] = field(default_factory=dict)  # By rule number.
    base_points: list[ClassAmount] | None = None
    score_cutoff: CutoffDeclaration | None = None
    scale: float | None = None
    has_log_link: bool = False  # Whether the scale is in points that double the prediction.
    feature_reasons: dict[str, tuple[int, str]] = field(default_factory=dict)  # Each with its line.
    # What 'use model' gives: the path of a file, a policy written inline, or the content of a model file.
    inner_source: Path | Policy | bytes | None = None

    fingerprint: str = ""  # Of the model that the text was emitted from.
    checksum: str = ""  # From `compute_policy_checksum`; detects edits since the text was emitted.

    @property
    def is_scorecard(self) -> bool:
        return self.base_points is not None or any(rule.points is not None for rule in self.all_rules)

    def iter_predicates(self) -> Iterator[PolicyPredicate]:
        """Yield the predicates on columns, and not those on the inner model's score."""
        for rule in self.all_rules:
            yield from (item for item in _iter_predicates(rule.condition) if not self.tests_score(item))

    def tests_score(self, predicate: PolicyPredicate) -> bool:
        return self.inner_source is not None and predicate.names_score


def _iter_predicates(condition: PolicyPredicate | PredicateGroup) -> Iterator[PolicyPredicate]:
    if isinstance(condition, PolicyPredicate):
        yield condition
    else:
        for operand in condition.operands:
            yield from _iter_predicates(operand)
