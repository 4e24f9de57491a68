"""Validation and defaults of the training options for a scorecard."""

import math

import msgspec
import numpy as np

from treegen.data.dataset import Dataset
from treegen.errors import DataError, LimitError, OptionError
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Schema
from treegen.model.settings import BankScale
from treegen.model.structure import Array
from treegen.options import TrainOptions
from treegen.training.option_checks import MAX_RULES
from treegen.training.tree.constraints import resolve_monotone_features

DEFAULT_MAX_RULES = 20
DEFAULT_MAX_CONDITIONS = 3
MAX_CLASSES = 100
MIN_SUPPORT_PER_SQRT_ROWS = 0.5  # A rule's default minimum support, as a multiple of sqrt(n_rows).
_MIN_ROWS_FLOOR = 3
_MIN_ROWS_CEILING = 50


def check_target(options: TrainOptions, schema: Schema) -> None:
    n_classes = len(schema.classes)
    if n_classes == 1:
        raise DataError(f"{schema.target!r} has only one class, so there is nothing to give points for.")
    if n_classes > MAX_CLASSES:
        raise LimitError(
            f"A scorecard gives points to at most {MAX_CLASSES} classes, and {schema.target!r} has {n_classes:,}. "
            "Train a tree instead."
        )
    if options.costs and n_classes > 2:
        raise OptionError(f"A scorecard takes --costs for two classes only; got {n_classes}. Use --class-weight.")
    if options.monotone and n_classes > 2 and schema.event is None:
        raise OptionError(f"With {n_classes} classes, --monotone needs --event: the class that it constrains.")


def resolve_bank_scale(options: TrainOptions, schema: Schema, start: Ensemble | None) -> BankScale | None:
    given = {name: value for name, value in options.get_non_defaults().items() if name in BankScale.__struct_fields__}
    if not given:
        return start.settings.bank_scale if start else None
    if len(schema.classes) != 2:
        raise OptionError(
            f"--base-score, --base-odds and --pdo need a target of two classes, unlike {schema.target!r}."
        )
    try:
        scale = msgspec.convert(given, BankScale)
    except msgspec.ValidationError as error:
        constraint, _, name = str(error).partition(" - at `$.")
        name = name.rstrip("`")
        flag = f"--{name.replace('_', '-')}"
        raise OptionError(
            f"{flag} must be {constraint.removeprefix('Expected `float` ')}; got {given[name]:g}."
        ) from None
    if start and start.settings.bank_scale != scale:
        raise OptionError(
            "The points of --start are on another scale. Give the scale in its policy, and not as options."
        )
    return scale


def build_monotone_directions(options: TrainOptions, schema: Schema) -> Array:
    """Return int64 (n_features,): 1 if the score must increase with the feature, -1 if it must decrease, or 0."""
    directions = np.zeros(len(schema.features), np.int64)
    for index, is_increasing in resolve_monotone_features(options, schema).items():
        directions[index] = 1 if is_increasing else -1
    return directions


def compute_rule_budget(options: TrainOptions, n_locked: int) -> int:
    max_rules = options.max_rules or min(max(DEFAULT_MAX_RULES, n_locked), MAX_RULES)
    if n_locked > max_rules:
        raise OptionError(f"--start has {n_locked:,} rules, but --max-rules allows only {max_rules}.")
    return max_rules - n_locked


def compute_default_min_rows(data: Dataset, duplicates: float) -> float:
    """Return the minimum number of rows on each side of a rule, low enough for a small class to have its own rule."""
    min_rows = min(MIN_SUPPORT_PER_SQRT_ROWS * math.sqrt(data.weights.sum() / duplicates), _MIN_ROWS_CEILING)
    if not data.schema.is_regression:
        class_sizes = np.bincount(data.y, data.weight) / duplicates
        min_rows = min(min_rows, max(class_sizes[class_sizes > 0].min() / 2, _MIN_ROWS_FLOOR))
    return max(1, round(min_rows)) * duplicates
