"""Fitting a model into the policy that decides on its score."""

from dataclasses import replace

from msgspec import structs

from treegen.model.conditions import Interval
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_rounded
from treegen.model.formulas import SCORE_INDEX, format_formula, iter_atoms
from treegen.model.schema import Schema
from treegen.policy.ast import Policy, PolicyError
from treegen.policy.refit_settings import SETTING_READERS
from treegen.utils.logging import log_warning


def reject_model_settings(policy: Policy) -> None:
    """Raise at a line that describes probabilities or points, which only the inner model has."""
    names = ("event", "start with", *(name for name in SETTING_READERS if name != "rule checksums"))
    lines = [policy.setting_lines[name] for name in names if name in policy.setting_lines]
    lines += [rule.line for rule in policy.all_rules if rule.points is not None]
    lines += [declared.line for declared in policy.probabilities.values()]
    lines += [line for line, _ in policy.monotone.values()]
    if lines:
        raise PolicyError(min(lines), "With 'use model', this line belongs in that model: the rules only decide.")


def adopt_features(inner: Ensemble, schema: Schema) -> Ensemble:
    """Return `inner` with the features of the policy's `schema`, which extend its own, and the markers of both."""
    categories = {name for feature in schema.features if feature.kind == "category" for name in feature.category_codes}
    text_markers = dict.fromkeys([*inner.schema.text_markers, *schema.text_markers])
    shared = replace(
        inner.schema,
        features=schema.features,
        markers=tuple(dict.fromkeys([*inner.schema.markers, *schema.markers])),
        text_markers=tuple(marker for marker in text_markers if marker not in categories),
    )
    adopted = inner.with_schema(shared)
    before, after = ([(f.kind, f.categories) for f in model.schema.features] for model in (inner, adopted))
    if before != after:  # The sketch hashes the encoded values of every feature.
        adopted = adopted.with_metadata(sketch="")
    if baseline := inner.metadata.population:
        histograms = dict(baseline.inputs)
        for old, new in zip(inner.inputs, adopted.inputs, strict=True):
            histogram = histograms.get(old.name)
            if histogram and len(histogram.codes) == len(old.categories) < len(new.categories):
                counts = (*histogram.counts[:-2], 0.0, *histogram.counts[-2:])  # A bin for the other known categories.
                histograms[old.name] = structs.replace(histogram, counts=counts)
        adopted = adopted.with_metadata(population=structs.replace(baseline, inputs=histograms))
    return adopted


def warn_about_unreachable_scores(model: Ensemble) -> None:
    """Log each condition that no score can meet. That is no error, since a refresh changes the range of scores."""
    assert model.inner and model.rule_list
    low, high = model.inner.compute_score_bounds()
    for formula in model.rule_list.formulas:
        for atom in iter_atoms(formula):
            interval = atom.condition
            if atom.feature_index == SCORE_INDEX and isinstance(interval, Interval):  # noqa: SIM102
                if interval.low >= high or interval.high < low:
                    log_warning(
                        f"No row meets '{format_formula(model.schema, atom)}': the model's scores are within "
                        f"{format_rounded(low)} to {format_rounded(high)}."
                    )
