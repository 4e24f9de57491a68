"""Compiled loops that match binned rows against rules."""

from typing import NamedTuple

from numba import float32, uint8

from treegen.jit.decorators import jit_kernel, jit_subroutine, uint
from treegen.model.structure import Array
from treegen.training.binned.binning import MAX_BINS

IDENTITY, LOGISTIC, SOFTMAX, POISSON, GAMMA = range(5)  # The last two are losses with a log link.
LOG_LINKS = (POISSON, GAMMA)
LINK_BY_DEVIANCE = {"poisson": POISSON, "gamma": GAMMA}

NO_SLOPE = -1
BY_ROW = -2  # The rule has a multiplier for each row, and not for each bin.


class RuleTable(NamedTuple):
    """Rules in the form that kernels read."""

    codes_by_column: Array  # uint8 (n_columns, n_rows)
    first_condition: Array  # int64 (n_rules + 1,)
    columns: Array  # int64 (n_conditions,)
    bin_masks: Array  # bool (n_conditions, MAX_BINS)
    slope_columns: Array  # int64 (n_rules,): a column, `NO_SLOPE` or `BY_ROW`.
    first_multiplier: Array  # int64 (n_rules + 1,)
    multipliers: Array  # float64


@jit_kernel
def select_rows(column: Array, bin_mask: Array, rows: Array, selected: Array) -> int:
    count = 0
    for row in rows:
        selected[uint(count)] = row
        count += bin_mask[column[uint(row)]]
    return count


@jit_subroutine
def evaluate_rule(table: RuleTable, rule: int, start: int, values: Array) -> None:
    """Write to `values` (float32) the rule's multiplier for each row from `start`, or 0 if it does not match."""
    column = table.slope_columns[rule]
    multipliers = table.multipliers[table.first_multiplier[rule] :]
    if column == NO_SLOPE:
        for i in range(len(values)):
            values[uint(i)] = 1.0
    elif column == BY_ROW:
        for i in range(len(values)):
            values[uint(i)] = multipliers[uint(start + i)]
    else:
        codes = table.codes_by_column[column, start:]
        for i in range(len(values)):
            values[uint(i)] = multipliers[codes[uint(i)]]
    for condition in range(table.first_condition[rule], table.first_condition[rule + 1]):
        codes = table.codes_by_column[table.columns[condition], start:]
        mask = table.bin_masks[condition]
        low = MAX_BINS
        high = n_bins = 0
        for index in range(MAX_BINS):
            if mask[uint(index)]:
                low = min(low, index)
                high = index
                n_bins += 1
        if n_bins == high - low + 1:  # Unlike a lookup, a comparison is vectorized.
            for i in range(len(values)):
                values[uint(i)] = values[uint(i)] if uint8(codes[uint(i)] - low) <= uint8(high - low) else float32(0)
        else:
            for i in range(len(values)):
                values[uint(i)] *= mask[codes[uint(i)]]


@jit_kernel
def fill_design(table: RuleTable, design: Array) -> None:
    for rule in range(len(design)):
        evaluate_rule(table, rule, 0, design[rule])
