"""Rejecting training options that do not apply to the algorithm, before any data is read."""

from treegen.errors import OptionError
from treegen.options import TrainOptions

MAX_RULES = 150  # A rule index must fit in a byte, including the surplus rules grown before pruning.
# The algorithms that search for rules on binned rows in memory, with the name of their model.
RULE_ALGORITHMS = {"scorecard": "scorecard", "rules": "rule list"}
# Each with the remedy for an error message.
TREE_ONLY_OPTIONS = {
    "criterion": " Only poisson and gamma are for it too.",
    "metric": "",
    "prune": "",
    "max_leaves": " Use --max-rules.",
    "min_split": " Use --min-leaf.",
    "min_gain": "",
    "complexity": "",
    "confidence": "",
    "bins": "",
}


def check_options(options: TrainOptions) -> None:
    given = options.get_non_defaults()
    if options.min_precision is not None:
        if options.algorithm != "rules":
            raise OptionError(f"--min-precision is for --algorithm rules; got --algorithm {options.algorithm}.")
        for name in ("cutoff", "costs", "class_weight"):
            if name in given:
                raise OptionError(f"--min-precision decides where the event is predicted, so omit {_to_flag(name)}.")
    if options.algorithm != "scorecard" and (names := given.keys() & {"base_score", "base_odds", "pdo"}):
        raise OptionError(f"{_to_flag(min(names))} is for --algorithm scorecard; got --algorithm {options.algorithm}.")
    if options.special and options.start and options.algorithm not in RULE_ALGORITHMS:
        raise OptionError("A tree takes either --special or --start. For both, use --algorithm rules.")
    kind = RULE_ALGORITHMS.get(options.algorithm)
    if kind is None:
        if options.max_rules is not None:
            raise OptionError("--max-rules is for --algorithm scorecard or rules. To limit a tree, use --max-leaves.")
        return
    for name in given:
        if name in TREE_ONLY_OPTIONS and not (name == "criterion" and options.deviance):
            raise OptionError(f"{_to_flag(name)} is for trees, not for a {kind}.{TREE_ONLY_OPTIONS[name]}")
    if options.monotone and options.algorithm == "rules":
        raise OptionError("--monotone is for trees and scorecards, not for a rule list.")
    if options.pushdown == "always":
        raise OptionError(f"A {kind} cannot be pushed down. Omit --pushdown always, and a large table is sampled.")
    if (options.max_rules or 0) > MAX_RULES:
        raise OptionError(f"--max-rules must be at most {MAX_RULES} for a {kind}; got {options.max_rules:,}.")


def _to_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
