"""The intermediate representation: trees as flat programs, with routing and layout decided once for all backends."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

from treegen.model.captions import format_points_caption, format_rule_caption
from treegen.model.conditions import Condition, Interval, compute_bounds
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import (
    AtomicFormula,
    Formula,
    build_region_formula,
    find_punctured_range,
    format_formula,
    get_subject,
    iter_atoms,
)
from treegen.model.merging import merge_equal_leaves
from treegen.model.rule_list import RuleList
from treegen.model.schema import Feature, Label, Schema
from treegen.model.slope import Slope
from treegen.model.traversal import TreeTraversal
from treegen.model.tree import Tree


class Predicate(NamedTuple):
    """A condition in operators that every language has. It is false for a missing value unless `or_missing`."""

    feature: Feature
    operator: Literal["at_most", "above", "before", "from", "equals", "in", "not_in", "missing", "present"]
    operands: list[Any]
    or_missing: bool = False


class Disjunction(NamedTuple):
    """It holds if all the predicates of some alternative do."""

    alternatives: tuple[tuple[Predicate | Disjunction, ...], ...]


Conjunction = tuple[Predicate | Disjunction, ...]


class ReturnAction(NamedTuple):
    prediction: Label
    rule: int = 0
    probabilities: tuple[float, ...] = ()
    comment: str = ""


class AddAction(NamedTuple):
    """Add `amounts` to the scores, starting at index `first_score`."""

    first_score: int
    amounts: list[float]
    comment: str = ""
    slope: Slope | None = None  # If set, `amounts` are for each of its steps.


class CallAction(NamedTuple):
    routine_index: int


Action = ReturnAction | AddAction | CallAction


class Instruction(NamedTuple):
    """One line of a program. Within a block, only the first instruction whose predicates all hold is executed.

    when       if the predicates hold, execute `action`
    open       if the predicates hold, enter a block
    otherwise  execute `action`; the last instruction of a block, absent from a scorecard rule
    close      the end of a block
    """

    kind: Literal["when", "open", "otherwise", "close"]
    depth: int
    predicates: Conjunction = ()
    action: Action | None = None


Block = list[Instruction]  # The instructions of one tree or subtree.
Routine = list[Block]  # Blocks that run in sequence.


def lower_subtree(
    traversal: TreeTraversal, max_nesting: int, get_action: Callable[[int], Action | None], root: int = 0
) -> Block:
    """Lower the subtree at `root`, down to the nodes for which `get_action` returns an action.

    Beyond `max_nesting`, a block's predicates are repeated on each of its lines, joined by AND.
    """
    block: Block = []
    stack: list[tuple[int | None, int, tuple[Predicate, ...]]] = [(root, 0, ())]  # None closes a block.
    while stack:
        node, depth, predicates = stack.pop()
        if node is None:
            block.append(Instruction("close", depth))
        elif action := get_action(node):
            block.append(Instruction("when" if predicates else "otherwise", depth, predicates, action))
        elif predicates and depth < max_nesting:
            block.append(Instruction("open", depth, predicates))
            stack += [(None, depth, ()), (node, depth + 1, ())]
        else:
            *other_children, last_child = traversal.children[node]
            stack.append((last_child, depth, predicates))
            for child in reversed(other_children):
                branch = lower_condition(traversal.get_parent_feature(child), traversal.condition[child])
                stack.append((child, depth, (*predicates, *branch)))
    return block


def lower_condition(feature: Feature, condition: Condition) -> list[Predicate]:
    """Return predicates whose conjunction is equivalent to `condition`."""
    if not condition.has_values:
        return [Predicate(feature, "missing", [])]
    if condition.has_all_values:
        return [] if condition.missing else [Predicate(feature, "present", [])]
    if isinstance(condition, Interval):
        if condition.is_point and not condition.missing:
            return [Predicate(feature, "equals", [condition.high])]
        bounds = compute_bounds(feature, condition)
        return [Predicate(feature, operator, [value], condition.missing) for operator, value in bounds]
    operands = feature.list_aliases(condition.codes)
    if feature.kind == "boolean" and condition.negated:  # "Is true" reads better than "is not false".
        if len(operands) == 2:
            return [Predicate(feature, "missing", [])]
        return [Predicate(feature, "in", [1 - operands[0]], condition.missing)]
    return [Predicate(feature, "not_in" if condition.negated else "in", operands, condition.missing)]


def lower_formula(schema: Schema, formula: Formula) -> Conjunction:
    if isinstance(formula, AtomicFormula):
        return tuple(lower_condition(get_subject(schema, formula.feature_index), formula.condition))
    punctured = find_punctured_range(formula)
    if punctured and not punctured.others and not get_subject(schema, punctured.atom.feature_index).time_scale:
        feature = get_subject(schema, punctured.atom.feature_index)
        interval = punctured.atom.condition
        sides = (
            Disjunction(((Predicate(feature, "before", [x]),), (Predicate(feature, "above", [x], interval.missing),)))
            for x in punctured.excluded
        )
        return (*(() if interval.has_all_values else lower_condition(feature, interval)), *sides)
    operands = tuple(lower_formula(schema, operand) for operand in formula.operands)
    return tuple(chain.from_iterable(operands)) if formula.is_conjunction else (Disjunction(operands),)


def lower_rule_list(
    rules: RuleList, max_nesting: int, routine_size: int | None, build_action: Callable[[int], Action]
) -> list[Block]:
    """Lower `rules` to one instruction per line. Past `routine_size`, the rest of a group continues in a new block."""
    pending = [rules.traversal.children[0]]  # The sibling nodes of each block.
    blocks: list[Block] = []
    size = 0

    def lower_siblings(nodes: list[int], depth: int, enclosing: Conjunction) -> None:
        nonlocal size
        block = blocks[-1]
        for position, node in enumerate(nodes):
            is_last = node == nodes[-1]
            if routine_size and size > routine_size and not is_last:
                call = CallAction(len(pending))
                pending.append(nodes[position:])
                block.append(Instruction("when" if enclosing else "otherwise", depth, enclosing, call))
                return
            predicates = enclosing if is_last else enclosing + lower_formula(rules.schema, rules.formulas[node])
            size += 1 + sum(len(p.operands) + _PREDICATE_OVERHEAD for p in _iter_predicates(predicates))
            children = rules.traversal.children[node]
            if not children:
                block.append(Instruction("when" if predicates else "otherwise", depth, predicates, build_action(node)))
            elif predicates and depth < max_nesting and len(children) > 1:
                block.append(Instruction("open", depth, predicates))
                lower_siblings(children, depth + 1, ())
                block.append(Instruction("close", depth))
            else:
                lower_siblings(children, depth, predicates)

    while len(blocks) < len(pending):
        blocks.append([])
        size = 0
        lower_siblings(pending[len(blocks) - 1], 0, ())
    return blocks


def lower_standalone(
    model: Ensemble, max_nesting: int, routine_size: int | None, *, labels_only: bool
) -> list[Routine]:
    """Lower a tree, a rule list or a policy's rules to routines of one returning block each."""
    rules = model.rule_list
    if rules is None:
        return lower_tree(model.tree, max_nesting, routine_size, labels_only=labels_only)

    def build_return_action(node: int) -> ReturnAction:
        number = rules.rule_numbers[node]
        probabilities = () if rules.class_indices is None or model.inner else tuple(rules.value[node].tolist())
        remarks = [format_rule_caption(rules, [node])]
        if number in model.settings.reason_texts and not model.inner:
            remarks.append(model.settings.reason_texts[number])
        remarks += [format_formula(rules.schema, atom) for atom in iter_atoms(rules.formulas[node]) if atom.written]
        return ReturnAction(rules.predictions[node], number, probabilities, "; ".join(remarks))

    return [[block] for block in lower_rule_list(rules, max_nesting, routine_size, build_return_action)]


