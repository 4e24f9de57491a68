"""Template contexts for programming languages. docs/templates.md describes each field."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from treegen.codegen import escaping, ir
from treegen.codegen.backend import BackendConfig
from treegen.codegen.base_context import ModelContext, RenderedRoutine, check_backend_limit
from treegen.codegen.calibration import CalibrationRenderer, MathSyntax
from treegen.codegen.outputs import can_overflow, has_vector_leaves
from treegen.codegen.predicates import PredicateRenderer, RenderedLine
from treegen.codegen.slopes import SlopeSyntax
from treegen.errors import UnsupportedModelError
from treegen.model import captions
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_value
from treegen.model.formulas import SCORE_FEATURE, format_formula
from treegen.model.reasons import compute_leaf_reasons, has_reasons
from treegen.model.rule_list import RuleList
from treegen.model.scorecard_reasons import rank_scorecard_reasons
from treegen.options import EmitOptions


class TemplateRule(NamedTuple):
    number: int
    prediction: str
    probabilities: list[str]


class TemplateReason(NamedTuple):
    test: str
    text: str
    column: str  # Empty for the last reason, if it is for a row that has no other.


class DiagramNode(NamedTuple):
    id: int
    parent: int
    is_leaf: bool
    label: str
    branch: str


class TemplateCutoff(NamedTuple):
    score: int  # The index of the score that is compared.
    operator: str
    value: str
    positive: str
    negative: str
    positive_index: int
    is_whole: bool  # Whether `value` is an integer, so that points compare with it without a cast.


class TreeContext(ModelContext):
    """The context of a single tree or a rule list, which is rendered as early returns."""

    @cached_property
    def _ir_routines(self) -> list[ir.Routine]:
        backend = self._backend
        routine_size = (self._model.rule_list and backend.list_routine_size) or backend.routine_size
        routines = ir.lower_standalone(self._model, backend.max_nesting, routine_size, labels_only=not self.by_rule)
        _check_category_limit(routines, backend)
        return routines

    @cached_property
    def routines(self) -> list[RenderedRoutine]:
        renderer = self._build_renderer(self._backend.read)
        return [
            RenderedRoutine(_format_routine_name(index), renderer.render_lines(block, self._format_return_value))
            for index, (block,) in enumerate(self._ir_routines)
        ]

    @property
    def local_lines(self) -> list[RenderedLine]:
        """`lines`, for code that first reads each of `tested` into a variable that has its identifier."""
        ((block,),) = self._ir_routines
        return self._build_renderer({"any": "{identifier}"}).render_lines(block, self._format_return_value)

    def _format_return_value(self, action: ir.ReturnAction | ir.CallAction) -> str:
        if isinstance(action, ir.CallAction):
            return self._backend.call.format(**_build_routine_fields(action))
        prediction = self._format_prediction(action.prediction)
        if not self.by_rule:
            return prediction
        probabilities = ", ".join(map(repr, action.probabilities)) if self.probabilities else ""
        return self._backend.outcome.format(rule=action.rule, prediction=prediction, probabilities=probabilities)

    @cached_property
    def rules(self) -> list[TemplateRule]:
        tree = self._model.tree
        probabilities = tree.value.tolist() if self.classes else [[]] * tree.n_nodes
        rules = []
        for leaf in tree.rule_leaves:
            prediction = self._format_prediction(tree.predictions[leaf])
            rules.append(TemplateRule(tree.rule_numbers[leaf], prediction, list(map(repr, probabilities[leaf]))))
        return rules

    @property
    def reasons(self) -> dict[int, list[str]]:
        """The reason literals, by rule number."""
        by_leaf = compute_leaf_reasons(self._model, self.n_reasons)
        tree = self._model.tree
        return {tree.rule_numbers[leaf]: list(map(self.quote_string, by_leaf[leaf])) for leaf in tree.rule_leaves}

    @property
    def rules_are_consecutive(self) -> bool:
        return self.rules[-1].number == len(self.rules)

    @cached_property
    def nodes(self) -> list[DiagramNode]:
        tree = self._model.tree
        if isinstance(tree, RuleList):
            return self._list_flowchart_nodes(tree)
        traversal = tree.traversal
        nodes = []
        for node, _ in traversal.iter_preorder():
            is_leaf = not traversal.children[node]
            if is_leaf:
                caption = captions.format_rule_caption(tree, [node])
                lines = [captions.format_prediction(tree, node), caption, captions.format_event_rate(tree, node)]
                label = "\n".join(filter(None, lines))
            else:
                label = format_value(tree.schema.features[traversal.feature[node]].name)
            branch = self.quote_string(captions.format_branch(tree, node) if node else "")
            nodes.append(DiagramNode(node, traversal.parent[node], is_leaf, self.quote_string(label), branch))
        return nodes

    def _list_flowchart_nodes(self, rules: RuleList) -> list[DiagramNode]:
        """Return a node for each condition, with a "yes" branch to its outcome and a "no" branch to the next rule."""
        nodes: list[DiagramNode] = []
        traversal = rules.traversal
        next_edges = {0: (-1, "")}  # By group: the diagram node and the branch that lead to its next rule.

        def add_node(edge: tuple[int, str], lines: list[str], *, is_leaf: bool) -> int:
            label = self.quote_string("\n".join(filter(None, lines)))
            nodes.append(DiagramNode(len(nodes), edge[0], is_leaf, label, self.quote_string(edge[1])))
            return len(nodes) - 1

        for node, _ in list(traversal.iter_preorder())[1:]:
            group = traversal.parent[node]
            edge = next_edges[group]
            if node != traversal.children[group][-1]:
                test = add_node(edge, [format_formula(rules.schema, rules.formulas[node])], is_leaf=False)
                edge = test, "yes"
                next_edges[group] = test, "no"
            next_edges[node] = edge
            if not traversal.children[node]:
                reason = self._model.settings.reason_texts.get(rules.rule_numbers[node], "")
                lines = [captions.format_prediction(rules, node), captions.format_rule_caption(rules, [node]), reason]
                add_node(edge, lines, is_leaf=True)
        return nodes


class DecisionContext(TreeContext):
    """The rules of a policy, which return a decision and can test the variable `score`."""

    def __init__(self, model: Ensemble, backend: BackendConfig, options: EmitOptions, sets: dict[str, str]) -> None:
        super().__init__(model, backend, options)
        self._sets = sets
        self.score_index = model.scorer.event_score_index
        self.tests_score = any(p.feature is SCORE_FEATURE for p in ir.collect_predicates(self._ir_routines))

    @property
    def indexed_lines(self) -> list[RenderedLine]:
        """`lines`, for code in which the row is a list: the scores, and then the raw value of each of `tested`."""
        n_scores = self._model.scorer.n_scores
        named_inputs = self._inputs_by_name
        names = {item: self.quote_string(str(index)) for index, item in enumerate(self.tested, n_scores)}
        self._inputs_by_name = {key: item._replace(name=names.get(item, "")) for key, item in named_inputs.items()}
        renderer = self._build_renderer(self._backend.read)
        self._inputs_by_name = named_inputs
        return renderer.render_lines(self._ir_routines[0][0], self._format_return_value)

    def _format_return_value(self, action: ir.ReturnAction | ir.CallAction) -> str:
        syntax = self._backend.decision
        assert syntax is not None
        if isinstance(action, ir.CallAction):
            name = f"rules{action.routine_index + 1}"
            return syntax.call.format(routine=name, Routine=escaping.to_pascal_case(name))
        reason = self.quote_string(self._model.settings.reason_texts.get(action.rule, ""))
        prediction = self._format_prediction(action.prediction)
        return syntax.outcome.format(rule=action.rule, prediction=prediction, reason=reason, function=self.function)


class EnsembleContext(ModelContext):
    """The context of an ensemble or scorecard: statements that add to the scores, then a link and a decision.

    For a policy, it is the context of the inner model, of any kind, and `decision` has the policy's rules.
    """

    is_sum = True

    def __init__(self, model: Ensemble, backend: BackendConfig, options: EmitOptions) -> None:
        super().__init__(model, backend, options)
        if model.inner:
            self.decision = DecisionContext(model, backend, options, self._sets)
            model = model.inner
        transform = model.transform
        self.scorer_kind = model.kind
        self.has_points = model.has_points
        self.has_integer_scores = model.has_integer_scores
        self.n_scores = model.n_scores
        self.link = transform.link
        self.non_negative = transform.non_negative
        self.after_exp = " - 1.0" if transform.minus_one else ""
        self.calibration = calibration = transform.calibration
        is_interpolation = calibration and calibration.input == "score" and not calibration.gives_log_odds
        self.uses_math = transform.uses_exp and not is_interpolation
        self.score_type = backend.types.get("integer" if model.has_integer_scores else "number", "")
        self.score_comment = self._escape_comment(captions.describe_scores(model))
        self.total = "points" if model.has_points else "score" if model.n_scores == 1 else "scores"
        self.base = [self._format_score(base) for base in transform.base]
        self.may_overflow = can_overflow(model)
        # An expression has one value, so a tree with vector leaves would be traversed once per score.
        self.as_expressions = self._is_above_leaf_limit(backend.sum.expressions_above) and not has_vector_leaves(model)
        self.scale = repr(float(transform.scale)) if transform.scale != 1 or model.has_integer_scores else None
        self.cutoff = None
        if cutoff := transform.cutoff:
            is_whole = float(cutoff.score).is_integer()
            self.cutoff = TemplateCutoff(
                score=transform.cutoff_score_index,
                operator=">=" if cutoff.inclusive else ">",
                value=self._format_score(cutoff.score) if is_whole else repr(float(cutoff.score)),
                positive=self.classes[cutoff.positive],
                negative=self.classes[1 - cutoff.positive],
                positive_index=cutoff.positive,
                is_whole=is_whole,
            )

    def scaled(self, score: str) -> str:
        if offset := self._model.scorer.transform.offset:
            score = f"({score} {'-' if offset > 0 else '+'} {abs(offset)!r})"
        score = f"{score} / {self.scale}" if self.scale else score
        return self._math_syntax.format_max(score, "0.0") if self.non_negative else score

    def calibrated(self, scaled_score: str, interpolation: str) -> str:
        """Return the probability of class 1. `interpolation` is the format of a call that runs `calibration_lines`."""
        assert self.calibration is not None
        return CalibrationRenderer(self.calibration, self._math_syntax).format_probability(
            scaled_score, interpolation.format
        )

    @property
    def calibration_lines(self) -> list[RenderedLine]:
        assert self.calibration is not None
        return CalibrationRenderer(self.calibration, self._math_syntax).list_segments("x")

    @cached_property
    def _math_syntax(self) -> MathSyntax:
        syntax = self._backend.sum
        if not (syntax.max and syntax.exp and syntax.log):
            raise UnsupportedModelError("The backend's [sum] table lacks 'max', 'exp' or 'log', which the model needs.")
        return MathSyntax(
            lambda number: repr(float(number)),
            lambda x, y: syntax.max.format(x=x, y=y),
            lambda x: syntax.exp.format(x=x),
            lambda x: syntax.log.format(x=x),
        )

    @cached_property
    def _slope_syntax(self) -> SlopeSyntax | None:
        syntax = self._backend.sum
        if not (syntax.clip and syntax.floor):
            return None
        return SlopeSyntax(
            self._format_operand,
            lambda value, low, high: syntax.clip.format(x=value, low=low, high=high),
            lambda value: syntax.floor.format(x=value, type=self.score_type.strip()),
        )

    def _format_score(self, amount: float) -> str:
        return self.format_label(int(amount)) if self._model.has_integer_scores else repr(float(amount))

    @cached_property
    def _ir_routines(self) -> list[ir.Routine]:
        routines = ir.lower_ensemble(
            self._model, self._backend.max_nesting, self._backend.sum.routine_size, has_slopes=bool(self._slope_syntax)
        )
        check_backend_limit(self._backend.sum.most_routines, len(routines), "routines")
        _check_category_limit(routines, self._backend)
        return routines

    @cached_property
    def routines(self) -> list[RenderedRoutine]:
        syntax = self._backend.sum
        if syntax.reads_once:
            renderer = self._build_renderer({"any": syntax.read if len(self._ir_routines) == 1 else syntax.shared_read})
        else:
            renderer = self._build_renderer(self._backend.read)
        routines = []
        for index, blocks in enumerate(self._ir_routines):
            lines: list[str] = []
            for block in blocks:
                lines += renderer.render_statements(block, syntax.blocks, partial(self._format_statements, renderer))
            routines.append(RenderedRoutine(_format_routine_name(index), lines))
        return routines

    def _format_statements(self, renderer: PredicateRenderer, action: ir.AddAction | ir.CallAction) -> list[str]:
        syntax = self._backend.sum
        if isinstance(action, ir.CallAction):
            format_string = syntax.call if self.n_scores == 1 else syntax.call_many
            return [format_string.format(total=self.total, function=self.function, **_build_routine_fields(action))]
        amounts = dict(enumerate(action.amounts, action.first_score))
        nonzero = {index: amount for index, amount in amounts.items() if amount} or {action.first_score: 0.0}
        statements = []
        for index, amount in nonzero.items():
            text = self._format_score(abs(amount))
            if action.slope and self._slope_syntax:
                text = self._slope_syntax.format_product(text, action.slope, self._model.schema, renderer)
            score = self.total if self.n_scores == 1 else f"{self.total}[{index}]"
            statements.append(syntax.add.format(score=score, operator="-=" if amount < 0 else "+=", amount=text))
        return statements

    @property
    def reasons(self) -> list[TemplateReason]:
        """A scorecard's possible reasons, strongest first. A row has the first that it meets for each column."""
        model = self._model
        renderer = self._build_renderer(self._backend.read)
        reasons = []
        for reason in rank_scorecard_reasons(model) if self.has_points and has_reasons(model) else ():
            test = renderer.render_conjunction(ir.lower_formula(model.schema, reason.formula))
            index = reason.feature_index
            column = "" if index is None else self.quote_string(model.schema.features[index].name)
            reasons.append(TemplateReason(test, self.quote_string(reason.text), column))
        return reasons

    @property
    def reason_lines(self) -> list[RenderedLine]:
        """For a policy around a tree or a rule list: lines whose `answer` lists the inner model's reasons."""
        model = self._model
        if not (model.is_standalone and has_reasons(model)):
            return []
        by_leaf = compute_leaf_reasons(model, self.n_reasons)
        texts = {model.tree.rule_numbers[leaf]: ", ".join(map(self.quote_string, by_leaf[leaf])) for leaf in by_leaf}
        ((block,),) = ir.lower_standalone(model, self._backend.max_nesting, None, labels_only=False)
        return self._build_renderer(self._backend.read).render_lines(block, lambda action: f"[{texts[action.rule]}]")

    @property
    def terms(self) -> list[list[list[RenderedLine]]]:
        """For each score, the lines of each tree that adds to it, for backends that use expressions."""
        renderer = self._build_renderer({"any": self._backend.sum.read} if self.as_expressions else self._backend.read)
        return render_score_terms(
            self._model, renderer, self._backend.max_nesting, self._format_score, self._slope_syntax
        )


