"""Random policies, and a first-match evaluator that shares no code with treegen."""

import operator
import random
from typing import NamedTuple

NUMERIC_COLUMNS = [f"x{index}" for index in range(8)]
CATEGORIES = ["a", "b", "c", "d", "e", "f"]
TEXT_COLUMNS = ["t0", "t1", "t2"]
DECISIONS = ["approve", "refer", "decline"]
COMPARISONS = {
    "is below": operator.lt,
    "is at most": operator.le,
    "is above": operator.gt,
    "is at least": operator.ge,
    "is": operator.eq,
    "is not": operator.ne,
}


class Comparison(NamedTuple):
    column: str
    phrase: str
    operand: object = None
    or_missing: bool = False

    def matches(self, row):
        value = row[self.column]
        if value is None or self.phrase == "is missing":
            return value is None and (self.or_missing or self.phrase == "is missing")
        if self.phrase in ("is one of", "is none of"):
            return (value in self.operand) == (self.phrase == "is one of")
        return COMPARISONS[self.phrase](value, self.operand)

    def __str__(self):
        operand = ", ".join(self.operand) if isinstance(self.operand, list) else self.operand
        return f"{self.column} {self.phrase} {'' if operand is None else operand}" + " or missing" * self.or_missing


class Connective(NamedTuple):
    word: str
    operands: list

    def matches(self, row):
        return (all if self.word == "and" else any)(operand.matches(row) for operand in self.operands)

    def __str__(self):
        return f" {self.word} ".join(f"({x})" if isinstance(x, Connective) else str(x) for x in self.operands)


def generate_row(rng):
    row = {name: rng.choice([float(rng.randrange(100)), round(rng.uniform(0, 100), 1)]) for name in NUMERIC_COLUMNS}
    row |= {name: rng.choice([*CATEGORIES, "unseen"]) for name in TEXT_COLUMNS}
    return {name: None if rng.random() < 0.08 else value for name, value in row.items()}


def generate_comparison(rng, column):
    if rng.random() < 0.05:
        return Comparison(column, "is missing")
    if column in TEXT_COLUMNS:
        return Comparison(
            column, rng.choice(["is one of", "is none of"]), rng.sample(CATEGORIES, 2), rng.random() < 0.2
        )
    return Comparison(column, rng.choice(list(COMPARISONS)), rng.randrange(1, 100), rng.random() < 0.2)


def generate_rules(rule_count, seed=0, *, with_or=True):
    """Return (condition, decision) pairs, and rows that reach each rule and the final `otherwise`."""
    rng = random.Random(seed)
    witnesses = [generate_row(rng)]
    rules = []
    while len(rules) < rule_count:
        row = generate_row(rng)
        if any(condition.matches(row) for condition, _ in rules):
            continue
        operands = []
        for column in rng.sample(NUMERIC_COLUMNS + TEXT_COLUMNS, 6):
            while not (comparison := generate_comparison(rng, column)).matches(row):
                pass
            operands.append(comparison)
        if with_or and rng.random() < 0.4:
            other = generate_comparison(rng, operands[-1].column)
            operands[0] = Connective("or", [operands[0], Connective("and", [other, operands[-2]])])
        operands = operands[: rng.randint(1, 3) if rule_count < 10 else 2]
        if rule_count >= 10:  # A narrow range leaves rows for the later rules.
            column = rng.choice([name for name in NUMERIC_COLUMNS if row[name] is not None])
            operands.append(Connective("and", generate_range(column, row[column], 100 / rule_count)))
        condition = Connective("and", operands)
        if not condition.matches(witnesses[0]):
            rules.append((condition, rng.choice(DECISIONS)))
            witnesses.append(row)
    return rules, witnesses


def generate_range(column, center, radius):
    low, high = (round(center + offset, 2) for offset in (-radius, radius))
    return [Comparison(column, "is above", low), Comparison(column, "is at most", high)]


def format_policy(rules):
    lines = ["predict decision", f"answers: {', '.join(DECISIONS)}"]
    lines += [f"column {name}: number" for name in NUMERIC_COLUMNS]
    lines += [f"column {name}: category of {', '.join(CATEGORIES)}" for name in TEXT_COLUMNS]
    lines += [f"if {condition} then {decision}" for condition, decision in rules]
    return "\n".join([*lines, "otherwise refer", ""])


def find_first_match(rules, row):
    """Return the number and the decision of the first rule that `row` matches."""
    for number, (condition, decision) in enumerate(rules, 1):
        if condition.matches(row):
            return number, decision
    return len(rules) + 1, "refer"
