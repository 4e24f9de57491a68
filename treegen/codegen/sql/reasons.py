"""SQL for the reasons that model/reasons.py defines."""

from collections.abc import Iterator

from treegen.codegen.ir import lower_formula, lower_standalone
from treegen.codegen.predicates import PredicateRenderer
from treegen.codegen.reasons import build_contribution_model
from treegen.codegen.sql import scores
from treegen.codegen.sql.dialects import SqlDialect
from treegen.codegen.sql.inputs import quote_text
from treegen.codegen.sql.limits import EngineLimit, check_engine_limit
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import NEVER, combine_formulas
from treegen.model.reasons import compute_leaf_reasons, has_reasons
from treegen.model.scorecard_reasons import rank_scorecard_reasons

_MAX_RANKED_INPUTS = EngineLimit(100, "ranking compares every pair")


def build_tree_reasons(model: Ensemble, n_reasons: int) -> list[list[str | None]]:
    """Return the reason texts, indexed by rank and then by rule in ascending order of rule number."""
    reasons_by_leaf = compute_leaf_reasons(model, n_reasons)
    rule_reasons = [reasons_by_leaf[leaf] for leaf in model.tree.rule_leaves]
    return [[reasons[rank] if rank < len(reasons) else None for reasons in rule_reasons] for rank in range(n_reasons)]


class _ReasonCodes:
    """A row's reasons as one string of fixed-width codes, strongest first, from which each reason decodes one."""

    def __init__(self, dialect: SqlDialect, renderer: PredicateRenderer, width: int) -> None:
        self._dialect = dialect
        self._renderer = renderer
        self._width = width
        self._texts: dict[str, str] = {}  # By code.
        self._terms: list[list[str]] = []  # The lines of each expression that gives some codes.
        self.partial_sums: list[scores.PartialSum] = []

    def add_scorecard_reasons(self, model: Ensemble) -> None:
        dialect = self._dialect
        reasons = rank_scorecard_reasons(model)
        check_engine_limit(dialect.limits.terms, dialect.name, 2 * len(reasons), "terms in one expression")
        tests = [self._renderer.render_conjunction(lower_formula(model.schema, item.formula)) for item in reasons]
        for position, reason in enumerate(reasons):
            arms = [
                f"WHEN {test or '1 = 1'} THEN ''"
                for test, stronger in zip(tests, reasons[:position], strict=False)
                if reason.feature_index in (None, stronger.feature_index)
                and not (reason.is_band and stronger.is_band)
                and combine_formulas(model.schema, [reason.formula, stronger.formula], is_conjunction=True) != NEVER
            ]
            code = self._register_text(len(self._texts), reason.text)
            arms.append(f"WHEN {tests[position] or '1 = 1'} THEN '{code}' ELSE ''")
            self._terms.append(
                [f"CASE {arms[0]} END"] if len(arms) == 1 else ["CASE", *(f"  {arm}" for arm in arms), "END"]
            )

    def add_ensemble_reasons(self, model: Ensemble, n_reasons: int, names: Iterator[tuple[str, str]]) -> None:
        """Sum each input's contribution in a column of `partial_sums`, and rank the columns by comparing them."""
        dialect = self._dialect
        check_engine_limit(_MAX_RANKED_INPUTS, dialect.name, len(model.inputs), "inputs with --reasons")
        contributions = build_contribution_model(model)
        if not contributions.trees:
            return
        trees_per_stage = scores.compute_trees_per_stage(model, dialect)
        expressions = scores.build_score_expressions(contributions, dialect, self._renderer)
        codes = {}  # By the reference to a contribution.
        for feature, expression in zip(model.inputs, expressions, strict=True):
            partial_sums, lines = scores.split_partial_sums(expression, trees_per_stage, names)
            name, reference = next(names)
            self.partial_sums += [*partial_sums, scores.PartialSum(name, lines)]
            codes[reference] = self._register_text(len(self._texts), feature.name)
        ranks = []
        for position, value in enumerate(codes):
            comparisons = [
                f"{other} {'>=' if index < position else '>'} {value}"
                for index, other in enumerate(codes)
                if other != value
            ]
            ranks.append(" + ".join(f"CASE WHEN {item} THEN 1 ELSE 0 END" for item in comparisons) or "0")
        for rank in range(min(n_reasons, len(codes))):
            arms = zip(codes.items(), ranks, strict=True)
            lines = [f"  WHEN {value} > 0 AND {count} = {rank} THEN '{code}'" for (value, code), count in arms]
            self._terms.append(["CASE", *lines, "  ELSE ''", "END"])

    def add_first_match_rules(self, model: Ensemble, n_reasons: int) -> None:
        code_by_text: dict[str, str] = {}
        codes_by_rule = {}
        for leaf, texts in compute_leaf_reasons(model, n_reasons).items():
            for text in texts:
                if text not in code_by_text:
                    code_by_text[text] = self._register_text(len(self._texts), text)
            codes_by_rule[model.tree.rule_numbers[leaf]] = "".join(code_by_text[text] for text in texts)
        if code_by_text:
            ((block,),) = lower_standalone(model, self._dialect.max_nesting - 1, None, labels_only=False)
            first, *rest = scores.format_term(
                self._renderer.render_lines(block, lambda item: f"'{codes_by_rule[item.rule]}'")
            )
            self._terms.append([first.removeprefix("+ "), *rest])

    def _register_text(self, number: int, text: str) -> str:
        code = f"{number:0{self._width}}"
        self._texts[code] = text
        return code

    def build_expressions(self, n_reasons: int) -> list[list[str]]:
        dialect = self._dialect
        opening, operator, closing = dialect.concatenation
        concatenation = [f"  {opening}''"]
        for first, *rest in self._terms:
            concatenation += [f"  {operator} {first}", *(f"  {line}" for line in rest)]
        arms = [f"  WHEN '{code}' THEN {quote_text(dialect, text)}" for code, text in self._texts.items()]
        expressions = []
        for rank in range(n_reasons):
            if rank < len(arms):
                slice_arguments = f"{closing}, {rank * self._width + 1}, {self._width})"
                expressions.append([f"CASE {dialect.substring}(", *concatenation, slice_arguments, *arms, "END"])
            else:
                expressions.append([f"CAST(NULL AS {dialect.type_names[0]})"])
        return expressions


def build_reason_expressions(
    model: Ensemble, dialect: SqlDialect, renderer: PredicateRenderer, n_reasons: int, names: Iterator[tuple[str, str]]
) -> tuple[list[list[str]], list[scores.PartialSum]]:
    """Return the lines of an expression for each of `n_reasons` reasons, and the partial sums that they read."""
    scorer = model.scorer
    n_texts = len(model.settings.reason_texts) if model.inner else 0
    codes = _ReasonCodes(dialect, renderer, len(str(n_texts + _count_reasons(scorer))))
    if model.inner:
        codes.add_first_match_rules(model, n_reasons)
    if not model.inner or has_reasons(scorer):
        if scorer.is_standalone:
            codes.add_first_match_rules(scorer, n_reasons)
        elif scorer.has_points:
            codes.add_scorecard_reasons(scorer)
        else:
            codes.add_ensemble_reasons(scorer, n_reasons, names)
    return codes.build_expressions(n_reasons), codes.partial_sums


def _count_reasons(model: Ensemble) -> int:
    """Return an upper bound on the number of reason texts of `model`."""
    if model.has_points and has_reasons(model):
        return len(rank_scorecard_reasons(model))
    return len(model.settings.reason_texts) + len(model.inputs)
