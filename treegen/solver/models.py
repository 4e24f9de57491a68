"""Encoding a model's leaves, scores and predictions as literals of a `Problem`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from treegen.model.conditions import Condition, Interval, intersect_conditions
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import SCORE_INDEX, AtomicFormula, Formula
from treegen.model.rule_list import RuleList
from treegen.model.schema import Label
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.solver.encoding import FALSE, TRUE, Assignment
from treegen.solver.problem import Choice, Problem

# Converts a condition on a feature of the model to one on a feature of the problem.
ConditionMapper = Callable[[int, Condition], tuple[int, Condition]]

_MAX_TIGHTENED_NODES = 512  # Tightening takes quadratic time in the nodes of a tree.


class EncodedModel:
    """The outputs of `model` on the row that the variables of `problem` describe."""

    def __init__(self, problem: Problem, model: Ensemble, map_condition: ConditionMapper | None = None) -> None:
        self.problem = problem
        self.model = model
        self.scorer = model.scorer
        self._encoder = problem.encoder
        self._map_condition = map_condition or (lambda index, condition: (index, condition))
        self._score_literals: dict[tuple[int, float], int] = {}

    def encode_formula(self, formula: Formula) -> int:
        if not isinstance(formula, AtomicFormula):
            literals = [self.encode_formula(operand) for operand in formula.operands]
            return self._encoder.encode_and(literals) if formula.is_conjunction else self._encoder.encode_or(literals)
        if formula.feature_index != SCORE_INDEX:
            return self._encoder.encode_condition(*self._map_condition(formula.feature_index, formula.condition))
        assert isinstance(formula.condition, Interval)
        low, high, _ = formula.condition
        index = self.scorer.event_score_index
        return self._encoder.encode_and([self.encode_score_above(index, low), -self.encode_score_above(index, high)])

    @cached_property
    def _leaves(self) -> list[dict[int, int]]:
        """For each tree of the scorer, the literal of each leaf."""
        return [self._encode_leaves(tree) for tree in self.scorer.trees]

    def _encode_leaves(self, tree: Tree) -> dict[int, int]:
        encoder = self._encoder
        traversal = tree.traversal
        reached = {0: TRUE}
        for node, children in enumerate(traversal.children):
            if not children:
                continue
            if isinstance(tree, RuleList):
                for child in children[:-1]:
                    matches = self.encode_formula(tree.formulas[child])
                    reached[child], reached[node] = self.problem.encode_branches(reached[node], [matches, -matches])
                reached[children[-1]] = reached[node]
                continue
            index = traversal.feature[node]
            conditions = [
                encoder.encode_condition(*self._map_condition(index, traversal.condition[c])) for c in children[:-1]
            ]
            conditions.append(-encoder.encode_or(conditions))
            reached.update(zip(children, self.problem.encode_branches(reached[node], conditions), strict=True))
        if not (self.scorer.is_standalone or isinstance(tree, RuleList)) and tree.n_nodes <= _MAX_TIGHTENED_NODES:
            self._tighten_relaxation(tree, reached)
        return {leaf: reached[leaf] for leaf in traversal.leaves}

    def _tighten_relaxation(self, tree: Tree, reached: dict[int, int]) -> None:
        """Bound by each branch's condition the sum of all the highest nodes of `tree` whose conditions imply it."""
        traversal = tree.traversal
        nodes_by_feature: dict[int, list[int]] = defaultdict(list)
        ancestors: dict[int, set[int]] = {0: set()}
        for node in range(1, tree.n_nodes):
            parent = traversal.parent[node]
            nodes_by_feature[traversal.feature[parent]].append(node)
            ancestors[node] = ancestors[parent] | {parent}
        for index, nodes in nodes_by_feature.items():
            conditions = {node: traversal.condition[node] for node in nodes}
            for condition in dict.fromkeys(conditions.values()):
                implying = {node for node, own in conditions.items() if intersect_conditions(own, condition) == own}
                highest = [reached[node] for node in sorted(implying) if implying.isdisjoint(ancestors[node])]
                if len(highest) > 1:
                    implied = self._encoder.encode_condition(*self._map_condition(index, condition))
                    self.problem.add_implication(highest, implied)

    def list_choices(self, index: int, sign: float = 1.0) -> list[Choice]:
        """Return the terms of score `index`, multiplied by `sign`: the base, and then each tree's leaves."""
        choices: list[Choice] = [[(TRUE, sign * self.scorer.transform.base[index])]]
        for tree, leaves in zip(self.scorer.trees, self._leaves, strict=True):
            if 0 <= index - tree.first_score < tree.value.shape[1]:
                values = tree.value[:, index - tree.first_score].tolist()
                choices.append([(literal, sign * values[leaf]) for leaf, literal in leaves.items()])
        return choices

    def list_all_choices(self) -> list[Choice]:
        return [choice for index in range(self.scorer.n_scores) for choice in self.list_choices(index)]

    def compute_scores(self, assignment: Assignment) -> Array:
        """Return float64 (1, n_scores): the scores of the leaves that `assignment` selects."""
        chosen = [[next(leaf for leaf, literal in leaves.items() if assignment(literal))] for leaves in self._leaves]
        return self.scorer.sum_leaf_values(chosen)

    def compute_outputs(self, assignment: Assignment) -> Array:
        return self.scorer.transform.apply_link(self.compute_scores(assignment))[0]

    def encode_score_above(self, index: int, threshold: float) -> int:
        if (index, threshold) not in self._score_literals:
            self._score_literals[index, threshold] = self._compare_score(index, threshold)
        return self._score_literals[index, threshold]

    def _compare_score(self, index: int, threshold: float) -> int:
        if math.isinf(threshold):
            return TRUE if threshold < 0 else FALSE
        choices = self.list_choices(index)
        if self.scorer.is_standalone:
            return self._encoder.encode_or(literal for literal, value in choices[1] if value > threshold)
        low = high = 0.0
        for choice in choices:  # In the model's order, so that rounding cannot pass these bounds.
            low += min(value for _, value in choice)
            high += max(value for _, value in choice)
        if not low <= threshold < high:
            return TRUE if threshold < low else FALSE
        return self.problem.encode_comparison(
            choices, threshold, lambda item: self.compute_scores(item)[0, index] > threshold
        )

    @cached_property
    def predictions(self) -> dict[Label, int]:
        """The literal of each possible prediction. The model must be standalone or a classifier."""
        model = self.model
        if model.is_standalone:
            leaves = self._encode_leaves(model.tree) if model.inner else self._leaves[0]
            return self._group_literals((model.tree.predictions[leaf], literal) for leaf, literal in leaves.items())
        classes = model.schema.classes
        if cutoff := model.transform.cutoff:
            threshold = math.nextafter(cutoff.score, -math.inf) if cutoff.inclusive else cutoff.score
            is_positive = self.encode_score_above(model.transform.cutoff_score_index, threshold)
            return {classes[cutoff.positive]: is_positive, classes[1 - cutoff.positive]: -is_positive}
        indices = range(model.n_scores)
        beats = {(a, b): encode_greater(self, a, self, b) for a in indices for b in range(a)}  # A tie goes to b.
        return {
            classes[a]: self._encoder.encode_and(beats[a, b] if b < a else -beats[b, a] for b in indices if b != a)
            for a in indices
        }

    def group_by_outputs(self) -> dict[frozenset[tuple[Label, float]], int]:
        """Return the literal of each distinct set of probabilities, or number, of a standalone scorer."""
        labels = self.scorer.schema.classes or ("",)
        values = self.scorer.tree.value.tolist()
        return self._group_literals(
            (frozenset(item for item in zip(labels, values[leaf], strict=True) if item[1]), literal)
            for leaf, literal in self._leaves[0].items()
        )

    def _group_literals[Key](self, items: Iterable[tuple[Key, int]]) -> dict[Key, int]:
        groups = defaultdict(list)
        for key, literal in items:
            groups[key].append(literal)
        return {key: self._encoder.encode_or(literals) for key, literals in groups.items()}


