"""The context of the SQL templates."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, repeat, zip_longest
from typing import Any, Literal, NamedTuple

from treegen.codegen import escaping
from treegen.codegen.backend import get_template_loader
from treegen.codegen.ir import (
    Block,
    ReturnAction,
    collect_predicates,
    lower_rule_list,
    lower_standalone,
    lower_subtree,
)
from treegen.codegen.outputs import OutputColumns, get_label_kind, has_reason_column
from treegen.codegen.predicates import PredicateRenderer
from treegen.codegen.sql import dbt, functions, identifiers, reasons, scores
from treegen.codegen.sql.dialects import SqlDialect
from treegen.codegen.sql.inputs import SqlInputReader, format_operand, quote_name, quote_text
from treegen.codegen.sql.limits import check_engine_limit
from treegen.codegen.sql.values import format_inline_table, format_literal
from treegen.errors import OptionError
from treegen.model.captions import describe_model, describe_scores
from treegen.model.ensemble import Ensemble
from treegen.model.event import require_event
from treegen.model.formatting import format_value
from treegen.model.formulas import SCORE_FEATURE
from treegen.model.rule_list import RuleList
from treegen.model.schema import Feature
from treegen.model.structure import TreeStructure
from treegen.model.traversal import TreeTraversal
from treegen.options import EmitOptions

_COMPARISONS = {
    "at_most": "{x} <= {v}",
    "above": "{x} > {v}",
    "before": "{x} < {v}",
    "from": "{x} >= {v}",
    "is": "{x} = {v}",
    "is_not": "{x} <> {v}",
    "in": "{x} IN ({v})",
    "not_in": "{x} NOT IN ({v})",
}
_PREDICATE_FORMATS = (
    _COMPARISONS
    | {f"{name}_or_missing": sql + " OR {x} IS NULL" for name, sql in _COMPARISONS.items()}
    | {"missing": "{x} IS NULL", "present": "{x} IS NOT NULL", "and": " AND ", "in_and": "({})"}
    | {"or": " OR ", "or_group": "({})", "or_alone": "{}"}
)
_LARGE_ENSEMBLE_LEAVES = 20_000
_MAX_REASONS = 100  # As in `predict`.
_TYPE_ORDER = ("text", "number", "integer", "boolean")


# Users' templates read the fields of these three records and of `SqlDialect` by name.
class CheckedInput(NamedTuple):
    alias: str
    checked: list[str]  # The lines of SQL that read and validate the input.
    reading: str  # The feature's value type.


class ColumnFallback(NamedTuple):
    """A column that the table may have under its exact name or its case-folded name."""

    name: str
    folded: str
    absent: str  # The error message for a table that has neither.


class ComputedColumn(NamedTuple):
    """A column computed from the inputs: a tree's prediction or rule number, a score, or a scorecard's reason."""

    name: str
    lines: list[str]
    parts: list[scores.PartialSum]
    kind: Literal["integer", "number", "text"] = "integer"


class _QueryInputs:
    """The SQL that reads and validates `features`, and the renderer for predicates over them."""

    def __init__(
        self, model: Ensemble, dialect: SqlDialect, options: EmitOptions, features: list[Feature], score: str = ""
    ) -> None:
        """`score` is the SQL for the inner model's score, which a policy's rules test."""
        sources = identifiers.resolve_source_columns(model, dialect, options)
        self._dialect = dialect
        self._used_names = {name.casefold() for name in (*model.metadata.columns, *sources)}
        self._used_names |= {source.column.casefold() for source in sources.values()}
        self.columns: list[CheckedInput] = []
        self.fallbacks: list[ColumnFallback] = []
        self.checks: list[str] = []  # Checks that run for every row, before any predicate.
        references = {}
        for feature in features:
            source = sources[feature.name]
            name = quote_name(dialect, source.column)
            table = "t"
            if source.fallback:
                message = quote_text(dialect, f"The table has no column {source.column}")
                self.fallbacks.append(ColumnFallback(name, dialect.quote_identifier(source.fallback), message))
                table = "named"
            bare_reader = SqlInputReader(dialect, model.schema, feature, name, source)
            qualified_reader = SqlInputReader(dialect, model.schema, feature, f"{table}.{name}", source)
            if options.expression:
                references[feature.name] = bare_reader.value_sql
            else:
                alias, references[feature.name] = self._create_alias(feature.name, name)
                self.columns.append(CheckedInput(alias, qualified_reader.checked_lines, feature.value_type))
            if options.expression or options.strict:
                reader = bare_reader if options.expression or dialect.shape == "exclude" else qualified_reader
                if check := reader.build_check(strict=options.strict):
                    self.checks.append(check)
        self.renderer = build_sql_renderer(dialect, references, score)
        if model.n_leaves > _LARGE_ENSEMBLE_LEAVES and not (model.is_standalone or options.expression):
            formats = {
                name: sql.replace("{v}", dialect.large_ensemble_threshold)
                for name, sql in _PREDICATE_FORMATS.items()
                if name.startswith(("at_most", "above"))
            }
            self.renderer = replace(self.renderer, formats=_PREDICATE_FORMATS | formats)

    def _create_alias(self, name: str, column: str) -> tuple[str, str]:
        """Return the alias of a checked input, and the expression by which predicates refer to it."""
        if self._dialect.shape == "exclude":  # The alias shares a scope with the table's own columns.
            alias = identifiers.sanitize_column_name(self._dialect, "_" + name)
            alias = self._dialect.quote_identifier(escaping.reserve_unique_name(alias, self._used_names))
            return alias, alias
        return column, f"input.{column}"

    def iter_partial_sum_names(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each partial sum, and the expression by which the next stage refers to it."""
        dialect = self._dialect
        for number in count(1):
            check_engine_limit(dialect.limits.partial_sums, dialect.name, number, "partial sums")
            name = escaping.reserve_unique_name(f"part{number}", self._used_names)
            references = {"exclude": name, "subquery": f"input.{name}"}
            yield name, dialect.partial_sum_reference.format(references.get(dialect.shape, f"{name}.total"))


