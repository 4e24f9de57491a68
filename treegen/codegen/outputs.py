"""The outputs of a generated artifact, and the names of their columns."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from treegen.codegen.escaping import reserve_unique_name
from treegen.errors import OptionError
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Label
from treegen.options import EmitOptions

MAX_EXPONENT = 700  # Beyond this, Python and some engines raise an error in exp instead of returning inf or 0.
_MAX_NAME_BYTES = 60  # PostgreSQL truncates identifiers to 63 bytes.


class OutputColumns(NamedTuple):
    """The names of the columns that scoring adds."""

    prediction: str
    rule: str | None
    scores: list[str]
    probabilities: list[str]
    reason: str | None = None  # The text of the matching rule.

    @property
    def names(self) -> list[str]:
        return [self.prediction, *filter(None, (self.rule, self.reason)), *self.scores, *self.probabilities]


def validate_output_options(model: Ensemble, options: EmitOptions) -> None:
    if options.probabilities and model.scorer.schema.is_regression:
        raise OptionError("--probabilities needs a classifier: a regression model has no class probabilities.")
    if options.rule_number and not model.is_standalone:
        raise OptionError("--rule-number needs a single tree: a row can match many rules of this model. Use its score.")


def has_reason_column(model: Ensemble, options: EmitOptions) -> bool:
    """Return whether the outputs include the matching rule's reason text, which --reasons gives first anyway."""
    return model.is_standalone and bool(model.settings.reason_texts) and not (options.reasons or options.expression)


def build_output_columns(
    model: Ensemble, existing_names: Sequence[str], options: EmitOptions, sanitize: Callable[[str], str] = str
) -> OutputColumns:
    """Return output names that shadow none of `existing_names`. `sanitize` applies to names with a class label."""
    validate_output_options(model, options)
    used_names = {name.casefold() for name in existing_names}
    if options.column is not None and options.column.casefold() in {f.name.casefold() for f in model.inputs}:
        raise OptionError(f"--column {options.column!r} is already the name of one of the inputs.")
    prediction = options.column or reserve_unique_name("prediction", used_names)
    used_names.add(prediction.casefold())
    has_reason = has_reason_column(model, options)
    has_rule = has_reason or (model.is_standalone and options.has_rule_output)
    has_rule = has_rule or (model.inner is not None and not options.expression)
    rule = reserve_unique_name("rule", used_names) if has_rule else None
    reason = reserve_unique_name("reason", used_names) if has_reason else None
    classes = model.scorer.schema.classes
    scores = []
    if model.inner or not model.is_standalone:
        if model.scorer.n_scores == 1:
            scores = [reserve_unique_name("score", used_names)]
        else:
            scores = _build_class_columns("score", classes, used_names, sanitize)
    probabilities = _build_class_columns("probability", classes, used_names, sanitize) if options.probabilities else []
    return OutputColumns(prediction, rule, scores, probabilities, reason)


def _build_class_columns(
    prefix: str, classes: Sequence[Label], used_names: set[str], sanitize: Callable[[str], str]
) -> list[str]:
    names = []
    for number, label in enumerate(classes, 1):
        name = sanitize(f"{prefix}_{label}")
        is_unsafe = len(name.encode()) > _MAX_NAME_BYTES or re.search(r"\s$|[${\U00010000-\U0010ffff]", name)
        if is_unsafe or not name.isprintable():
            name = f"{prefix}_{number}"
        names.append(reserve_unique_name(name, used_names))
    return names


def get_label_kind(model: Ensemble) -> str:
    label = model.schema.classes[0] if model.schema.classes else 0.0
    return {str: "text", bool: "boolean", int: "integer", float: "number"}[type(label)]


def has_vector_leaves(model: Ensemble) -> bool:
    """Return whether one leaf can add to several scores."""
    return any(tree.value.shape[1] > 1 for tree in model.trees)


def can_overflow(model: Ensemble) -> bool:
    """Return whether the argument of the link's exp must be clipped to `MAX_EXPONENT`."""
    transform = model.transform
    return transform.uses_exp and 2 * (model.max_abs_score + abs(transform.offset)) / transform.scale > MAX_EXPONENT


def build_reason_names(n_reasons: int, existing_names: Iterable[str]) -> list[str]:
    """Return the names of the reason columns. A row with fewer than `n_reasons` has NULL in the trailing ones."""
    used_names = {name.casefold() for name in existing_names}
    return [reserve_unique_name(f"reason_{number}", used_names) for number in range(1, n_reasons + 1)]
