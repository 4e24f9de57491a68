"""The regions in which two trees differ, computed from their structure."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from treegen.analysis.diff.result import ModelDiff, RegionDiff
from treegen.analysis.rules import RegionFormatter
from treegen.errors import UnsupportedModelError
from treegen.model.conditions import (
    CategorySet,
    Condition,
    Interval,
    Region,
    is_empty,
    restrict_region,
    union_conditions,
)
from treegen.model.merging import merge_equal_leaves
from treegen.model.schema import UNSEEN, Feature, Label, Schema
from treegen.model.tree import Tree

_MAX_REGIONS_TO_MERGE = 1_000  # A longer list is unreadable even when merged, so merging is not worth the time.


class NodeOutput(NamedTuple):
    prediction: Label
    probabilities: tuple[tuple[Label, float], ...]  # The nonzero probabilities, by class.


class ChangedRegion(NamedTuple):
    old: NodeOutput
    new: NodeOutput
    region: Region
    n_rows: int


def list_node_outputs(tree: Tree, *, answers_only: bool) -> list[NodeOutput]:
    if answers_only or tree.class_indices is None:
        return [NodeOutput(prediction, ()) for prediction in tree.predictions]
    classes = sorted(enumerate(tree.schema.classes), key=lambda pair: repr(pair[1]))  # The same order in both trees.
    return [
        NodeOutput(prediction, tuple([(label, values[index]) for index, label in classes if values[index]]))
        for prediction, values in zip(tree.predictions, tree.value.tolist(), strict=True)
    ]


def simplify_for_diff(tree: Tree, *, answers_only: bool) -> Tree:
    """Return `tree` without the splits that do not affect the compared outputs."""
    return merge_equal_leaves(tree, list_node_outputs(tree, answers_only=answers_only)).tree


def compare_trees(
    old: Tree, new: Tree, pair_counts: Counter[tuple[int, int]] | None, *, answers_only: bool
) -> ModelDiff:
    """Compare two trees. `pair_counts` has the row count of each (old leaf, new leaf) pair."""
    schema, (old_aligned, new_aligned) = _align_trees(old, new)
    before = list_node_outputs(old, answers_only=answers_only)
    after = list_node_outputs(new, answers_only=answers_only)
    changes = [
        ChangedRegion(before[old_leaf], after[new_leaf], region, pair_counts[old_leaf, new_leaf] if pair_counts else 0)
        for old_leaf, outer in old_aligned.iter_leaf_regions({})
        for new_leaf, region in new_aligned.iter_leaf_regions(outer)
        if before[old_leaf] != after[new_leaf]
    ]
    if len(changes) <= _MAX_REGIONS_TO_MERGE:
        changes = _merge_regions(changes, schema)
    changes.sort(key=lambda change: (not change.n_rows, change.old.prediction == change.new.prediction, -change.n_rows))
    format_region = RegionFormatter(schema)
    regions = [
        RegionDiff(
            format_region(change.region),
            change.old.prediction,
            change.new.prediction,
            None if pair_counts is None else change.n_rows,
            dict(change.old.probabilities),
            dict(change.new.probabilities),
        )
        for change in changes
    ]
    event = None if new.schema.event is None else new.schema.classes[new.schema.event]
    diff = ModelDiff(regions, answers_only=answers_only, event=event)
    if pair_counts is None:
        return diff
    transitions: Counter[tuple[Label, Label]] = Counter()
    for change in changes:
        transitions[change.old.prediction, change.new.prediction] += change.n_rows
    return diff.with_rows(pair_counts.total(), transitions)


class _AlignedTree:
    """A tree with its conditions remapped to the schema that both trees share."""

    def __init__(self, tree: Tree, schema: Schema) -> None:
        traversal = tree.traversal
        indices = {feature.name: index for index, feature in enumerate(schema.features)}
        self._children = traversal.children
        self._conditions: list[tuple[int, Condition]] = [(0, Interval())]
        code_map: dict[str, dict[float | None, list[int]]] = {}  # Shared codes by this tree's code, or None if missing.
        for feature in tree.inputs:
            code_map[feature.name] = defaultdict(list)
            for code, category in enumerate(schema.features[indices[feature.name]].categories):
                value = _encode_category(tree.schema, feature, category)
                code_map[feature.name][value if value == value else None].append(code)
        for node in range(1, tree.n_nodes):
            feature = traversal.get_parent_feature(node)
            condition = traversal.condition[node]
            if isinstance(condition, CategorySet):
                condition = _remap_categories(condition, code_map[feature.name], is_boolean=feature.kind == "boolean")
            self._conditions.append((indices[feature.name], condition))

    def iter_leaf_regions(self, root_region: Region) -> Iterator[tuple[int, Region]]:
        stack = [(0, root_region)]
        while stack:
            node, region = stack.pop()
            if not self._children[node]:
                yield node, region
            for child in reversed(self._children[node]):
                subregion = restrict_region(region, *self._conditions[child])
                if not is_empty(subregion[self._conditions[child][0]]):
                    stack.append((child, subregion))


def _remap_categories(
    condition: CategorySet, code_map: dict[float | None, list[int]], *, is_boolean: bool
) -> CategorySet:
    codes: list[float | None] = [*condition.codes]
    negated = condition.negated and not is_boolean
    if is_boolean:  # A boolean has no unseen value, so its codes are listed explicitly.
        codes = [code for code in (0, 1) if condition.contains(code)]
    if condition.missing != negated:  # Some categories, such as NA, may be missing markers in this tree.
        codes.append(None)
    return CategorySet(frozenset(code for value in codes for code in code_map[value]), negated, condition.missing)


def _encode_category(schema: Schema, feature: Feature, value: Any) -> float:
    return math.nan if value in schema.get_missing_markers(feature) else feature.category_codes.get(value, UNSEEN)


def _align_trees(old: Tree, new: Tree) -> tuple[Schema, list[_AlignedTree]]:
    """Build a shared schema, with one category for each set of values that both trees encode alike."""
    usages: dict[str, list[tuple[Schema, Feature]]] = {}
    for tree in (old, new):
        for feature in tree.inputs:
            usages.setdefault(feature.name, []).append((tree.schema, feature))
    features = []
    for name, pairs in usages.items():
        first = pairs[0][1]
        last = pairs[-1][1]
        if (first.value_type, first.is_categorical) != (last.value_type, last.is_categorical):
            raise UnsupportedModelError(
                f"One model reads {name!r} as a {first.kind}, the other as a {last.kind}. Use --kind to match them."
            )
        categories: dict[tuple[str, ...], Any] = {}
        for schema, feature in pairs:
            markers = schema.text_markers if feature.kind == "category" else ()
            for value in (*feature.category_codes, *markers):
                codes = tuple(str(_encode_category(*pair, value)) for pair in pairs)
                if set(codes) != {"nan"}:
                    categories.setdefault(codes, value)
        features.append(Feature(name, first.kind, tuple(sorted(categories.values()))))
    schema = Schema(tuple(features), new.schema.target)
    return schema, [_AlignedTree(old, schema), _AlignedTree(new, schema)]


def _merge_regions(changes: list[ChangedRegion], schema: Schema) -> list[ChangedRegion]:
    """Merge regions that have equal outputs and differ in only one feature, until no more can be merged."""
    while True:
        previous_count = len(changes)
        for index, feature in enumerate(schema.features):
            groups: dict[Any, list[ChangedRegion]] = {}
            for change in changes:
                key: Any = id(change)  # A region that does not test this feature is not merged.
                if index in change.region:
                    key = change.old, change.new, frozenset((change.region | {index: None}).items())
                groups.setdefault(key, []).append(change)
            if len(groups) < len(changes):
                changes = [item for group in groups.values() for item in _merge_along_feature(group, index, feature)]
        if len(changes) == previous_count:
            return changes


def _merge_along_feature(group: list[ChangedRegion], index: int, feature: Feature) -> list[ChangedRegion]:
    if len(group) == 1:
        return group
    merged: list[ChangedRegion] = []
    for change in sorted(group, key=lambda change: getattr(change.region[index], "low", 0)):
        union = union_conditions(merged[-1].region[index], change.region[index]) if merged else None
        if union is None:
            merged.append(change)
            continue
        region = change.region | {index: union}
        covers_boolean = feature.kind == "boolean" and union.contains(0) and union.contains(1)
        if union.missing and (union.has_all_values or covers_boolean):
            del region[index]
        merged[-1] = change._replace(region=region, n_rows=merged[-1].n_rows + change.n_rows)
    return merged