def build_sql_renderer(dialect: SqlDialect, references: dict[str, str], score: str = "") -> PredicateRenderer:
    def format_reference(feature: Feature) -> str:
        return score if feature is SCORE_FEATURE else references[feature.name]

    return PredicateRenderer(_PREDICATE_FORMATS, "  ", format_reference, partial(format_operand, dialect))


def build_routing_case(
    tree: TreeStructure,
    dialect: SqlDialect,
    references: dict[str, str],
    format_leaf: Callable[[int], str] = str,
    score: str = "",
) -> str:
    """Return a CASE expression that evaluates to `format_leaf(leaf)`, with no input checks."""
    if isinstance(tree, RuleList):
        (block,) = lower_rule_list(tree, dialect.max_nesting, None, ReturnAction)
    else:
        traversal = TreeTraversal(tree)
        block = lower_subtree(
            traversal, dialect.max_nesting, lambda node: None if traversal.children[node] else ReturnAction(node)
        )
    lines = build_sql_renderer(dialect, references, score).render_lines(
        block, lambda action: format_leaf(action.prediction)
    )
    context = {"lines": lines, "pad": "", "end": "", "checks": []}
    return get_template_loader(None).render_template("sql/case.j2", context)


def with_implied_outputs(model: Ensemble, options: EmitOptions) -> EmitOptions:
    """Add implied outputs to `options`: a dbt model has every output, and a tree's reasons need its rule number."""
    is_dbt = options.dbt is not None
    if is_dbt and not model.scorer.schema.is_regression:
        return replace(options, probabilities=True)
    if model.is_standalone and (is_dbt or options.reasons or has_reason_column(model, options)):
        return replace(options, rule_number=True)
    return options


