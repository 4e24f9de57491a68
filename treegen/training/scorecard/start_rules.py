"""Converting the locked rules of --start to the schema of the training data."""

from dataclasses import replace

import numpy as np

from treegen.data.dataset import Dataset
from treegen.errors import OptionError
from treegen.model.conditions import Condition, Interval
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import AtomicFormula, Formula, map_atoms
from treegen.model.monotone import compute_event_margins, find_rule_edges
from treegen.model.rule_trees import build_rule_tree
from treegen.model.schema import Feature, Schema
from treegen.model.slope_trees import build_slope_tree
from treegen.model.structure import Array
from treegen.options import TrainOptions

_MAX_CUTOFF_LOG_ODDS = 7.0  # About 1 in 1,000. A threshold beyond this belongs to a shifted scale.


def merge_start_schema(start: Ensemble, data: Dataset, options: TrainOptions) -> tuple[Dataset, Ensemble]:
    """Return `data` and `start` with one schema: that of `data`, plus the event and extra categories of `start`."""
    if not start.has_points:
        raise OptionError("--start is a tree, but a scorecard can start only from a scorecard.")
    classes = _map_class_indices(start, data.schema)
    cutoff = start.transform.cutoff
    event = data.schema.event
    if len(classes) == 2:
        if cutoff is None or start.n_scores != 1:
            raise OptionError("With two classes, the rules of --start must give points to one of them only.")
        cutoff = replace(cutoff, positive=classes[cutoff.positive])
        start_event = 1 - cutoff.positive if start.settings.bank_scale else cutoff.positive
        if options.event is not None and start_event != event:
            raise OptionError(f"The rules of --start give points to the other class than --event {options.event!r}.")
        is_shifted = abs(cutoff.score - start.transform.offset) > _MAX_CUTOFF_LOG_ODDS * start.transform.scale
        if options.cutoff is None and not options.costs and is_shifted:
            raise OptionError(
                f"--start has a threshold of {cutoff.score:g} points, but training fits the starting points so that a "
                "total of 0 means even odds. Shift the threshold to that scale, or pass --cutoff P."
            )
        event = start_event

    indices = {feature.name: index for index, feature in enumerate(data.schema.features)}
    features = list(data.schema.features)
    for source in start.inputs:
        if source.name not in indices:
            raise OptionError(f"--start uses column {source.name!r}, which is not among the training features.")
        features[indices[source.name]] = _merge_categories(source, features[indices[source.name]])
    data = replace(data, schema=replace(data.schema, features=tuple(features), event=event))

    def recode_atom(atom: AtomicFormula) -> Formula:
        source = start.schema.features[atom.feature_index]
        index = indices[source.name]
        return AtomicFormula(index, _recode_condition(atom.condition, source, features[index]))

    trees = []
    for rule in (tree.rule for tree in start.trees if tree.rule.number not in start.settings.average_rules):
        points = rule.value[np.argsort(classes)] if start.n_scores > 1 else rule.value
        formula = map_atoms(data.schema, rule.formula, recode_atom)
        if slope := rule.tree.slope:
            trees.append(build_slope_tree(formula, slope, points, rule.number, data.schema))
        else:
            trees.append(build_rule_tree(formula, points, rule.number, data.schema))
    transform = replace(start.transform, cutoff=cutoff)
    merged = Ensemble(data.schema, tuple(trees), transform, "scorecard", settings=start.settings)
    return data, merged.with_settings(average_rules=())


def _map_class_indices(start: Ensemble, schema: Schema) -> list[int]:
    """Return the index in `schema.classes` of each class of `start`."""
    if len(start.schema.classes) == len(schema.classes):
        classes = [schema.find_class_index(label) for label in start.schema.classes]
        if len(set(classes)) == len(classes):
            return classes
    raise OptionError(f"--start has classes {start.schema.classes}, but {schema.target!r} has {schema.classes}.")


def _merge_categories(source: Feature, feature: Feature) -> Feature:
    if (source.value_type, source.is_categorical) != (feature.value_type, feature.is_categorical):
        raise OptionError(
            f"--start takes {source.name!r} as a {source.kind}, but it was read as a {feature.kind}. Set its --kind."
        )
    added = tuple(category for category in source.categories if category not in feature.category_codes)
    if added and feature.ordered:
        raise OptionError(f"--start uses category {added[0]!r} of {source.name!r}, which is not in its --order.")
    # `has_missing` keeps `finalize_model` from rerouting the missing values of a locked rule.
    return replace(
        feature, categories=feature.categories + added, has_missing=feature.has_missing or feature.is_categorical
    )


def _recode_condition(condition: Condition, source: Feature, feature: Feature) -> Condition:
    if isinstance(condition, Interval):
        return condition
    return condition._replace(
        codes=frozenset(feature.category_codes[source.categories[code]] for code in condition.codes)
    )


def check_locked_rules_monotone(start: Ensemble, directions: Array) -> None:
    """Raise an error unless each locked rule satisfies the constraints on its own, as each learned rule does."""
    for tree in start.trees:
        margins = compute_event_margins(start, tree.rule.value)
        for index in filter(directions.item, tree.input_indices):
            if (np.outer(list(find_rule_edges(tree.rule, index)), margins) * directions[index] < 0).any():
                name = tree.schema.features[index].name
                raise OptionError(f"Rule {tree.rule.number} of --start goes against --monotone for {name!r}.")
