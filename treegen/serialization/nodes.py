"""Conversion between a tree and the node records of a model file."""

import math
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from treegen.limits import MAX_RULE_NESTING
from treegen.model.builder import TreeBuilder
from treegen.model.counts import MAX_COMPETITORS, MEAN
from treegen.model.formulas import ALWAYS, SCORE_INDEX
from treegen.model.rule_list import RuleList, build_rule_list
from treegen.model.schema import Feature, Label, Schema
from treegen.model.structure import Array, TreeStructure
from treegen.model.tree import NodeStatistics, Tree
from treegen.serialization.formulas import StoredFormula, deserialize_formula, serialize_formula
from treegen.serialization.integrity import ModelIntegrityError, require_valid

NonNegativeInt32 = Annotated[int, Meta(ge=0, le=2**31 - 1)]

_MAX_SCORE_RATIO = 1e100


class StoredNode(Struct, omit_defaults=True, forbid_unknown_fields=True):
    condition: StoredFormula | None = None  # Only in a rule list, which has no splits.
    column: str | None = None
    threshold: float | None = None  # A split with neither this nor `categories` tests whether the value is missing.
    categories: list[list[str | float]] | None = None
    children: list[NonNegativeInt32] = []
    missing: NonNegativeInt32 | None = None
    unseen: NonNegativeInt32 | None = None
    rule: NonNegativeInt32 = 0
    prediction: Label | None = None  # Only in a standalone tree, as is `probabilities`.
    probabilities: list[float] | None = None
    value: list[float] | None = None  # Only in a tree of an ensemble or a scorecard.
    counts: list[float] | None = None
    rows: float | None = None  # The support, if `counts` is absent.
    target_counts: list[float] | None = None  # Only in a policy.
    gain: float = 0.0
    rivals: list[tuple[str, float]] = []
    totals: list[float] | None = None  # Format 1 only.


def serialize_tree(tree: Tree, *, is_standalone: bool) -> list[StoredNode]:
    values = tree.value.tolist()
    if not is_standalone:
        nodes = [StoredNode(value=value) for value in values]
    elif tree.class_indices is None:
        nodes = [StoredNode(prediction=prediction) for prediction in tree.predictions]
    else:
        pairs = zip(tree.predictions, values, strict=True)
        nodes = [StoredNode(prediction=label, probabilities=value) for label, value in pairs]
    for index, node in enumerate(nodes):
        node.rule = tree.rule_numbers[index]
    if isinstance(tree, RuleList):
        _add_formulas(nodes, tree)
    else:
        _add_splits(nodes, tree)
    if tree.statistics:
        _add_statistics(nodes, tree.statistics, tree.schema)
    return nodes


def _add_formulas(nodes: list[StoredNode], rules: RuleList) -> None:
    for index, node in enumerate(nodes):
        node.children = list(rules.get_children(index))
        if rules.formulas[index] != ALWAYS:
            node.condition = serialize_formula(rules.schema, rules.formulas[index])
        if rules.target_counts is not None:
            node.target_counts = rules.target_counts[index].tolist()


def _add_splits(nodes: list[StoredNode], tree: Tree) -> None:
    for index in np.flatnonzero(~tree.is_leaf).tolist():
        node = nodes[index]
        feature = tree.schema.features[tree.feature[index]]
        node.column = feature.name
        node.children = list(tree.get_children(index))
        node.missing = int(tree.missing_branch[index])
        if feature.is_categorical:
            node.unseen = int(tree.unseen_branch[index])
            node.categories = [[] for _ in node.children]
            for code, branch in tree.get_split_categories(index).items():
                node.categories[branch].append(feature.categories[code])
        elif math.isfinite(tree.threshold[index]):
            node.threshold = float(tree.threshold[index])