def build_sql_context(model: Ensemble, dialect: SqlDialect, options: EmitOptions) -> dict[str, Any]:
    _reject_conflicting_options(options)
    if options.score and model.is_standalone and not model.inner:
        raise OptionError(f"--score needs a scorecard, an ensemble or a policy around a model; got a {model.kind}.")
    outputs = identifiers.build_sql_outputs(model, dialect, options)
    check_engine_limit(dialect.limits.leaves, dialect.name, model.scorer.n_leaves, "leaves")
    if not options.expression:
        check_engine_limit(dialect.limits.columns, dialect.name, len(model.inputs) + len(outputs.names), "columns")
    if _is_view(options):
        column_count = max(len(model.metadata.columns), len(model.inputs)) + len(outputs.names) + options.reasons
        hint = "Select fewer in a subquery."
        check_engine_limit(dialect.limits.view_columns, dialect.name, column_count, "columns", hint)
    if options.dbt is not None:
        dialect = dbt.to_dbt_dialect(dialect)

    table = _format_source_table(model, dialect, options)
    view = options.view and identifiers.quote_user_table(dialect, options.view, options)
    if view and view.casefold() == table.casefold():
        raise OptionError(f"--view would replace {table}, which is what it reads. Give the view another name.")

    if model.inner and not (options.expression and (options.probabilities or options.score)):
        context = _build_policy_context(model, model.inner, dialect, outputs, options, table)
    elif model.is_standalone and not model.inner:
        block, inputs = _lower_rules(model, dialect, options)
        context = _build_tree_context(model, dialect, block, inputs, outputs, options)
        context = _add_query_fields(context, model, dialect, inputs, table, is_sum=False)
    else:
        inputs = _QueryInputs(model, dialect, options, model.inputs)
        context = _build_ensemble_context(model, dialect, inputs, outputs, options)
        context = _add_query_fields(context, model, dialect, inputs, table, is_sum=True)
    return context | {
        "summary": escaping.escape_comment(describe_model(model)),
        "expression": options.expression,
        "probability_label": _format_probability_label(model, options),
        "function": options.function and functions.format_function_opening(model, dialect, options),
        "is_score": options.score,
        "view": view,
        "drops_view": options.replace and dialect.needs_drop_view,
    }


def _add_query_fields(
    context: dict[str, Any], model: Ensemble, dialect: SqlDialect, inputs: _QueryInputs, table: str, *, is_sum: bool
) -> dict[str, Any]:
    return context | {
        "dialect": dialect,
        "barrier": dialect.scoring_barrier if inputs.columns and context.get("outputs") else "",
        "table": table,
        "inputs": inputs.columns,
        "either_spelling": inputs.fallbacks,
        "checks": inputs.checks,
        "is_sum": is_sum,
        "reads_once": is_sum or model.rule_list is not None,
    }


def _lower_rules(
    model: Ensemble, dialect: SqlDialect, options: EmitOptions, score: str = ""
) -> tuple[Block, _QueryInputs]:
    routines = lower_standalone(model, dialect.max_nesting, None, labels_only=not options.has_rule_output)
    ((block,),) = routines
    used_names = {p.feature.name for p in collect_predicates(routines) if p.feature is not SCORE_FEATURE}
    if model.inner and (options.reasons or options.expression):
        used_names.update(feature.name for feature in model.inner.inputs)
    features = [feature for feature in model.inputs if options.strict or feature.name in used_names]
    return block, _QueryInputs(model, dialect, options, features, score)


