"""Probes: rows generated from a model to cover every leaf and every branch of every split."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from treegen.inference.predictor import Predictions
from treegen.model import conditions, values
from treegen.model.conditions import CategorySet, Condition, Interval, Region, decode_value, generate_example_value
from treegen.model.ensemble import Ensemble
from treegen.model.schema import UNSEEN, Feature
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.verification.packed_probes import compute_category_stride, generate_packed_probes

ProbeRow = list[Any]  # A raw value for each of the model's inputs.

_MISSING_VALUES: dict[str, list[Any]] = {"number": [None, math.nan], "text": [None, ""]}
_MAX_WITNESS_STEPS = 200
_MIN_LEAVES_TO_PACK = 1_000
_MAX_PACKED_TEXT_ROWS = 2_000
_MAX_UNGROUPED_CATEGORIES = 16
_UTC_OFFSETS = {"+05:30": 19_800, "-08:00": -28_800}  # Seconds ahead of UTC.


class ProbeGenerator:
    def __init__(self, model: Ensemble) -> None:
        self._model = model
        self._features = model.schema.features
        self._input_indices = {index: position for position, index in enumerate(model.input_indices)}
        self._get_example = lru_cache(maxsize=65_536)(self._compute_example)
        self._default_row = [
            self._get_example(index, conditions.build_true_condition(self._features[index]))
            for index in model.input_indices
        ]

    def generate_leaf_rows(self, *, robust_only: bool = False) -> list[ProbeRow]:
        """Return one row per reachable leaf. `robust_only` omits leaves that a rounding error could miss."""
        return [
            self._build_row(region)
            for tree in self._model.trees
            for node, region in tree.traversal.iter_regions(reachable_only=True)
            if not tree.traversal.children[node]
            and not (robust_only and any(map(is_rounding_sensitive, region.values())))
        ]

    def generate_typed_rows(self) -> list[ProbeRow]:
        """Return rows for all leaves and splits, with numbers as doubles, booleans as booleans and times as text."""
        rows = self.generate_leaf_rows()
        seen = set[int]()
        for index, row, raw_values in self._iter_split_trials(seen):
            rows += [self._replace_value(row, index, value) for value in raw_values]
        return rows

    def generate_text_rows(self) -> list[ProbeRow]:
        """Return one row of CSV cells per leaf, and rows with each missing-value marker of a non-category column."""
        rows = [
            list(map(_format_csv_cell, self._model.inputs, row, strict=True))
            for row in self.generate_leaf_rows(robust_only=True)
        ]
        rows = rows[:: len(rows) // 20_000 + 1] if not self._model.is_tree else rows
        for index in self._model.input_indices:
            markers = () if self._features[index].kind == "category" else self._model.schema.markers
            rows += [self._replace_value(row, index, marker) for row in rows[:2] for marker in ("", *markers)]
        return rows

    def generate_unusual_text_rows(self) -> list[ProbeRow]:
        """Return rows that try each missing-category marker, and other UTC offsets, at a column's first splits."""
        rows = []
        trial_counts = dict.fromkeys(self._model.input_indices, 0)
        feature_indices = {i for i in trial_counts if self._features[i].value_type == "date"}
        if self._model.schema.text_markers:
            feature_indices |= {i for i in trial_counts if self._features[i].value_type == "text"}
        for index, row, raw_values in self._iter_split_trials(set(), features=feature_indices):
            value_type = self._features[index].value_type
            if value_type == "text" and raw_values[0] is None:
                variants = list(self._model.schema.text_markers)
            elif value_type == "date" and raw_values[0] is not None:
                variants = _format_with_utc_offsets(raw_values[0])
            else:
                continue
            trial_counts[index] += 1
            if trial_counts[index] <= 20:
                rows += [self._replace_value(row, index, value) for value in variants]
        return rows

    def _iter_split_trials(
        self, seen: set[int], features: set[int] | None = None
    ) -> Iterator[tuple[int, ProbeRow, list[Any]]]:
        """Yield a feature index, a row that reaches a split on it, and raw values that all take one branch."""
        for tree in self._model.trees:
            if features is not None and features.isdisjoint(tree.input_indices):
                continue
            outputs = tree.predictions if self._model.is_tree else tree.value.tolist()
            for node, region in tree.traversal.iter_regions(reachable_only=True):
                index = tree.traversal.feature[node]
                if not tree.traversal.children[node] or (features is not None and index not in features):
                    continue
                split = float(tree.threshold[node]), tree.get_split_categories(node), int(tree.unseen_branch[node])
                feature = self._features[index]
                for condition, raw_values in iter_split_trials(feature, *split, is_first_use=index not in seen):
                    trial_region = conditions.restrict_region(region, index, condition)
                    if not conditions.is_empty(trial_region[index]):
                        witness = _find_witness_region(tree, outputs, node, trial_region)
                        yield index, self._build_row(witness), raw_values
                seen.add(index)

    def _replace_value(self, row: ProbeRow, index: int, raw_value: Any) -> ProbeRow:
        new_row = row.copy()
        new_row[self._input_indices[index]] = raw_value
        return new_row

    def _build_row(self, region: Region) -> ProbeRow:
        row = self._default_row.copy()
        for index, condition in region.items():
            row[self._input_indices[index]] = self._get_example(index, condition)
        return row

    def _compute_example(self, index: int, condition: Condition) -> Any:
        return decode_value(self._features[index], generate_example_value(self._features[index], condition))


