"""Compiled evaluation of a rule list. Each condition is tested on a block of rows at once, without branches."""

import math
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from treegen.jit.decorators import jit_inline, jit_kernel, uint
from treegen.jit.threads import get_thread_count, run_parallel
from treegen.model.conditions import CategorySet
from treegen.model.formulas import AtomicFormula, Formula, get_subject
from treegen.model.rule_list import RuleList
from treegen.model.structure import Array

_BLOCK_SIZE = 1024
_ROWS_PER_TASK = 17 * _BLOCK_SIZE  # With a power of two, the columns of a block would share the same cache sets.
_CODE_OFFSET = 2  # In the tables of members, 0 is a missing value and 1 an unseen category.

# Instructions update `masks[target]`, a mask of the block's rows. `masks[0]` holds the rows that are still undecided.
_COPY, _CLEAR, _UNION, _TEST_RANGE, _TEST_RANGE_OR_MISSING, _TEST_MEMBERS, _SELECT, _COPY_RANGE = range(8)
_INSTRUCTION_DTYPE = np.dtype(
    [
        ("operation", "i8"),
        ("target", "i8"),
        ("source", "i8"),  # Another mask, a row of the values or the codes, or the leaf to select.
        ("offset", "i8"),  # Into the tables of members. For `_COPY_RANGE`, the mask to copy.
        ("min_value", "f8"),
        ("max_value", "f8"),
    ]
)


class _RuleProgram:
    def __init__(self, rules: RuleList) -> None:
        is_categorical = {index: get_subject(rules.schema, index).is_categorical for index in rules.subject_indices}
        self.numeric_indices = [index for index in is_categorical if not is_categorical[index]]
        self.categorical_indices = [index for index in is_categorical if is_categorical[index]]
        self._positions = {
            index: position
            for indices in (self.numeric_indices, self.categorical_indices)
            for position, index in enumerate(indices)
        }
        self._schema = rules.schema
        self._instructions: list[tuple[int, int, int, int, float, float]] = []
        self._members = bytearray(1)
        self._member_offsets: dict[AtomicFormula, int] = {}

        traversal = rules.traversal
        for node, depth in traversal.iter_preorder():
            if not node:
                continue
            self._add_instruction(_COPY, depth, depth - 1)
            if node != traversal.children[traversal.parent[node]][-1]:
                self._add_formula(rules.formulas[node], depth)
            if not traversal.children[node]:
                self._add_instruction(_SELECT, depth, node)
        self.instructions = np.array(self._instructions, _INSTRUCTION_DTYPE)
        self.members = np.array(self._members, np.uint8)
        self.n_masks = int(self.instructions["target"].max()) + 1

    def _add_instruction(self, operation: int, target: int, source: int, offset: int = 0) -> None:
        self._instructions.append((operation, target, source, offset, 0.0, 0.0))

    def _add_formula(self, formula: Formula, target: int) -> None:
        """Add the instructions that remove the rows that fail `formula` from the mask `target`."""
        if isinstance(formula, AtomicFormula):
            self._add_atom(formula, target)
        elif formula.is_conjunction:
            for operand in formula.operands:
                self._add_formula(operand, target)
        else:
            self._add_instruction(_CLEAR, target + 1, 0)
            for operand in formula.operands:
                self._add_instruction(_COPY, target + 2, target)
                self._add_formula(operand, target + 2)
                self._add_instruction(_UNION, target + 1, target + 2)
            self._add_instruction(_COPY, target, target + 1)

    def _add_atom(self, atom: AtomicFormula, target: int) -> None:
        condition = atom.condition
        position = self._positions[atom.feature_index]
        if isinstance(condition, CategorySet):
            if atom not in self._member_offsets:
                n_categories = len(self._schema.features[atom.feature_index].categories)
                is_member = np.full(_CODE_OFFSET + n_categories, condition.negated)
                is_member[[_CODE_OFFSET + code for code in condition.codes]] = not condition.negated
                is_member[0] = condition.missing
                self._member_offsets[atom] = len(self._members)
                self._members += is_member.tobytes()
            self._add_instruction(_TEST_MEMBERS, target, position, self._member_offsets[atom])
            return
        min_value = condition.low if math.isinf(condition.low) else math.nextafter(condition.low, math.inf)
        bounds = (min_value, condition.high) if condition.has_values else (math.inf, -math.inf)
        operation = _TEST_RANGE_OR_MISSING if condition.missing else _TEST_RANGE
        if operation == _TEST_RANGE and self._instructions[-1][:2] == (_COPY, target):  # One pass does both.
            self._instructions[-1] = (_COPY_RANGE, target, position, self._instructions[-1][2], *bounds)
        else:
            self._instructions.append((operation, target, position, 0, *bounds))