def _build_policy_context(
    model: Ensemble, inner: Ensemble, dialect: SqlDialect, outputs: OutputColumns, options: EmitOptions, table: str
) -> dict[str, Any]:
    """Return the context of the policy's rules, which select from a subquery that scores `table`."""
    inner_inputs = _QueryInputs(model, dialect, replace(options, strict=False), inner.inputs)
    if options.expression:
        expression = scores.build_score_expressions(inner, dialect, inner_inputs.renderer)[inner.event_score_index]
        score = "(" + " ".join(scores.format_single_sum(expression, dialect)) + ")"
    else:
        score = quote_name(dialect, outputs.scores[inner.event_score_index])
        score = score if dialect.shape == "exclude" else f"t.{score}"
        scoring = _build_ensemble_context(model, dialect, inner_inputs, outputs, options)
        scoring = _add_query_fields(scoring, model, dialect, inner_inputs, table, is_sum=True)
        scoring["barrier"] = dialect.scoring_barrier if inner_inputs.columns else ""
        subquery = get_template_loader(options.templates).render_template("sql/select.j2", scoring).rstrip()
        has_multiline_name = any("\n" in name for name in (table, *(column.alias for column in inner_inputs.columns)))
        table = f"(\n{subquery}\n)" if has_multiline_name else "(\n    " + subquery.replace("\n", "\n    ") + "\n  )"

    block, inputs = _lower_rules(model, dialect, options, score)
    context = _build_tree_context(model, dialect, block, inputs, outputs, options)
    if options.reasons:
        context["results"] += _build_reason_results(model, dialect, inputs, options, inputs.iter_partial_sum_names())
        context |= {"stages": _list_stages(context["results"]), "has_points": False}
    context = _add_query_fields(context, model, dialect, inputs, table, is_sum=False)
    if context["barrier"] == "union":  # It would repeat the subquery.
        context["barrier"] = ""
    return context


def build_header_settings(model: Ensemble, dialect: SqlDialect, options: EmitOptions) -> dict[str, Any]:
    """Return the file header settings that are specific to SQL."""
    settings: dict[str, Any] = identifiers.encode_source_settings(model, dialect, options)
    non_defaults = options.get_non_defaults()
    return settings | {name: value for name, value in non_defaults.items() if name in ("dbt", "reasons", "strict")}


def check_statement_size(source: str, dialect: SqlDialect, options: EmitOptions) -> None:
    limit = dialect.limits.view_bytes if _is_view(options) and dialect.limits.view_bytes else dialect.limits.query_bytes
    check_engine_limit(limit, dialect.name, len(source.encode()), "bytes of SQL")


def _is_view(options: EmitOptions) -> bool:
    """Return whether the SQL becomes a view, which is also the default materialization in dbt."""
    return bool(options.view) or options.dbt is not None


def _format_source_table(model: Ensemble, dialect: SqlDialect, options: EmitOptions) -> str:
    if options.dbt is not None:
        return dbt.format_ref(options.dbt)
    if options.table:
        return identifiers.quote_user_table(dialect, options.table, options)
    return identifiers.quote_table(dialect, model.metadata.table, fold=options.fold_names)


def _reject_conflicting_options(options: EmitOptions) -> None:
    single_value = "--function" if options.function else "--expression"
    if options.dbt is not None and (options.expression or options.view or options.table):
        raise OptionError(f"--dbt writes a whole model over ref(), so it takes no --table, --view or {single_value}.")
    if options.reasons > _MAX_REASONS:
        raise OptionError(f"reasons must be from 1 to {_MAX_REASONS}, not {options.reasons}.")
    if options.expression and options.reasons:
        raise OptionError(f"{single_value} is one value, so it takes no --reasons.")
    if options.replace and not (options.view or options.function):
        raise OptionError("--replace drops a view or a function, so it needs --view or --function.")
    if options.expression and (options.view or options.table):
        raise OptionError(f"{single_value} is one value, so it takes no --table or --view.")
    if options.expression and options.probabilities + options.rule_number + options.score > 1:
        raise OptionError(f"{single_value} is one value: choose --probabilities or --rule-number or --score.")
    if options.score and not options.expression:
        raise OptionError("--score is for --expression or --function. A query has the score anyway.")


def get_probability_class(model: Ensemble) -> int:
    """Return the index of the class whose probability --expression outputs."""
    return require_event(model.scorer, "--expression with --probabilities is one value, so it")


def _format_probability_label(model: Ensemble, options: EmitOptions) -> str | None:
    if not (options.expression and options.probabilities):
        return None
    return escaping.escape_comment(format_value(model.scorer.schema.classes[get_probability_class(model)]))