class PackedProbeGenerator(ProbeGenerator):
    """Generates probes for a large ensemble, where one row per leaf and per trial would be too many."""

    def generate_leaf_rows(self, *, robust_only: bool = False) -> list[ProbeRow]:
        if not robust_only:
            return self._decode_rows(generate_packed_probes(self._model, leaves_only=True))
        probes = generate_packed_probes(self._model, leaves_only=True, max_rows=_MAX_PACKED_TEXT_ROWS)
        is_robust = np.ones(probes.n_rows, bool)
        for index, encoded in probes.columns.items():
            if self._features[index].kind == "number":
                parts = [tree.threshold[tree.feature == index] for tree in self._model.trees]
                thresholds = np.sort(np.concatenate(parts))
                margin = 1e-12 * np.abs(encoded) + 1e-150
                is_robust &= thresholds.searchsorted(encoded - margin) == thresholds.searchsorted(encoded + margin)
        rows = self._decode_rows(probes.take(np.flatnonzero(is_robust)))
        return [[None if value != value else value for value in row] for row in rows]

    def generate_typed_rows(self) -> list[ProbeRow]:
        return self._decode_rows(generate_packed_probes(self._model))

    def _decode_rows(self, probes: Predictions) -> list[ProbeRow]:
        """Return `probes` as raw rows. Rows with the same encoded value cycle through its raw representations."""
        columns = []
        for index in self._model.input_indices:
            feature = self._features[index]
            encoded = probes.columns[index]
            if feature.kind == "number":
                raw_values = encoded.astype(object)
            else:
                raw_values = np.empty(len(encoded), object)
                for value in np.unique(encoded[~np.isnan(encoded)]).tolist():
                    _assign_round_robin(raw_values, encoded == value, _list_raw_values(feature, value))
            _assign_round_robin(raw_values, np.isnan(encoded), _MISSING_VALUES.get(feature.value_type, [None]))
            columns.append(raw_values)
        return np.column_stack(columns).tolist()


def is_large_ensemble(model: Ensemble) -> bool:
    return model.kind == "ensemble" and bool(model.input_indices) and model.n_leaves >= _MIN_LEAVES_TO_PACK


def describe_sampling(model: Ensemble) -> tuple[str, ...]:
    """Return a line for a check's details if the probes cannot try every listed category, or else nothing."""
    stride = compute_category_stride(model.scorer) if is_large_ensemble(model.scorer) else 1
    return (f"Sampled: the probes try 1 in {stride} of the categories that the splits list.",) if stride > 1 else ()


def _assign_round_robin(raw_values: Array, mask: Array, choices: list[Any]) -> None:
    raw_values[mask] = np.resize(np.array(choices, object), np.count_nonzero(mask))


def _list_raw_values(feature: Feature, encoded: float) -> list[Any]:
    if feature.kind != "category":
        return [decode_value(feature, encoded)]
    if encoded == UNSEEN:
        variants = [text for category in feature.categories for text in _generate_unseen_variants(feature, category)]
        return [decode_value(feature, UNSEEN), *variants]
    return feature.list_aliases([int(encoded)])


def _generate_unseen_variants(feature: Feature, category: str) -> list[str]:
    """Return unseen variants of `category`, which detect an engine that ignores case or trailing spaces."""
    return [text for text in (category.swapcase(), category + " ") if text not in feature.category_codes]


