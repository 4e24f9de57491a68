"""Parsing a claim about a model, in the language of policies."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from treegen.errors import FileError, OptionError
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import ALWAYS, Formula
from treegen.model.monotone import has_order
from treegen.model.schema import Label, Schema
from treegen.policy import ast
from treegen.policy.ast import ClaimLocation, Policy, PolicyError, PolicyRule, format_suggestion
from treegen.policy.column_resolver import ColumnResolver, match_column_name, validate_score_subject
from treegen.policy.lexer import TokenStream, decode_text, parse_number, split_lines
from treegen.policy.loader import wrap_policy_errors
from treegen.policy.outcome_resolver import resolve_class_index
from treegen.policy.parser import parse_condition
from treegen.utils.output import StrPath


class Claim(NamedTuple):
    """A statement about every row that satisfies `conditions`. The kind says which other fields apply."""

    text: str
    schema: Schema  # The model's, with any columns and categories that only the claim names.
    conditions: Formula
    kind: Literal["is", "is not", "satisfies", "never rises", "never falls", "no effect"]
    label: Label = ""
    conclusion: Formula = ALWAYS
    subject: str = ""  # One of SCORE_SUBJECTS.
    feature_index: int | None = None  # None for a column of the training table that is no feature.


def read_claims(path: StrPath) -> list[str]:
    """Return the lines of a file, without blank lines and comments."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    with wrap_policy_errors(path):
        lines = (line.strip() for line in split_lines(decode_text(content)))
    return [line for line in lines if line and not line.startswith("#")]


def parse_claim(text: str, model: Ensemble) -> Claim:
    text = " ".join(split_lines(text)).strip()
    try:
        return _ClaimParser(text, model).parse()
    except PolicyError as error:
        raise OptionError(f"In the claim {text!r}, {error}") from None


class _ClaimParser:
    def __init__(self, text: str, model: Ensemble) -> None:
        self._text = text
        self._model = model
        self._tokens = TokenStream(text, ClaimLocation(1))
        self._policy = Policy(inner_source=b"")  # So that the score can be a subject.

    def parse(self) -> Claim:
        tokens = self._tokens
        conditions: ast.PolicyPredicate | ast.PredicateGroup = ast.ALWAYS_TRUE
        if tokens.accept("if"):
            conditions = parse_condition(tokens)
            tokens.accept(",")
            if not tokens.accept("then"):
                raise tokens.build_syntax_error("'and', 'or' or 'then'")
        self._policy.all_rules.append(PolicyRule(tokens.line, conditions))
        claim = self._parse_conclusion()
        tokens.expect_end()
        model = self._model
        inner = model.scorer.with_metadata(columns=(*model.metadata.columns, *model.scorer.metadata.columns))
        resolver = ColumnResolver(self._policy, model.schema.features, (), keep_known=True, inner=inner)
        formulas = [resolver.build_formula(rule.condition) for rule in self._policy.all_rules]
        schema = replace(model.schema, features=resolver.features)
        for feature in schema.features:
            if markers := set(schema.text_markers).intersection(feature.categories):
                raise PolicyError(tokens.line, f"The model reads {min(markers)!r} as missing. Write 'is missing'.")
        return claim._replace(schema=schema, conditions=formulas[0], conclusion=formulas[-1])

    def _parse_conclusion(self) -> Claim:
        tokens = self._tokens
        claim = Claim(self._text, self._model.schema, ALWAYS, "satisfies")
        start = tokens.position
        location = tokens.line
        if subject := tokens.accept(*ast.SCORE_SUBJECTS):
            if subject == "the prediction" and self._model.inner and self._model.schema.is_regression:
                raise PolicyError(location, "Both this policy and its model predict a number. Test 'the score'.")
            if tokens.accept("never"):
                return self._parse_monotonicity(claim._replace(subject=subject), location)
            tokens.position = start
            self._policy.all_rules.append(PolicyRule(location, parse_condition(tokens)))
            return claim
        is_negated = bool(tokens.accept("not", "never"))
        tokens.accept("always")
        location = tokens.line
        literal = tokens.read_literal("a prediction, a test of the score, or a column", until_phrase="has no effect")
        if not is_negated and tokens.accept("has no effect"):
            return claim._replace(kind="no effect", feature_index=self._resolve_column(literal.text, location))
        return claim._replace(kind="is not" if is_negated else "is", label=self._resolve_label(literal, location))

    def _parse_monotonicity(self, claim: Claim, location: int) -> Claim:
        tokens = self._tokens
        if claim.subject != "the probability" or self._model.scorer.transform.link != "softmax":
            validate_score_subject(self._model.scorer, claim.subject, location)
        elif self._model.scorer.schema.event is None:
            raise PolicyError(location, "The probability is the event's, and the model has none. Give it an --event.")
        verb = tokens.accept("rises", "increases", "falls", "decreases")
        if verb is None:
            raise tokens.build_syntax_error("'rises' or 'falls'")
        tokens.expect("with")
        location = tokens.line
        index = self._resolve_column(tokens.read_literal("a column's name").text, location)
        if index is not None and not has_order(feature := self._model.schema.features[index]):
            raise PolicyError(location, f"The categories of {feature.name!r} have no order.")
        return claim._replace(
            kind="never rises" if verb in ("rises", "increases") else "never falls", feature_index=index
        )

    def _resolve_column(self, text: str, location: int) -> int | None:
        model = self._model
        features = [feature.name for feature in model.schema.features]
        names = list(dict.fromkeys([*features, *model.metadata.columns, *model.scorer.metadata.columns]))
        if (name := match_column_name(text, names)) is None:
            raise PolicyError(location, f"There is no column {text!r}. {format_suggestion(text, names)}")
        return features.index(name) if name in features else None

    def _resolve_label(self, literal: ast.PolicyLiteral, location: int) -> Label:
        model = self._model
        classes = model.schema.classes
        if classes:
            try:
                return classes[resolve_class_index(classes, literal, location)]
            except PolicyError:
                hint = format_suggestion(literal.text, list(map(str, classes)))
                raise PolicyError(location, f"The model never predicts {literal.text!r}. {hint}") from None
        if not model.is_standalone or (number := parse_number(literal)) is None:
            raise PolicyError(location, "The model predicts a number. Bound it, as in 'the prediction is at least 0'.")
        return number