def _build_tree_context(
    model: Ensemble,
    dialect: SqlDialect,
    block: Block,
    inputs: _QueryInputs,
    outputs: OutputColumns,
    options: EmitOptions,
) -> dict[str, Any]:
    def format_leaf(action: ReturnAction) -> str:
        if options.expression and options.probabilities:
            return format_literal(dialect, action.probabilities[get_probability_class(model)])
        return str(action.rule) if outputs.rule else format_literal(dialect, action.prediction)

    result_name = quote_name(dialect, outputs.rule or outputs.prediction)
    context = {
        "lines": inputs.renderer.render_lines(block, format_leaf),
        "walked": result_name,
        "results": [ComputedColumn(result_name, [], [])],
        "stages": [],
    }
    reason_columns = {}
    if options.reasons and not model.inner:
        names = identifiers.build_reason_columns(model, dialect, options)
        reason_columns = dict(zip(names, reasons.build_tree_reasons(model, options.reasons), strict=True))
    return context | _build_rule_lookups(model, dialect, outputs, reason_columns)


def _build_ensemble_context(
    model: Ensemble, dialect: SqlDialect, inputs: _QueryInputs, outputs: OutputColumns, options: EmitOptions
) -> dict[str, Any]:
    """Return the context of the query that adds up the scores. For a policy, that is the one for its inner model."""
    root = model
    model = root.scorer
    expressions = scores.build_score_expressions(model, dialect, inputs.renderer)
    if options.expression:
        sums = ["(\n  " + "\n  ".join(scores.format_single_sum(score, dialect)) + "\n)" for score in expressions]
        if options.score:
            return {"value": sums[model.event_score_index]}
        if options.probabilities:
            return {"value": scores.build_probabilities_sql(model, dialect, sums)[get_probability_class(model)]}
        return {"value": scores.build_prediction_sql(model, dialect, sums)}

    results = []
    trees_per_stage = scores.compute_trees_per_stage(model, dialect)
    partial_sum_names = inputs.iter_partial_sum_names()
    kind: Literal["integer", "number"] = "integer" if model.has_integer_scores else "number"
    for name, score in zip(outputs.scores, expressions, strict=True):
        if inputs.columns:
            partial_sums, lines = scores.split_partial_sums(score, trees_per_stage, partial_sum_names)
        else:  # A query with no inputs has no subquery to hold a partial sum.
            partial_sums = []
            lines = scores.format_single_sum(score, dialect)
        results.append(ComputedColumn(quote_name(dialect, name), lines, partial_sums, kind))
    sums = [f"walked.{result.name}" for result in results]
    columns = {} if root.inner else {outputs.prediction: scores.build_prediction_sql(model, dialect, sums)}
    if outputs.probabilities:
        columns |= dict(zip(outputs.probabilities, scores.build_probabilities_sql(model, dialect, sums), strict=True))
    if options.reasons and not root.inner:
        results += _build_reason_results(model, dialect, inputs, options, partial_sum_names)
    return {
        "score_comment": escaping.escape_comment(describe_scores(model)),
        "has_points": model.has_integer_scores,
        "results": results,
        "stages": _list_stages(results),
        "outputs": [f"{expression} AS {quote_name(dialect, name)}" for name, expression in columns.items()],
        "rules": None,
    }


def _list_stages(results: list[ComputedColumn]) -> list[list[scores.PartialSum]]:
    """Return the first partial sum of every result, then the second, and so on. Reasons share theirs."""
    chains = {result.parts[0].name: result.parts for result in results if result.parts}
    return [list(filter(None, stage)) for stage in zip_longest(*chains.values())]


def _build_reason_results(
    model: Ensemble, dialect: SqlDialect, inputs: _QueryInputs, options: EmitOptions, names: Iterator[tuple[str, str]]
) -> list[ComputedColumn]:
    expressions, partial_sums = reasons.build_reason_expressions(
        model, dialect, inputs.renderer, options.reasons, names
    )
    columns = zip(identifiers.build_reason_columns(model, dialect, options), expressions, strict=True)
    return [ComputedColumn(quote_name(dialect, name), lines, partial_sums, "text") for name, lines in columns]