def _find_witness_region(tree: Tree, outputs: list[Any], node: int, region: Region) -> Region:
    """Return a part of `region` where taking the wrong branch at `node` would change the output.

    Elsewhere both branches predict the same class, so a wrong threshold or branch could go undetected.
    """
    traversal = tree.traversal
    index = tree.traversal.feature[node]
    children = traversal.children[node]
    if len(children) > _MAX_UNGROUPED_CATEGORIES:
        return region
    value = generate_example_value(tree.schema.features[index], region[index])
    branch = next(child for child in children if traversal.condition[child].contains(value))
    other_branch = children[-1] if branch != children[-1] else children[0]
    n_steps = 0
    for leaf, leaf_region in traversal.iter_regions(branch, region, reachable_only=True):
        if traversal.children[leaf]:
            continue
        for other_leaf, overlap in traversal.iter_regions(other_branch, leaf_region, reachable_only=True):
            if not traversal.children[other_leaf] and outputs[leaf] != outputs[other_leaf]:
                return overlap
            n_steps += 1
            if n_steps > _MAX_WITNESS_STEPS:
                return region
    return region


def iter_split_trials(
    feature: Feature, threshold: float, branches: dict[int, int], unseen_branch: int, *, is_first_use: bool
) -> Iterator[tuple[Condition, list[Any]]]:
    """Yield the raw values to try at a split, in groups that take one branch, each with its condition."""
    missing_values = _MISSING_VALUES.get(feature.value_type, [None])
    if feature.is_categorical:
        yield CategorySet(frozenset(), False, True), missing_values
        yield from _iter_category_trials(feature, branches, unseen_branch)
        return
    yield Interval(math.inf, math.inf, True), missing_values
    if math.isinf(threshold):
        return
    if scale := feature.time_scale:
        yield Interval(threshold - 1, threshold, False), [scale.formatter(threshold)]
        yield Interval(threshold, threshold + 1, False), [scale.formatter(threshold + 1)]
        return
    below = math.nextafter(threshold, -math.inf)
    above = math.nextafter(threshold, math.inf)
    yield Interval(below, threshold, False), [threshold, below, -math.inf] if is_first_use else [threshold, below]
    yield Interval(threshold, above, False), [above, math.inf] if is_first_use else [above]


def _iter_category_trials(
    feature: Feature, branches: dict[int, int], unseen_branch: int
) -> Iterator[tuple[Condition, list[Any]]]:
    other_codes = islice((code for code in range(len(feature.categories)) if code not in branches), 1)
    groups = [[code] for code in other_codes]
    if len(branches) <= _MAX_UNGROUPED_CATEGORIES:
        groups += [[code] for code in branches]
    else:
        by_branch: dict[int, list[int]] = {}
        for code, branch in branches.items():
            by_branch.setdefault(branch, []).append(code)
        groups += by_branch.values()
    for codes in groups:
        if feature.kind == "category":
            raw_values = feature.list_aliases(codes)
        else:
            raw_values = [decode_value(feature, code) for code in codes]
        yield CategorySet(frozenset(codes), False, False), raw_values
    if feature.kind != "boolean":
        unseen_values = [decode_value(feature, UNSEEN)]
        if feature.kind == "category":
            candidates = (feature.categories[code] for code, branch in branches.items() if branch != unseen_branch)
            unseen_values += _generate_unseen_variants(feature, next(candidates, "a"))
        yield CategorySet(frozenset([UNSEEN]), False, False), unseen_values


def _format_csv_cell(feature: Feature, value: Any) -> str:
    text = "" if value is None else str(value)
    return text + "0" if feature.should_reject_grouped and re.fullmatch(values.GROUPED_NUMBER_PATTERN, text) else text


def _format_with_utc_offsets(date: str) -> list[str]:
    seconds = values.parse_date(date, ())
    if not values.MIN_TIMESTAMP + values.SECONDS_PER_DAY < seconds < values.MAX_TIMESTAMP - values.SECONDS_PER_DAY:
        return []
    return [values.to_datetime(seconds + offset).isoformat() + zone for zone, offset in _UTC_OFFSETS.items()]


def is_rounding_sensitive(condition: Condition) -> bool:
    """Return whether a parsing error of one ulp could move a value out of `condition`."""
    if isinstance(condition, CategorySet) or not condition.has_values:
        return False
    return condition.high - condition.low < 1e-12 * min(abs(condition.low), abs(condition.high)) + 1e-150