def render_score_terms(
    model: Ensemble,
    renderer: PredicateRenderer,
    max_nesting: int,
    format_score: Callable[[float], str],
    slope_syntax: SlopeSyntax | None,
) -> list[list[list[RenderedLine]]]:
    def format_amount(offset: int, action: ir.AddAction) -> str:
        text = format_score(action.amounts[offset])
        return (
            slope_syntax.format_product(text, action.slope, model.schema, renderer)
            if action.slope and slope_syntax
            else text
        )

    terms: list[list[list[RenderedLine]]] = [[] for _ in range(model.n_scores)]
    for tree in model.trees:
        block = ir.lower_term(model, tree, max_nesting, has_slopes=bool(slope_syntax))
        if block[-1].kind != "otherwise":
            block = [*block, ir.Instruction("otherwise", 0, (), ir.AddAction(0, [0.0] * model.n_scores))]
        for offset in np.flatnonzero(tree.value[tree.is_leaf].any(axis=0)).tolist():
            lines = renderer.render_lines(block, partial(format_amount, offset))
            terms[tree.first_score + offset].append(lines)
    return terms


def build_model_context(model: Ensemble, backend: BackendConfig, options: EmitOptions) -> ModelContext:
    is_sum = not model.is_standalone or (model.inner is not None and backend.decision is not None)
    return EnsembleContext(model, backend, options) if is_sum else TreeContext(model, backend, options)


def _format_routine_name(index: int) -> str:
    return f"part{index + 1}"


def _build_routine_fields(call: ir.CallAction) -> dict[str, str]:
    name = _format_routine_name(call.routine_index)
    return {"routine": name, "Routine": escaping.to_pascal_case(name)}


def _check_category_limit(routines: list[ir.Routine], backend: BackendConfig) -> None:
    if backend.most_categories:
        n_categories = max((len(predicate.operands) for predicate in ir.collect_predicates(routines)), default=0)
        check_backend_limit(backend.most_categories, n_categories, "categories in one predicate")