def build_score_stages(model: Ensemble, dialect: SqlDialect, names: list[str]) -> list[dict[str, str]]:
    """Return, for each stage, the SQL for each score in `names` over the table's columns, with input checks.

    A long sum takes several stages, each of which adds to the columns that the previous one set.
    """
    inputs = _QueryInputs(model, dialect, EmitOptions(expression=True, guards=True), model.inputs)
    checks = "".join(f"WHEN {check} IS NOT NULL THEN NULL " for check in inputs.checks)
    trees_per_stage = scores.compute_trees_per_stage(model, dialect)
    stages: dict[int, dict[str, str]] = {}
    for name, score in zip(names, scores.build_score_expressions(model, dialect, inputs.renderer), strict=True):
        accumulator = name, dialect.partial_sum_reference.format(dialect.quote_identifier(name))
        partial_sums, last_lines = scores.split_partial_sums(score, trees_per_stage, repeat(accumulator))
        for stage, lines in enumerate([*(partial_sum.lines for partial_sum in partial_sums), last_lines]):
            stages.setdefault(stage, {})[name] = f"CASE {checks}WHEN 1 = 1 THEN {' '.join(lines)} END"
    return list(stages.values())


def collect_rule_outputs(model: Ensemble, outputs: OutputColumns) -> dict[str, list[Any]]:
    """Return the values of each output column, in ascending order of rule number."""
    tree = model.tree
    probabilities = tree.value[tree.rule_leaves].T.tolist() if outputs.probabilities and not model.inner else []
    columns: dict[str, list[Any]] = {outputs.prediction: [tree.predictions[leaf] for leaf in tree.rule_leaves]}
    if outputs.reason:
        columns[outputs.reason] = [model.settings.reason_texts.get(rule.number) for rule in tree.rules]
    return columns | dict(zip(outputs.probabilities, probabilities, strict=False))


def _build_rule_lookups(
    model: Ensemble, dialect: SqlDialect, outputs: OutputColumns, reason_columns: dict[str, list[Any]]
) -> dict[str, Any]:
    """Return the outputs that depend on the rule number, as array lookups or as an inline table to join."""
    if outputs.rule is None:
        return {"outputs": [], "rules": None}
    columns = collect_rule_outputs(model, outputs) | reason_columns
    rule_numbers = [rule.number for rule in model.tree.rules]
    if not dialect.array_lookup:
        rules = format_inline_table(dialect, {outputs.rule: rule_numbers} | columns, "rules")
        return {"outputs": [f"rules.{quote_name(dialect, name)}" for name in columns], "rules": rules}
    index = build_rule_index_sql(rule_numbers, f"walked.{dialect.quote_identifier(outputs.rule)}")
    kinds = {outputs.prediction: get_label_kind(model)} | dict.fromkeys([*reason_columns, outputs.reason or ""], "text")
    lookups = []
    for name, items in columns.items():
        type_name = dialect.type_names[_TYPE_ORDER.index(kinds.get(name, "number"))]
        null = f"CAST(NULL AS {type_name})" if all(item is None for item in items) else "NULL"
        literals = ", ".join(null if item is None else format_literal(dialect, item) for item in items)
        lookup = dialect.array_lookup.format(items=literals, index=index, type=type_name)
        lookups.append(f"{lookup} AS {quote_name(dialect, name)}")
    return {"outputs": lookups, "rules": None}


def build_rule_index_sql(rule_numbers: list[int], rule_sql: str) -> str:
    """Return SQL for the 1-based index of `rule_sql` in the ascending `rule_numbers`, where an edit can skip some."""
    if rule_numbers[-1] == len(rule_numbers):
        return rule_sql
    arms = " ".join(f"WHEN {number} THEN {index}" for index, number in enumerate(rule_numbers, 1))
    return f"CASE {rule_sql} {arms} END"