def encode_greater(first: EncodedModel, first_index: int, second: EncodedModel, second_index: int) -> int:
    """Return a literal for whether a score of `first` is greater than one of `second`."""

    def evaluate(assignment: Assignment) -> bool:
        return bool(
            first.compute_scores(assignment)[0, first_index] > second.compute_scores(assignment)[0, second_index]
        )

    choices = [*first.list_choices(first_index), *second.list_choices(second_index, -1)]
    return first.problem.encode_comparison(choices, 0.0, evaluate)


def encode_any_term_greater(problem: Problem, first: list[Choice], second: list[Choice]) -> int:
    """Return a literal for whether some term of `first` is greater than the same term of `second`."""
    encoder = problem.encoder
    alternatives = []
    for larger, smaller in zip(first, second, strict=True):
        if larger == smaller:
            continue
        pending = sorted(smaller, key=lambda item: -item[1])
        is_below = FALSE  # Whether the value of `smaller` is below that of the current item.
        for literal, value in sorted(larger, key=lambda item: item[1]):
            while pending and pending[-1][1] < value:
                is_below = encoder.encode_or([is_below, pending.pop()[0]])
            alternatives.append(encoder.encode_and([literal, is_below]))
    return encoder.encode_or(alternatives)


def encode_outputs_differ(first: EncodedModel, second: EncodedModel) -> int:
    """Return a literal for whether the probabilities, or the predicted numbers, of two scorers differ."""
    problem = first.problem
    encoder = problem.encoder
    if first.scorer.is_standalone and second.scorer.is_standalone:
        others = second.group_by_outputs()
        groups = first.group_by_outputs().items()
        return encoder.encode_or(encoder.encode_and([literal, -others.get(key, FALSE)]) for key, literal in groups)
    necessary = TRUE
    if have_same_link(first.scorer, second.scorer):
        alternatives = []
        for index in range(first.scorer.n_scores):
            for a, b in ((first, second), (second, first)):
                terms = a.list_choices(index), b.list_choices(index)
                is_aligned = len(terms[0]) == len(terms[1])
                any_term = encode_any_term_greater(problem, *terms) if is_aligned else TRUE
                if any_term != FALSE:
                    alternatives.append(encoder.encode_and([any_term, encode_greater(a, index, b, index)]))
        necessary = encoder.encode_or(alternatives)

    def evaluate(assignment: Assignment) -> bool:
        first_outputs, second_outputs = (
            dict(zip(item.scorer.schema.classes or ("",), item.compute_outputs(assignment).tolist(), strict=True))
            for item in (first, second)
        )
        return first_outputs != second_outputs

    differs = problem.encode_comparison([*first.list_all_choices(), *second.list_all_choices()], None, evaluate)
    return encoder.encode_and([necessary, differs])


def have_same_link(first: Ensemble, second: Ensemble) -> bool:
    """Return whether equal scores give the two models equal outputs."""

    def describe_link(model: Ensemble) -> tuple[object, ...]:
        transform = model.transform
        positive = transform.cutoff.positive if transform.cutoff and transform.link == "logistic" else None
        link = (
            transform.link,
            transform.scale,
            transform.offset,
            transform.non_negative,
            transform.minus_one,
            transform.calibration,
        )
        return model.schema.classes, model.n_scores, link, positive

    return describe_link(first) == describe_link(second)


def sum_choices(choices: Iterable[Choice]) -> dict[int, float]:
    """Return the coefficient of each literal in the sum of `choices`."""
    terms: dict[int, float] = defaultdict(float)
    for choice in choices:
        for literal, value in choice:
            terms[literal] += value
    return terms
