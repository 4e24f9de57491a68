"""Fitting a scorecard, and suggesting one where it would outscore a tree."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from treegen.data.dataset import Dataset
from treegen.errors import format_plural
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_cutoff
from treegen.model.formatting import format_value
from treegen.model.metadata import ValidationScore
from treegen.options import TrainOptions
from treegen.training.binned.dataset import BinnedDataset, sample_search_rows
from treegen.training.binned.kernels import SOFTMAX
from treegen.training.binned.rules import INTERCEPT_RULE, find_slope
from treegen.training.cross_validation import cross_validate
from treegen.training.folds import find_row_groups, sort_rows_by_hash
from treegen.training.option_checks import TREE_ONLY_OPTIONS, check_options
from treegen.training.presets import build_config, build_settings
from treegen.training.scorecard import options as scorecard_options
from treegen.training.scorecard.assembly import apply_decision_threshold, assemble_scorecard, simplify_rule
from treegen.training.scorecard.extensions import ConditionSpace
from treegen.training.scorecard.options import DEFAULT_MAX_RULES, MAX_CLASSES
from treegen.training.scorecard.refit import solve_points
from treegen.training.scorecard.search import ROW_TOLERANCE, RuleSearch
from treegen.training.scorecard.size_selection import SizeSelection, select_scorecard_size
from treegen.training.scorecard.slopes import build_slope_candidates
from treegen.training.scorecard.solver import PRIORS, ScorecardObjective
from treegen.training.scorecard.start_rules import check_locked_rules_monotone, merge_start_schema
from treegen.utils.logging import log_warning, report_progress

_MIN_COMPARISON_ROWS = 300  # With fewer rows, a comparison with a tree is noise.
_MAX_COMPARISON_CELLS = 500_000  # With more cells, it is too slow.
_MIN_SCORE_MARGIN = 0.02
# Any of these options shows that the user wants a tree, so no scorecard is suggested.
_TREE_OPTIONS = {
    "algorithm",
    "max_depth",
    "costs",
    "start",
    "monotone",
    "cutoff",
    "pushdown",
    "exposure",
    *TREE_ONLY_OPTIONS,
}


def fit_scorecard(
    data: Dataset, options: TrainOptions, start: Ensemble | None = None, *, validate: bool = True
) -> Ensemble:
    """Fit a scorecard whose metadata holds only the training method and the size table.

    The rules of `start` keep their conditions, points and numbers, and count toward `options.max_rules`. If `validate`
    is false, the model has every rule that the limits allow and that reduces the loss, without refinement.
    """
    report_progress("Finding rules")
    check_options(options)
    if start:
        data, start = merge_start_schema(start, data, options)
    scorecard_options.check_target(options, data.schema)
    locked = list(start.trees) if start else []
    max_rules = scorecard_options.compute_rule_budget(options, len(locked))
    directions = scorecard_options.build_monotone_directions(options, data.schema)
    bank_scale = scorecard_options.resolve_bank_scale(options, data.schema, start)
    if start:
        check_locked_rules_monotone(start, directions)

    data = sort_rows_by_hash(data)
    groups = find_row_groups(data)
    # Class weights, costs and --min-leaf are read as they are for a tree.
    config = build_config(data, replace(options, algorithm="auto"), groups.duplicates_per_row)
    dataset = BinnedDataset.from_dataset(data, locked, config)
    subsample = sample_search_rows(dataset, options.seed)
    event = (data.schema.event or 0) if dataset.link == SOFTMAX else 0
    objective = ScorecardObjective(dataset.link, PRIORS[dataset.link], event)
    sample = subsample.build_sample(dataset, subsample.rows, data.weights[subsample.rows])
    if locked:  # Hold locked rules at their fitted points, so that the search adds no rule that cancels one.
        fitted_points = solve_points(objective, sample, (INTERCEPT_RULE, *dataset.locked_rules)).points[1:]
        objective = replace(objective, fixed_points=dict(zip(dataset.locked_rules, fitted_points, strict=True)))
    max_conditions = scorecard_options.DEFAULT_MAX_CONDITIONS if options.max_depth is None else options.max_depth
    min_rows = config.settings.min_leaf
    if not options.min_leaf:
        min_rows = scorecard_options.compute_default_min_rows(data, groups.duplicates_per_row)
    directions = np.pad(directions, (0, len(dataset.bins) - len(directions)))  # Special values have no direction.
    space = ConditionSpace(dataset.bins, directions[dataset.feature_indices], {})
    search = RuleSearch(objective, sample, space, max_conditions, min_rows)
    if validate:
        slopes = build_slope_candidates(dataset) if max_conditions > 1 else {}
        splits = subsample.build_splits(dataset, groups, options.seed)
        selection = select_scorecard_size(search, splits, max_rules, slopes)
    else:
        selection = SizeSelection(search.add_rules(search.fit_initial_scorecard(), max_rules), "not validated")

    rules = []
    for rule in search.get_learned_rules(selection.scorecard):
        support = dataset.compute_support(rule)  # The search may have seen only a sample.
        if not find_slope(rule):
            support = min(support, data.weights.sum() - support)
        if support >= search.min_rows - ROW_TOLERANCE:
            rules.append(simplify_rule(rule, dataset))
    settings = structs.replace(build_settings(options, data.schema), bank_scale=bank_scale)
    model = assemble_scorecard(dataset, rules, start, settings)
    model = apply_decision_threshold(model, config.costs, start)
    if options.cutoff is not None:
        model = with_cutoff(model, options.cutoff)

    method = selection.method
    if locked:
        method += f", with {format_plural(len(locked), 'rule')} given"
    if len(subsample.rows) < data.n_rows:
        method += f"; rules found on {len(subsample.rows):,} of the rows, and points fitted on all"
    if not model.trees:
        log_warning(f"The scorecard has no rules, because {_explain_empty_scorecard(data, search, max_rules)}")
    return model.with_metadata(method=method, sizes=selection.sizes, measure=selection.measure)


def _explain_empty_scorecard(data: Dataset, search: RuleSearch, max_rules: int) -> str:
    if np.ptp(data.y) == 0:
        return f"{format_value(data.schema.target)} has one value."
    if not data.columns:
        return "there is no column to learn from."
    if not (max_rules and search.max_conditions):
        return "the limits allow none."
    return "no rule within the limits reduces the loss enough. Try other columns, or more rows."


def suggest_scorecard(data: Dataset, options: TrainOptions, tree_score: ValidationScore) -> None:
    """Warn if a scorecard beats the default tree on the same folds. For speed, its size is not validated."""
    n_classes = len(data.schema.classes)
    n_cells = data.n_rows * len(data.columns) * max(n_classes - 1, 1)
    is_cheap = n_cells <= _MAX_COMPARISON_CELLS and n_classes <= MAX_CLASSES
    if not is_cheap or data.n_rows < _MIN_COMPARISON_ROWS or options.get_non_defaults().keys() & _TREE_OPTIONS:
        return
    margin = max(_MIN_SCORE_MARGIN, _estimate_score_noise(data))
    if (tree_score.value if tree_score.auc is None else tree_score.auc) + margin > 1:
        return  # No score can exceed the tree's by `margin`.
    scorecard = replace(options, algorithm="scorecard")
    score = cross_validate(data, scorecard, lambda fold: fit_scorecard(fold, scorecard, validate=False))
    if score is None:
        return
    name = "R²" if score.metric == "r2" else "accuracy"
    value = score.value
    tree_value = tree_score.value
    if score.auc is not None and tree_score.auc is not None:
        name = "AUC"
        value = score.auc
        tree_value = tree_score.auc
    if value - tree_value >= margin:
        log_warning(
            f"A scorecard of up to {DEFAULT_MAX_RULES} rules has a held-out {name} of {value:.3f}, where this tree has "
            f"{tree_value:.3f}. To build one, pass --algorithm scorecard."
        )


def _estimate_score_noise(data: Dataset) -> float:
    """Return the approximate sampling error of a score, from the number of rows outside the majority class."""
    n_rows = data.n_rows if data.schema.is_regression else data.n_rows - np.bincount(data.y).max()
    return 0.7 / float(np.sqrt(max(n_rows, 1)))