def lower_tree(tree: Tree, max_nesting: int, routine_size: int | None, *, labels_only: bool) -> list[Routine]:
    """Lower a single `tree` to routines of one returning block each. `labels_only` merges equal adjacent leaves."""
    merged, members = (
        merge_equal_leaves(tree, tree.predictions) if labels_only else (tree, [[node] for node in range(tree.n_nodes)])
    )
    probabilities = tree.value.tolist() if tree.class_indices is not None and not labels_only else None

    def build_return_action(node: int) -> ReturnAction:
        leaf = members[node][0]
        leaf_probabilities = tuple(probabilities[leaf]) if probabilities else ()
        caption = format_rule_caption(tree, members[node])
        return ReturnAction(tree.predictions[leaf], tree.rule_numbers[leaf], leaf_probabilities, caption)

    n_outputs = len(probabilities[0]) if probabilities else 1
    roots = _select_routine_roots(merged.traversal, routine_size, n_outputs)
    blocks = _lower_blocks(merged.traversal, max_nesting, roots, build_return_action, first_index=1)
    return [[block] for block in blocks]


def lower_term(model: Ensemble, tree: Tree, max_nesting: int, *, has_slopes: bool) -> Block:
    """Lower one `tree` of an ensemble to a single block that adds to the scores."""
    return _lower_term_blocks(model, tree, max_nesting, None, 0, has_slopes=has_slopes)[0]


def lower_ensemble(model: Ensemble, max_nesting: int, routine_size: int | None, *, has_slopes: bool) -> list[Routine]:
    """Lower `model` to routines that add to the scores. The first is the entry point and calls any others."""
    subtrees: list[Routine] = []
    blocks = []
    for tree in model.trees:
        block, *subtree_blocks = _lower_term_blocks(
            model, tree, max_nesting, routine_size, len(subtrees) + 1, has_slopes=has_slopes
        )
        blocks.append(block)
        subtrees += [[part] for part in subtree_blocks]
    return group_blocks(blocks, subtrees, routine_size)