_program_cache: WeakKeyDictionary[RuleList, _RuleProgram] = WeakKeyDictionary()


def find_rule_leaves(rules: RuleList, columns: Sequence[Array] | Mapping[int, Array], rows: int | Array) -> Array:
    """Return the int64 leaf index of each row's first matching rule. `rows` is a row count or row indices."""
    if (program := _program_cache.get(rules)) is None:
        program = _program_cache[rules] = _RuleProgram(rules)
    n_rows = rows if isinstance(rows, int) else len(rows)
    leaves = np.zeros(n_rows, np.int64)

    def evaluate_chunk(first: int, worker: int) -> None:
        last = min(first + _ROWS_PER_TASK, n_rows)
        chunk = slice(first, last) if isinstance(rows, int) else rows[first:last]
        values = np.empty((len(program.numeric_indices), last - first))
        for position, index in enumerate(program.numeric_indices):
            values[position] = columns[index][chunk]
        codes = np.empty((len(program.categorical_indices), last - first), np.uint32)
        for position, index in enumerate(program.categorical_indices):
            codes[position] = np.fmax(columns[index][chunk] + _CODE_OFFSET, 0)
        # As wide as the values, so that comparisons need no packing.
        masks = np.empty((program.n_masks, _BLOCK_SIZE), np.int64)
        _run_program(program.instructions, program.members, values, codes, masks, leaves[first:last])

    run_parallel(evaluate_chunk, range(0, n_rows, _ROWS_PER_TASK), get_thread_count())
    return leaves


@jit_kernel
def _run_program(instructions: Array, members: Array, values: Array, codes: Array, masks: Array, leaves: Array) -> None:
    for first in range(0, len(leaves), _BLOCK_SIZE):
        size = min(_BLOCK_SIZE, len(leaves) - first)
        for row in range(size):
            masks[0, row] = 1
        n_undecided = size
        for instruction in instructions:
            mask = masks[instruction.target]
            operation = instruction.operation
            min_value = instruction.min_value
            max_value = instruction.max_value
            if operation == _TEST_RANGE:
                column = values[instruction.source, first:]
                for row in range(size):
                    mask[row] &= (column[row] >= min_value) & (column[row] <= max_value)
            elif operation == _COPY_RANGE:
                column = values[instruction.source, first:]
                source = masks[instruction.offset]
                for row in range(size):
                    mask[row] = source[row] & ((column[row] >= min_value) & (column[row] <= max_value))
            elif operation == _TEST_RANGE_OR_MISSING:
                column = values[instruction.source, first:]
                for row in range(size):
                    mask[row] &= not ((column[row] < min_value) | (column[row] > max_value))
            elif operation == _TEST_MEMBERS:
                block_codes = codes[instruction.source, first:]
                table = members[instruction.offset :]
                for row in range(size):
                    mask[row] &= table[uint(block_codes[row])]
            elif operation == _COPY:
                source = masks[instruction.source]
                for row in range(size):
                    mask[row] = source[row]
            elif operation == _UNION:
                source = masks[instruction.source]
                for row in range(size):
                    mask[row] |= source[row]
            elif operation == _CLEAR:
                for row in range(size):
                    mask[row] = 0
            else:
                n_undecided -= _select_rows(mask, masks[0], size, instruction.source, leaves[first:])
                if n_undecided == 0:
                    break


@jit_inline
def _select_rows(mask: Array, undecided: Array, size: int, leaf: int, leaves: Array) -> int:
    """Assign `leaf` to the undecided rows in `mask`, and return their number."""
    n_selected = 0
    for row in range(size):
        is_selected = mask[row] & undecided[row]
        leaves[row] |= -is_selected & leaf
        undecided[row] ^= is_selected
        n_selected += is_selected
    return n_selected
