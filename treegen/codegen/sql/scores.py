"""SQL for the scores, predictions and probabilities of an ensemble."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from treegen.codegen.calibration import CalibrationRenderer, MathSyntax
from treegen.codegen.context import render_score_terms
from treegen.codegen.outputs import MAX_EXPONENT, can_overflow
from treegen.codegen.predicates import PredicateRenderer, RenderedLine
from treegen.codegen.slopes import SlopeSyntax
from treegen.codegen.sql.dialects import SqlDialect
from treegen.codegen.sql.limits import check_engine_limit
from treegen.codegen.sql.values import format_literal
from treegen.model.ensemble import Ensemble
from treegen.model.output_transform import Calibration

# Doubles must be added in order, so each term makes an expression one level deeper. SQLite and ClickHouse allow 1,000
# levels and count a term twice, and MariaDB's stack holds about 550.
_MAX_TREES_PER_STAGE = 400
_MAX_PREFERRED_STAGES = 100  # Each stage is a nested subquery, which also counts toward the depth limit.

_CASE_ARM_FORMATS = {
    "when": "WHEN {0.test} THEN {0.answer}",
    "open": "WHEN {0.test} THEN CASE",
    "otherwise": "ELSE {0.answer}",
    "close": "END",
}

_MIN_DIVIDEND = 1e-200  # Less than any step of a slope, and large enough to be divided by one.
_MAX_FUNCTION_ARGUMENTS = 127  # SQLite's limit.


class ScoreExpression(NamedTuple):
    base: str
    terms: list[list[str]]  # The lines that add each tree.


class PartialSum(NamedTuple):
    """The sum of the trees so far, as a column of a subquery. The next stage starts from it."""

    name: str
    lines: list[str]


def build_score_expressions(model: Ensemble, dialect: SqlDialect, renderer: PredicateRenderer) -> list[ScoreExpression]:
    def format_score(value: float) -> str:
        return str(int(value)) if model.has_integer_scores else dialect.format_double(float(value))

    def format_clip(value: str, low: str, high: str) -> str:
        if dialect.raises_on_underflow and low == dialect.format_double(0.0):
            value = dialect.format_max([value, dialect.format_double(_MIN_DIVIDEND)])
        return dialect.format_min([value, high])

    slope_syntax = SlopeSyntax(
        lambda _, number: dialect.format_double(number),
        format_clip,
        lambda value: dialect.floor.format(x=value, type=dialect.type_names[2]),
    )
    terms = render_score_terms(model, renderer, dialect.max_nesting, format_score, slope_syntax)
    check_engine_limit(dialect.limits.trees, dialect.name, max(map(len, terms)), "trees in one score")
    return [
        ScoreExpression(format_score(base), [format_term(term) for term in score_terms])
        for base, score_terms in zip(model.transform.base, terms, strict=True)
    ]


def format_term(term: list[RenderedLine]) -> list[str]:
    first = term[0]
    last = term[-1]
    if len(term) == 1:
        return [f"+ {first.answer}"]
    if len(term) == 2:
        comment = f"  /* {first.comment} */" if first.comment else ""
        return [f"+ CASE WHEN {first.test} THEN {first.answer} ELSE {last.answer} END{comment}"]
    return ["+ CASE", *(f"  {line.indent}{_CASE_ARM_FORMATS[line.kind].format(line)}" for line in term), "END"]


def _join_terms(start: str, terms: list[list[str]]) -> list[str]:
    return [start, *(line for term in terms for line in term)]


def format_single_sum(score: ScoreExpression, dialect: SqlDialect) -> list[str]:
    hint = "Leave out --expression: a SELECT uses partial sums."
    check_engine_limit(dialect.limits.terms, dialect.name, len(score.terms), "trees in one expression", hint)
    return _join_terms(score.base, score.terms)


def compute_trees_per_stage(model: Ensemble, dialect: SqlDialect) -> int:
    """Return the number of trees that each score adds in one SELECT."""
    if not dialect.leaves_per_stage or model.n_leaves <= dialect.leaves_per_stage:
        return _MAX_TREES_PER_STAGE
    n_stages = min(math.ceil(model.n_leaves / dialect.leaves_per_stage), _MAX_PREFERRED_STAGES)
    trees_per_score = max(Counter(tree.first_score for tree in model.trees).values())
    return min(math.ceil(trees_per_score / n_stages), _MAX_TREES_PER_STAGE)


def split_partial_sums(
    score: ScoreExpression, trees_per_stage: int, names: Iterator[tuple[str, str]]
) -> tuple[list[PartialSum], list[str]]:
    """Return the partial sums of `score` and the lines of its last stage. `names` yields (name, reference) pairs."""
    partial_sums = []
    start = score.base
    terms = score.terms
    while len(terms) > trees_per_stage:
        name, reference = next(names)
        partial_sums.append(PartialSum(name, _join_terms(start, terms[:trees_per_stage])))
        start = reference
        terms = terms[trees_per_stage:]
    return partial_sums, _join_terms(start, terms)


def build_prediction_sql(model: Ensemble, dialect: SqlDialect, scores: list[str]) -> str:
    transform = model.transform
    labels = [format_literal(dialect, label) for label in model.schema.classes]
    if model.schema.is_regression:
        scaled = _scale_score(model, dialect, scores[0])
        if transform.non_negative:
            return dialect.format_max([scaled, dialect.format_double(0.0)])
        if transform.link == "exp":
            return _format_exp(model, dialect, scaled) + (" - 1" if transform.minus_one else "")
        return scaled
    if cutoff := transform.cutoff:
        is_integer = model.has_integer_scores and float(cutoff.score).is_integer()
        threshold = int(cutoff.score) if is_integer else dialect.format_double(float(cutoff.score))
        condition = f"{scores[transform.cutoff_score_index]} {'>=' if cutoff.inclusive else '>'} {threshold}"
        return f"CASE WHEN {condition} THEN {labels[cutoff.positive]} ELSE {labels[1 - cutoff.positive]} END"
    arms = " ".join(f"WHEN {score} THEN {label}" for score, label in zip(scores[:-1], labels, strict=False))
    return f"CASE {_format_max(dialect, scores)} {arms} ELSE {labels[-1]} END" if arms else labels[0]


def build_probabilities_sql(model: Ensemble, dialect: SqlDialect, scores: list[str]) -> list[str]:
    transform = model.transform
    if transform.calibration:
        probability = _format_calibration(transform.calibration, dialect, _scale_score(model, dialect, scores[0]))
        return [f"1 - {probability}", probability]
    if transform.link == "logistic":
        scaled = _scale_score(model, dialect, scores[0])
        positive, negative = (f"1 / (1 + {_format_exp(model, dialect, x)})" for x in (f"-{scaled}", scaled))
        return [positive, negative] if transform.cutoff and transform.cutoff.positive == 0 else [negative, positive]
    if transform.link == "identity":
        return [_scale_score(model, dialect, score) for score in scores]
    if can_overflow(model):
        scores = [f"({score} - {_format_max(dialect, scores)})" for score in scores]
    exponentials = [_format_exp(model, dialect, _scale_score(model, dialect, score)) for score in scores]
    return [f"{term} / ({' + '.join(exponentials)})" for term in exponentials]


def _format_calibration(calibration: Calibration, dialect: SqlDialect, scaled_score: str) -> str:
    def format_exp(exponent: str) -> str:  # Some engines raise an error on underflow.
        return dialect.exp.format(dialect.format_max([exponent, dialect.format_double(float(-MAX_EXPONENT))]))

    def format_interpolation(value: str) -> str:
        arms = (_CASE_ARM_FORMATS[line.kind].format(line) for line in renderer.list_segments(value))
        return "CASE\n    " + "\n    ".join(arms) + "\n  END"

    syntax = MathSyntax(
        lambda number: dialect.format_double(float(number)),
        lambda x, y: dialect.format_max([x, y]),
        format_exp,
        dialect.log.format,
    )
    renderer = CalibrationRenderer(calibration, syntax)
    return renderer.format_probability(scaled_score, format_interpolation)


def _scale_score(model: Ensemble, dialect: SqlDialect, score: str) -> str:
    """Divide `score` by the model's scale, which also converts integer points to a double."""
    if model.transform.scale == 1 and not model.has_integer_scores:
        return score
    if offset := model.transform.offset:
        score = f"({score} {'-' if offset > 0 else '+'} {dialect.format_double(abs(offset))})"
    return f"{score} / {dialect.format_double(float(model.transform.scale))}"


def _format_exp(model: Ensemble, dialect: SqlDialect, exponent: str) -> str:
    if can_overflow(model):
        exponent = dialect.format_min([exponent, dialect.format_double(MAX_EXPONENT)])
        exponent = dialect.format_max([exponent, dialect.format_double(-MAX_EXPONENT)])
    return dialect.exp.format(exponent)


def _format_max(dialect: SqlDialect, scores: list[str]) -> str:
    if len(scores) > _MAX_FUNCTION_ARGUMENTS:
        scores = [*scores[: _MAX_FUNCTION_ARGUMENTS - 1], _format_max(dialect, scores[_MAX_FUNCTION_ARGUMENTS - 1 :])]
    return dialect.format_max(scores)