def group_blocks(blocks: list[Block], subtrees: list[Routine], routine_size: int | None) -> list[Routine]:
    """Return routines that run `blocks` in order. `subtrees` are the routines, from index 1, that the blocks call."""
    if routine_size is None:
        return [blocks]
    sizes = [_compute_block_size(block) for block in blocks]
    if not subtrees and sum(sizes) <= routine_size:
        return [blocks]
    groups: list[Routine] = []
    group_size = routine_size
    for block, size in zip(blocks, sizes, strict=True):
        if group_size + size > routine_size:
            groups.append([])
            group_size = 0
        groups[-1].append(block)
        group_size += size
    first_index = len(subtrees) + 1
    calls = [[Instruction("otherwise", 0, (), CallAction(first_index + index))] for index in range(len(groups))]
    return [calls, *subtrees, *groups]


def _lower_term_blocks(
    model: Ensemble, tree: Tree, max_nesting: int, routine_size: int | None, first_index: int, *, has_slopes: bool
) -> list[Block]:
    values = tree.value.tolist()
    if model.has_points and tree.slope and not has_slopes:
        return _lower_steps(model, tree)
    if model.has_points:
        predicates = lower_formula(model.schema, tree.rule.formula)
        action = AddAction(0, tree.rule.value.tolist(), format_points_caption(model, tree.rule), tree.slope)
        return [[Instruction("when" if predicates else "otherwise", 0, predicates, action)]]

    def build_add_action(leaf: int) -> AddAction:
        return AddAction(
            tree.first_score, values[leaf], format_rule_caption(tree, [leaf]) if model.is_standalone else ""
        )

    if isinstance(tree, RuleList):
        return lower_rule_list(tree, max_nesting, None, build_add_action)
    roots = _select_routine_roots(
        tree.traversal, routine_size, n_outputs=max(int((tree.value != 0).sum(axis=1).max()), 1)
    )
    return _lower_blocks(tree.traversal, max_nesting, roots, build_add_action, first_index)


def _lower_steps(model: Ensemble, tree: Tree) -> list[Block]:
    """Lower a rule with a slope to one instruction per step, for a backend that has no arithmetic for it."""
    caption = format_points_caption(model, tree.rule)
    block = []
    for region, points in tree.rule.iter_regions():
        predicates = lower_formula(model.schema, build_region_formula(region))
        block.append(Instruction("when", 0, predicates, AddAction(0, points.tolist(), caption)))
    return [block]


def _lower_blocks(
    traversal: TreeTraversal,
    max_nesting: int,
    roots: list[int],
    build_action: Callable[[int], Action],
    first_index: int,
) -> list[Block]:
    """Return the tree's root block, then one for each of `roots`, with routine indices from `first_index`."""
    calls = {root: CallAction(index) for index, root in enumerate(roots, first_index)}

    def lower_block(root: int) -> Block:
        def get_action(node: int) -> Action | None:
            if not traversal.children[node]:
                return build_action(node)
            return None if node == root else calls.get(node)

        return lower_subtree(traversal, max_nesting, get_action, root)

    return [lower_block(root) for root in (0, *roots)]


_PREDICATE_OVERHEAD = 2  # The size of a predicate beyond its operands, in units of `routine_size`.


def _compute_block_size(block: Block) -> int:
    size = sum(len(p.operands) + _PREDICATE_OVERHEAD for p in collect_predicates([[block]]))
    actions = [instruction.action for instruction in block]
    return size + sum(max(sum(map(bool, item.amounts)) - 1, 0) for item in actions if isinstance(item, AddAction)) + 1


def _select_routine_roots(traversal: TreeTraversal, routine_size: int | None, n_outputs: int) -> list[int]:
    """Return the roots of the subtrees that get their own routine, so that none greatly exceeds `routine_size`."""
    if not routine_size:
        return []
    sizes = [0] * len(traversal.children)
    roots = []
    for node in reversed(range(len(sizes))):
        children = traversal.children[node]
        if not children:
            sizes[node] = n_outputs - 1
            continue
        predicates = (
            predicate
            for child in children[:-1]
            for predicate in lower_condition(traversal.get_parent_feature(child), traversal.condition[child])
        )
        split_size = sum(len(predicate.operands) + _PREDICATE_OVERHEAD for predicate in predicates)
        sizes[node] = split_size + sum(sizes[child] for child in children)
        if sizes[node] <= routine_size:
            continue
        for child in sorted(children, key=lambda child: -sizes[child]):
            if sizes[node] > routine_size and traversal.children[child]:
                roots.append(child)
                sizes[node] -= sizes[child]
    return sorted(roots)


def collect_predicates(routines: list[Routine]) -> list[Predicate]:
    instructions = (instruction for routine in routines for block in routine for instruction in block)
    return [predicate for instruction in instructions for predicate in _iter_predicates(instruction.predicates)]


def _iter_predicates(conjunction: Conjunction) -> Iterator[Predicate]:
    for item in conjunction:
        if isinstance(item, Predicate):
            yield item
        else:
            for alternative in item.alternatives:
                yield from _iter_predicates(alternative)
