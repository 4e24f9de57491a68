"""Reading and writing the policy lines that hold `ModelSettings`. docs/editing.md lists them."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec

from treegen.model.ensemble import Ensemble
from treegen.model.settings import MAX_SETTING_VALUE, ModelSettings
from treegen.model.values import format_number
from treegen.policy.ast import ClassAmount, Policy, PolicyError
from treegen.policy.lexer import TokenStream, format_label, quote_if_needed


def store_setting(tokens: TokenStream, policy: Policy, **changes: Any) -> None:
    """Set fields of `policy.settings`, within the ranges that `ModelSettings` declares."""
    try:
        policy.settings = msgspec.convert(msgspec.structs.asdict(policy.settings) | changes, ModelSettings)
    except msgspec.ValidationError as error:
        raise PolicyError(tokens.line, f"The value is out of range. {error}.") from None


def _build_number_reader(field_name: str) -> Callable[[TokenStream, Policy], None]:
    def read_number(tokens: TokenStream, policy: Policy) -> None:
        store_setting(tokens, policy, **{field_name: tokens.read_number("a number")})

    return read_number


def _read_weight_column(tokens: TokenStream, policy: Policy) -> None:
    store_setting(tokens, policy, weight_column=tokens.read_literal("a column's name").text)


def _read_exposure_column(tokens: TokenStream, policy: Policy) -> None:
    store_setting(tokens, policy, exposure_column=tokens.read_literal("a column's name").text)


def _read_deviance(tokens: TokenStream, policy: Policy) -> None:
    deviance = tokens.accept("poisson", "gamma")
    if deviance is None:
        raise tokens.build_syntax_error("'poisson' or 'gamma'")
    store_setting(tokens, policy, deviance=deviance)


def _read_weight_type(tokens: TokenStream, policy: Policy) -> None:
    weight_type = tokens.accept("counts", "relative")
    if weight_type is None:
        raise tokens.build_syntax_error("'counts' or 'relative'")
    store_setting(tokens, policy, weight_type=weight_type)


def _read_class_weights(tokens: TokenStream, policy: Policy) -> None:
    if tokens.accept("balanced"):
        store_setting(tokens, policy, class_weights="balanced")
        return
    policy.class_weights = []
    while True:
        weight = tokens.read_number("'balanced', or weights as in '5 for yes'")
        if not 0 < weight <= MAX_SETTING_VALUE:
            raise PolicyError(tokens.line, f"A class weight must be above 0; got {weight:g}.")
        tokens.expect("for")
        policy.class_weights.append(ClassAmount(weight, tokens.read_literal("a class")))
        if not tokens.accept(","):
            return


def _read_fractional_rows(tokens: TokenStream, policy: Policy) -> None:
    store_setting(tokens, policy, fractional_rows=True)


def _read_keep_predictions(tokens: TokenStream, policy: Policy) -> None:
    store_setting(tokens, policy, has_written_predictions=True)


def _read_clipping(tokens: TokenStream, policy: Policy) -> None:
    bounds = None
    if not tokens.is_at_end:
        low = tokens.read_number("the lower bound")
        tokens.expect("to")
        high = tokens.read_number("the upper bound")
        if low >= high:
            raise PolicyError(tokens.line, f"The lower bound must be below the upper one; got {low:g} and {high:g}.")
        bounds = low, high
    store_setting(tokens, policy, clip_outliers=True, clip_bounds=bounds)


def _read_checksums(tokens: TokenStream, policy: Policy) -> None:
    policy.rule_checksums = {}
    for entry in tokens.read_literal("checksums").text.split():
        number, _, checksum = entry.partition("-")
        if number.isdecimal() and len(number) < 19:
            policy.rule_checksums[int(number)] = checksum


def read_monotone(tokens: TokenStream, policy: Policy) -> None:
    name = tokens.read_literal("a column's name").text
    tokens.expect(":")
    keyword = tokens.accept("up", "down")
    if keyword is None:
        raise tokens.build_syntax_error("'up' or 'down'")
    direction: Literal["up", "down"] = "up" if keyword == "up" else "down"
    policy.monotone[name] = tokens.line, direction


SETTING_READERS = {
    "cutoff": _build_number_reader("cutoff"),
    "keep predictions": _read_keep_predictions,
    "criterion": _read_deviance,
    "exposure": _read_exposure_column,
    "weights are": _read_weight_type,
    "weight": _read_weight_column,
    "class weights": _read_class_weights,
    "smoothing": _build_number_reader("smoothing"),
    "fractional rows": _read_fractional_rows,
    "clip outliers": _read_clipping,
    "point step": _build_number_reader("point_step"),
    "duplicates per row": _build_number_reader("duplicates_per_row"),
    "rule checksums": _read_checksums,
}


def format_constraints(model: Ensemble) -> Iterator[str]:
    if model.settings.cutoff is not None:
        yield f"cutoff: {format_number(model.settings.cutoff)}"
    for name, direction in model.settings.monotone.items():
        yield f"monotone {quote_if_needed(name)}: {direction}"


def format_refit_settings(model: Ensemble) -> Iterator[str]:
    """Yield a line for each other setting that a refresh reads, unless it has its default value."""
    settings = model.settings
    if settings.has_written_predictions:
        yield "keep predictions"
    if settings.deviance:
        yield f"criterion: {settings.deviance}"
    if settings.exposure_column is not None:
        yield f"exposure: {quote_if_needed(settings.exposure_column)}"
    if settings.weight_column is not None:
        yield f"weight: {quote_if_needed(settings.weight_column)}"
    if settings.weight_type is not None:
        yield f"weights are: {settings.weight_type}"
    if isinstance(settings.class_weights, tuple):
        pairs = zip(settings.class_weights, model.schema.classes, strict=True)
        yield "class weights: " + ", ".join(f"{format_number(w)} for {format_label(label)}" for w, label in pairs)
    elif settings.class_weights is not None:
        yield "class weights: balanced"
    if settings.smoothing:
        yield f"smoothing: {format_number(settings.smoothing)}"
    if settings.fractional_rows:
        yield "fractional rows"
    if settings.clip_bounds:
        yield "clip outliers: " + " to ".join(map(format_number, settings.clip_bounds))
    elif settings.clip_outliers:
        yield "clip outliers"
    if settings.point_step != 1:
        yield f"point step: {format_number(settings.point_step)}"
    if settings.duplicates_per_row != 1:
        yield f"duplicates per row: {format_number(settings.duplicates_per_row)}"


def compute_rule_checksums(model: Ensemble) -> dict[int, str]:
    """Return a short hash of each rule's class, value or points, by rule number, to detect edited outcomes."""
    checksums = {}
    for tree in model.trees:
        for leaf in tree.rule_leaves:
            number = tree.rule_numbers[leaf]
            outcome = (tree.value[leaf] + 0.0).tolist() if tree.class_indices is None else tree.predictions[leaf]
            checksums[number] = hashlib.sha256(ascii((number, outcome)).encode()).hexdigest()[:4]
    return checksums
