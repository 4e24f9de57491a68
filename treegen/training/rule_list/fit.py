"""Fitting an ordered rule list."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from treegen.data.dataset import Dataset
from treegen.data.outliers import compute_clip_bounds
from treegen.errors import DataError, OptionError, format_plural
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.ensemble import Ensemble
from treegen.model.event import predict_with_cutoff
from treegen.model.formulas import ALWAYS, Formula
from treegen.model.metadata import ModelMetadata
from treegen.model.rule_list import RuleList, build_flat_rule_list, build_rule_list
from treegen.model.tree import InitialTree
from treegen.options import TrainOptions
from treegen.training.binned.dataset import BinnedDataset, describe_splits, sample_search_rows
from treegen.training.binned.decoding import build_rule_formula
from treegen.training.binned.rules import BinnedRule, remove_condition
from treegen.training.folds import find_row_groups, sort_rows_by_hash
from treegen.training.option_checks import MAX_RULES
from treegen.training.presets import build_config, build_cost_matrix, build_settings
from treegen.training.rule_list.precision import select_precise_rules
from treegen.training.rule_list.search import ListSearch, build_search
from treegen.training.rule_list.tree_rules import find_event_leaves, fit_tree_rules
from treegen.training.tree.advice import warn_constant_label
from treegen.training.tree.constraints import constrain_new_tree
from treegen.training.tree.fit import refit_new_tree
from treegen.training.tree.refit import group_dataset
from treegen.utils.logging import log_warning, report_progress

DEFAULT_MAX_RULES = 40
DEFAULT_MAX_CONDITIONS = 5
_MAX_REVISED_CLASSES = 100  # The search holds a histogram by bin, rule and class.
_REVISION_MARGIN = 6.0  # The bits that replacing a condition must gain on a noisy table.
_PRECISION_NOISE = 0.3  # Precise rules lie where the table has less noise than overall.
_PRECISION_SMOOTHING = 2.0  # In rows.


class LearnedRules(NamedTuple):
    formulas: list[Formula]  # Without the default rule.
    smoothing: float
    metadata: ModelMetadata


def fit_rule_list(data: Dataset, options: TrainOptions, start: InitialTree | None = None) -> Ensemble:
    """Fit a list whose metadata holds only the method and the validation results. The rules of `start` come first."""
    report_progress("Finding rules")
    if start is None:
        start = InitialTree(build_flat_rule_list(data.schema, [ALWAYS]), [1], 1, {})
    assert isinstance(start.tree, RuleList)
    data = replace(data, schema=start.tree.schema)
    locked_rules = tuple(rule.number for rule in start.tree.rules if rule.leaf not in start.open_leaves)
    max_rules = options.max_rules or DEFAULT_MAX_RULES + len(locked_rules)
    if max_rules <= len(locked_rules):
        raise OptionError(f"--start has {len(locked_rules):,} rules, which leaves none of --max-rules {max_rules}.")
    open_rows = np.flatnonzero(find_leaf_indices(start.tree, data.columns, data.n_rows) == start.open_leaves[0])
    if not len(open_rows):
        raise OptionError("The rules of --start match every training row, leaving nothing to learn.")
    learned = _learn_rules(data.take(open_rows) if locked_rules else data, options, max_rules - len(locked_rules))

    metadata = learned.metadata
    if locked_rules:
        offset = start.next_rule_number - 1
        precision = tuple(msgspec.structs.replace(item, rule=item.rule + offset) for item in metadata.precision)
        method = f"{metadata.method}, below {format_plural(len(locked_rules), 'given rule')}"
        metadata = ModelMetadata(method=method, precision=precision)
    model = Ensemble.from_tree(_append_rules(start, learned.formulas), metadata)
    model = replace(model, settings=build_settings(options, data.schema)).with_settings(
        smoothing=learned.smoothing,
        clip_bounds=compute_clip_bounds(data.y) if data.schema.is_regression and not options.deviance else None,
        locked_rules=locked_rules,
        reason_texts=start.reason_texts,
    )
    model = refit_new_tree(model, group_dataset(model, data), options)
    if options.min_precision is not None:
        model = _predict_event(model, start.open_leaves[0], len(learned.formulas))
        if not learned.formulas:
            log_warning(
                f"No rule reached a precision of {options.min_precision:g} on held-out rows. Try a lower one, or "
                "omit --min-precision and choose a --cutoff."
            )
    elif not learned.formulas and max_rules > len(locked_rules) + 1:
        log_warning("No rule was learned, because none within the limits held up on held-out rows.")
    elif model.has_constant_label and options.cutoff is None:
        warn_constant_label(model.schema, model.tree.predictions[-1])
    return constrain_new_tree(model, build_cost_matrix(options, data.schema))


def _append_rules(start: InitialTree, formulas: list[Formula]) -> RuleList:
    """Return `start.tree` with `formulas` as rules before its open leaf, which becomes the default rule."""
    rules = start.tree
    assert isinstance(rules, RuleList)
    (default,) = start.open_leaves
    nodes = np.insert(np.arange(rules.n_nodes), default, [default] * len(formulas))
    n_children = rules.n_children[nodes]
    n_children[0] += len(formulas)
    numbers = np.array(rules.rule_numbers)[nodes]
    numbers[default : default + len(formulas) + 1] = start.next_rule_number + np.arange(len(formulas) + 1)
    all_formulas = [*rules.formulas[:default], *formulas, *rules.formulas[default:]]
    class_indices = None if rules.class_indices is None else rules.class_indices[nodes]
    return build_rule_list(rules.schema, all_formulas, n_children.tolist(), rules.value[nodes], class_indices, numbers)


def _predict_event(model: Ensemble, first_node: int, n_rules: int) -> Ensemble:
    """Make the `n_rules` rules from `first_node` predict the event, and the default rule the likeliest other class."""
    rules = model.tree
    event = model.schema.event
    assert rules.class_indices is not None and event is not None
    class_indices = rules.class_indices.copy()
    default = first_node + n_rules
    class_indices[first_node:default] = event
    class_indices[default] = predict_with_cutoff(rules.value[[default]], event, math.inf)[0]
    return replace(model, trees=(replace(rules, class_indices=class_indices),))


def _learn_rules(data: Dataset, options: TrainOptions, max_length: int) -> LearnedRules:
    """Learn a list of at most `max_length` rules, counting the default rule."""
    if options.min_precision is not None:
        data = _merge_other_classes(data)
    data = sort_rows_by_hash(data)
    groups = find_row_groups(data)
    duplicates = groups.duplicates_per_row
    tree_options = replace(options, algorithm="auto", max_leaves=max_length if options.max_rules else None)
    dataset = BinnedDataset.from_dataset(data, [], build_config(data, tree_options, duplicates))
    subsample = sample_search_rows(dataset, options.seed)

    def create_search(noise: float) -> ListSearch:
        sample = subsample.build_sample(dataset, subsample.rows, data.weights[subsample.rows])
        min_rows = max(build_config(data, tree_options, duplicates, noise).settings.min_leaf, duplicates)
        max_conditions = DEFAULT_MAX_CONDITIONS if options.max_depth is None else options.max_depth
        return build_search(sample, dataset.bins, max_conditions, min_rows, noise)

    if options.min_precision is None:
        start = fit_tree_rules(dataset, groups, tree_options, max_length)
        rules = start.rules
        if 1 < len(data.schema.classes) <= _MAX_REVISED_CLASSES and 0 < len(rules) < MAX_RULES and not options.costs:
            search = create_search(start.noise)
            rules = search.revise_rules(search.build_fit(rules), _REVISION_MARGIN * search.penalty_scale).rules
        smoothing = start.tree_fit.smoothing
        method = f"simplified from a tree that was {start.tree_fit.pruning_description}"
        metadata = ModelMetadata(method=method, sizes=start.tree_fit.pruning_path, measure=start.tree_fit.metric_name)
    else:
        splits = subsample.build_splits(dataset, groups, options.seed)
        if not splits:
            raise DataError(f"--min-precision is checked on held-out rows, and {data.n_rows} rows are too few.")
        search = create_search(_PRECISION_NOISE)
        find_seeds = partial(find_event_leaves, dataset, replace(tree_options, max_leaves=None))
        rules, precision = select_precise_rules(search, splits, find_seeds, max_length - 1, options.min_precision)
        smoothing = _PRECISION_SMOOTHING * duplicates
        method = f"for a precision of {options.min_precision:g} in {describe_splits(splits)}"
        metadata = ModelMetadata(method=method, precision=precision)
    rules = _remove_redundant_conditions(rules, dataset)
    formulas = [build_rule_formula(rule, dataset) for rule in rules]
    return LearnedRules(formulas, smoothing, metadata)


def _merge_other_classes(data: Dataset) -> Dataset:
    """Return `data` with two classes, of which the second is the event."""
    if data.schema.event is None:
        remedy = "is a numeric target" if data.schema.is_regression else "has no event. Name one with --event"
        raise OptionError(f"--min-precision finds rules for one class, but {data.schema.target!r} {remedy}.")
    schema = replace(data.schema, classes=(0, 1), event=1)
    return replace(data, schema=schema, y=(data.y == data.schema.event).astype(data.y.dtype))


def _remove_redundant_conditions(rules: tuple[BinnedRule, ...], dataset: BinnedDataset) -> tuple[BinnedRule, ...]:
    """Return `rules` without the conditions that exclude no training row that reaches them."""
    is_remaining = np.ones(dataset.data.n_rows, bool)
    simplified = []
    for rule in rules:
        matches = dataset.match_rule(rule) & is_remaining
        for condition in rule:
            shorter = remove_condition(rule, condition)
            if np.array_equal(dataset.match_rule(shorter) & is_remaining, matches):
                rule = shorter
        is_remaining &= ~matches
        simplified.append(rule)
    return tuple(simplified)
