"""Selecting rules for the event that cover as many events as they can at a validated precision.

At each of several thresholds t, the leaves of a tree whose event rate reaches t are revised to maximize the events that
they cover minus t times the rows that they cover. Every prefix of those lists is a candidate. Precision on training
rows is too high, so validation finds the training precision that gives the required one on held-out rows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.jit.threads import map_parallel
from treegen.model.metadata import PrecisionEntry
from treegen.model.structure import Array
from treegen.training.binned.dataset import SampleSplit
from treegen.training.binned.rules import BinnedRule, BinnedSample
from treegen.training.option_checks import MAX_RULES
from treegen.training.rule_list.kernels import COUNT, FIRST_CLASS, WEIGHT
from treegen.training.rule_list.search import ListFit, ListSearch, assign_rows, build_row_values

THRESHOLD_LOG_ODDS = np.arange(0.5, -3.1, -0.25)  # Relative to the required precision.
STANDARD_ERRORS = 0.5  # The held-out precision must exceed the required one by this many.
PENALTY_SCALE = 0.3  # The tree has already validated its conditions.
MARGIN = 3.0  # The bits that replacing a condition must gain.
GROWN_RULES = 3  # At each threshold, at most this many rules are added to those from the tree.
_N_TRAINING_PRECISIONS = 41
_MAX_SHORTFALL = 0.05  # A threshold whose precision on the training rows is this much too low ends the search.

RuleSeeds = Callable[[BinnedSample], list[tuple[BinnedRule, float]]]  # Gives rules, each with its event probability.


class FoldList(NamedTuple):
    totals: Array  # Of each rule on the fold's training rows, without the default rule.
    held_out_totals: Array


def select_precise_rules(
    search: ListSearch, splits: list[SampleSplit], find_seeds: RuleSeeds, max_rules: int, min_precision: float
) -> tuple[tuple[BinnedRule, ...], tuple[PrecisionEntry, ...]]:
    """Return rules in descending precision, if any reach `min_precision`, with their held-out results."""
    levels = np.linspace(min_precision, 1, _N_TRAINING_PRECISIONS)

    def fit_levels(sample: BinnedSample) -> list[ListFit]:
        min_rows = float(search.objective.min_rows * sample.count.sum() / search.sample.count.sum())
        fold_search = replace(search, sample=sample, objective=search.objective._replace(min_rows=min_rows))
        fits = _search_thresholds(fold_search, find_seeds(sample), min_precision)
        return [_select_prefix(fold_search, fits, level, max_rules) for level in levels]

    def evaluate_fit(fit: ListFit, sample: BinnedSample) -> FoldList:
        totals = assign_rows(sample, build_row_values(sample), fit.rules, fit.totals.shape[1])[1]
        return FoldList(fit.totals[:-1], totals[:-1])

    fits_by_fold = map_parallel(fit_levels, [split.train for split in splits])
    folds = [[evaluate_fit(fit, split.test) for fit in fits] for fits, split in zip(fits_by_fold, splits, strict=True)]
    covered = np.sum([[item.held_out_totals.sum(axis=0) for item in fold] for fold in folds], axis=0)
    weight = np.maximum(covered[:, WEIGHT], 1e-9)
    events = covered[:, FIRST_CLASS]
    standard_error = np.sqrt(min_precision * (1 - min_precision) / weight)
    is_precise = events / weight >= np.minimum(min_precision + STANDARD_ERRORS * standard_error, 1 - 1e-9)
    if not is_precise.any():
        return (), ()
    selected = int(np.where(is_precise, events, -1).argmax())
    # With a single holdout, the fold's rules are kept, so that its rows measure these very rules.
    fit = (fits_by_fold[0] if len(splits) == 1 else fit_levels(search.sample))[selected]
    n_events = sum(float(split.test.weight @ split.test.target[:, 0]) for split in splits)
    return fit.rules, _build_precision_table(fit, [fold[selected] for fold in folds], n_events)


def _search_thresholds(
    search: ListSearch, seeds: list[tuple[BinnedRule, float]], min_precision: float
) -> list[ListFit]:
    """Return a list for each threshold, until the precision falls too low."""
    odds = min(min_precision, 0.995) / (1 - min(min_precision, 0.995)) * np.exp(THRESHOLD_LOG_ODDS)
    fits = []
    for threshold in (odds / (1 + odds)).tolist():
        objective = search.objective._replace(min_event_rate=threshold)
        rules = tuple(rule for rule, probability in seeds if probability >= threshold)[:MAX_RULES]
        # The margin is flat where no rule is precise enough yet, so the likelihood finds the first rules.
        rules = rules or replace(search, objective=objective).grow_rules(GROWN_RULES).rules
        margin_search = replace(search, objective=objective._replace(use_margin=True), penalty_scale=PENALTY_SCALE)
        fit = margin_search.revise_rules(search.build_fit(rules), MARGIN)
        fits.append(_sort_by_precision(search, margin_search.grow_rules(len(fit.rules) + GROWN_RULES, fit.rules)))
        covered = fits[-1].totals[:-1].sum(axis=0)
        if covered[FIRST_CLASS] < (min_precision - _MAX_SHORTFALL) * covered[WEIGHT]:
            break
    return fits


def _select_prefix(search: ListSearch, fits: list[ListFit], min_precision: float, max_rules: int) -> ListFit:
    """Return the prefix of one of `fits` that covers the most events at `min_precision` on the training rows."""
    best_rules: tuple[BinnedRule, ...] = ()
    max_events = 0.0
    for fit in fits:
        covered = _accumulate_rules(fit.totals[:-1])[: max_rules + 1]
        events = covered[:, FIRST_CLASS] * (covered[:, FIRST_CLASS] >= (min_precision - 1e-9) * covered[:, WEIGHT])
        if events.max() > max_events:
            max_events = events.max()
            best_rules = fit.rules[: events.argmax()]
    return search.build_fit(best_rules)


def _sort_by_precision(search: ListSearch, fit: ListFit) -> ListFit:
    """Return the same rules, each the most precise on the rows that the earlier ones leave."""
    sample = search.sample
    weight = sample.weight.copy()
    prior = search.objective.prior
    pending = list(fit.rules)
    ordered = []
    while pending:
        matches = [sample.find_matching_rows(rule) for rule in pending]
        events = np.array([weight[rows] @ sample.target[rows, 0] for rows in matches]) + prior[FIRST_CLASS]
        best = int((events / (np.array([weight[rows].sum() for rows in matches]) + prior[WEIGHT])).argmax())
        weight[matches[best]] = 0
        ordered.append(pending.pop(best))
    return search.build_fit(tuple(ordered))


def _accumulate_rules(totals: Array) -> Array:
    """Return the totals of the first 0, 1, ... rules."""
    return np.vstack([np.zeros(totals.shape[1]), totals.cumsum(axis=0)])


def _compute_coverage(totals: Array) -> Array:
    covered = _accumulate_rules(totals)[:, WEIGHT]
    return covered / (covered[-1] or 1)


def _build_precision_table(fit: ListFit, folds: list[FoldList], n_events: float) -> tuple[PrecisionEntry, ...]:
    """Return held-out results down to each rule. A fold's own list is cut at the same fraction of its hits."""
    coverage = _compute_coverage(fit.totals[:-1])
    covered = np.zeros((len(coverage), fit.totals.shape[1]))
    for fold in folds:
        held_out = _accumulate_rules(fold.held_out_totals)
        covered += np.column_stack([np.interp(coverage, _compute_coverage(fold.totals), item) for item in held_out.T])
    return tuple(
        PrecisionEntry(
            rule=number,
            hits=round(float(covered[number, COUNT])) - round(float(covered[number - 1, COUNT])),
            precision=round(float(covered[number, FIRST_CLASS] / (covered[number, WEIGHT] or 1)), 6),
            recall=round(float(covered[number, FIRST_CLASS] / (n_events or 1)), 6),
        )
        for number in range(1, len(coverage))
    )