def _add_statistics(nodes: list[StoredNode], statistics: NodeStatistics, schema: Schema) -> None:
    for index, node in enumerate(nodes):
        if statistics.counts is None:
            node.rows = statistics.support.item(index)
        else:
            node.counts = statistics.counts[index].tolist()
        if node.children and statistics.gain is not None:
            node.gain = statistics.gain.item(index)
        if node.children and statistics.competitors is not None and statistics.competitor_scores is not None:
            features = statistics.competitors[index].tolist()
            pairs = zip(features, statistics.competitor_scores[index].tolist(), strict=True)
            node.rivals = [(schema.features[feature].name, round(score, 4)) for feature, score in pairs if feature >= 0]


def deserialize_tree(nodes: list[StoredNode], schema: Schema, *, is_standalone: bool) -> Tree:
    structure = _deserialize_structure(nodes, schema)
    value, class_indices = _deserialize_outputs(nodes, schema, is_standalone=is_standalone)
    return Tree(
        **structure.get_structure_fields(),
        value=value,
        class_indices=class_indices,
        explicit_rule_numbers=np.array([0 if node.children else node.rule for node in nodes]),
        statistics=_deserialize_statistics(nodes, schema),
    )


def deserialize_rule_list(nodes: list[StoredNode], schema: Schema, inner_schema: Schema | None) -> RuleList:
    _check_node_order(nodes)
    require_valid(nodes[0].children and nodes[0].condition is None, "the first node is not the list of rules")
    indices: dict[str | None, int] = {feature.name: index for index, feature in enumerate(schema.features)}
    if inner_schema:
        indices[None] = SCORE_INDEX
    formulas = [deserialize_formula(schema, indices, node.condition) if node.condition else ALWAYS for node in nodes]
    value, class_indices = _deserialize_outputs(nodes, schema, is_standalone=True)
    numbers = [0 if node.children else node.rule for node in nodes]
    rules = build_rule_list(schema, formulas, [len(node.children) for node in nodes], value, class_indices, numbers)
    require_valid(len(rules.depth_slices) <= MAX_RULE_NESTING + 1, "the rules are nested too deep")
    if inner_schema and nodes[0].target_counts is not None:
        rules = replace(rules, target_counts=deserialize_counts([node.target_counts for node in nodes], inner_schema))
    return replace(rules, statistics=_deserialize_statistics(nodes, schema))


def _deserialize_outputs(nodes: list[StoredNode], schema: Schema, *, is_standalone: bool) -> tuple[Array, Array | None]:
    """Return a tree's `value` and `class_indices`."""
    if not is_standalone:
        return _build_matrix([node.value for node in nodes], "values"), None
    if schema.is_regression:
        require_valid(all(type(node.prediction) in (int, float) for node in nodes), "a prediction is not a number")
        return _build_matrix([[node.prediction] for node in nodes], "predictions"), None
    index_by_label: dict[Any, int] = {label: index for index, label in enumerate(schema.classes)}
    require_valid(all(node.prediction in index_by_label for node in nodes), "a prediction is not a class")
    value = _build_matrix([node.probabilities for node in nodes], "probabilities", len(schema.classes))
    require_valid(((value >= 0) & (value <= 1 + 1e-9)).all(), "a probability is out of range")
    return value, np.array([index_by_label[node.prediction] for node in nodes])


def _build_matrix(rows: list[Any], field_name: str, width: int | None = None) -> Array:
    widths = {0 if line is None else len(line) for line in rows}
    is_rectangular = len(widths) == 1 and widths != {0} and width in (None, *widths)
    require_valid(is_rectangular, f"a node has the wrong number of {field_name}; got lengths {sorted(widths)}")
    try:
        return np.array(rows, float)
    except OverflowError:
        raise ModelIntegrityError(f"the {field_name} are too large") from None


def deserialize_counts(rows: list[Any], schema: Schema) -> Array:
    counts = _build_matrix(rows, "counts", len(schema.classes) or 3)
    nonnegative = np.delete(counts, MEAN, axis=1) if schema.is_regression else counts
    require_valid((nonnegative >= 0).all() and (nonnegative < 1e305).all(), "a count is out of range")
    return counts


def _deserialize_statistics(nodes: list[StoredNode], schema: Schema) -> NodeStatistics | None:
    arrays: dict[str, Array] = {}
    if any(node.gain for node in nodes):
        arrays["gain"] = np.array([node.gain for node in nodes])
    if any(node.rivals for node in nodes):
        feature_indices = {feature.name: index for index, feature in enumerate(schema.features)}
        competitors = np.full((len(nodes), MAX_COMPETITORS), -1)
        scores = np.zeros((len(nodes), MAX_COMPETITORS))
        for index, node in enumerate(nodes):
            for rank, (name, score) in enumerate(node.rivals):
                is_valid = rank < MAX_COMPETITORS and name in feature_indices and abs(score) <= _MAX_SCORE_RATIO
                require_valid(is_valid, f"node {index} has an invalid entry {name!r} in `rivals`")
                competitors[index, rank] = feature_indices[name]
                scores[index, rank] = score
        arrays |= {"competitors": competitors, "competitor_scores": scores}
    if any(node.counts is not None for node in nodes):
        counts = deserialize_counts([node.counts for node in nodes], schema)
        return NodeStatistics.from_counts(counts, is_regression=schema.is_regression, **arrays)
    if all(node.rows is not None and node.rows >= 0 for node in nodes):
        return NodeStatistics(np.array([node.rows for node in nodes]), **arrays)
    return None


def _check_node_order(nodes: list[StoredNode]) -> None:
    """Require breadth-first order, which rules out cycles, shared nodes and orphans."""
    require_valid(nodes, "a tree has no nodes")
    next_child = 1
    for index, node in enumerate(nodes):
        expected = list(range(next_child, next_child + len(node.children)))
        require_valid(index < next_child and node.children == expected, f"node {index} is not in breadth-first order")
        next_child += len(node.children)
    require_valid(next_child == len(nodes), f"the splits imply {next_child} nodes, but the tree has {len(nodes)}")


def _deserialize_structure(nodes: list[StoredNode], schema: Schema) -> TreeStructure:
    _check_node_order(nodes)
    feature_indices = {feature.name: index for index, feature in enumerate(schema.features)}
    builder = TreeBuilder(schema)
    for index, node in enumerate(nodes):
        if node.column is None:
            require_valid(not node.children, f"node {index} has children but no column")
            builder.add_leaf()
            continue
        require_valid(node.column in feature_indices, f"node {index} splits on unknown column {node.column!r}")
        feature_index = feature_indices[node.column]
        builder.add_split(
            feature_index,
            _get_threshold(node),
            n_children=len(node.children),
            missing_branch=node.missing or 0,
            unseen_branch=(node.unseen or 0) if node.categories else 0,
            branch_by_code=_validate_split(node, schema.features[feature_index], index),
        )
    return builder.build_structure()


def _get_threshold(node: StoredNode) -> float:
    if node.categories is not None:
        return math.nan
    return math.inf if node.threshold is None else node.threshold


def _validate_split(node: StoredNode, feature: Feature, index: int) -> dict[int, int]:
    """Validate a split, and return the branch of each category code that it lists."""
    message = f"the split at node {index} is inconsistent"
    branches = range(len(node.children))
    require_valid(len(branches) >= 2 and node.missing in branches, message)
    if not feature.is_categorical:
        require_valid(len(branches) == 2 and node.categories is None, message)
        if node.threshold is None:
            require_valid(node.missing == 1, message)
        elif scale := feature.time_scale:
            require_valid(node.threshold.is_integer() and scale.min_value < node.threshold < scale.max_value, message)
        return {}
    groups = node.categories or []
    require_valid(len(groups) == len(branches) and node.unseen in branches and node.threshold is None, message)
    require_valid(all(group or branch in (node.missing, node.unseen) for branch, group in enumerate(groups)), message)
    codes = feature.category_codes
    pairs = {codes.get(category, -1): branch for branch, group in enumerate(groups) for category in group}
    require_valid(-1 not in pairs and len(pairs) == sum(map(len, groups)), message)
    return pairs
