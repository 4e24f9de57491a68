"""Reads LightGBM's text format. A fitted booster is also imported through it."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from treegen.errors import DataError, UnsupportedModelError
from treegen.importers import conversion
from treegen.importers.conversion import BinaryTree, ImportedColumn, ImportedModel, ReferencePredictor, ValuesByColumn
from treegen.importers.split_rewriting import BranchRuns, rewrite_splits, route_as_missing
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import ModelMetadata
from treegen.model.output_transform import LinkFunction, OutputTransform, ScoreCutoff
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.model.values import to_text
from treegen.serialization.integrity import ModelIntegrityError, require_valid

_LINK_BY_OBJECTIVE: dict[str, LinkFunction] = {
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile", "mape"], "identity"),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "exp"),
    **dict.fromkeys(["binary", "cross_entropy"], "logistic"),
    "multiclass": "softmax",
}
_ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM reads any number this close to zero as zero.
_BELOW_ZERO_RANGE = math.nextafter(-_ZERO_THRESHOLD, -math.inf)

# A split's decision_type holds two flag bits and, in the higher bits, the missing type.
_CATEGORICAL_MASK = 1
_DEFAULT_LEFT_MASK = 2
_MISSING_TYPE_NONE = 0
_MISSING_TYPE_ZERO = 1

BlockFields = dict[str, str]


def read_model(text: str, distinct_values: ValuesByColumn) -> ImportedModel:
    text = text.replace("\r\n", "\n")
    body, end, footer = text.partition("\nend of trees")
    if not end:  # Before version 2.2, the importances follow the last tree directly.
        body, end, footer = text.partition("\nfeature importances:")
    require_valid(end, "its trees are truncated")
    header, *blocks = map(_parse_fields, body.split("\nTree="))
    require_valid(blocks, "it has no trees")
    if any(block.get("is_linear", "0") != "0" for block in blocks):
        raise UnsupportedModelError("Cannot import a model with linear leaves (linear_tree).")
    transform = _build_output_transform(header, len(blocks))
    n_scores = len(transform.base)

    names = header["feature_names"].split(" ")
    has_names = names != [f"Column_{index}" for index in range(len(names))]
    # LightGBM replaces the spaces in a feature name with underscores.
    original_names = {name.replace(" ", "_"): name for name in distinct_values if name not in names}
    names = (
        [original_names.get(name, name) for name in names]
        if has_names
        else conversion.generate_feature_names(len(names))
    )
    columns = _build_columns(names, header["feature_infos"].split(" "), footer, distinct_values)
    schema = conversion.build_schema(columns, {"logistic": 2, "softmax": n_scores}.get(transform.link, 0))
    binary_trees = (_read_tree(block, columns, index % n_scores) for index, block in enumerate(blocks))
    trees = [conversion.convert_tree(tree, schema) for tree in binary_trees]

    def build_zero_overrides(index: int, tree: Tree) -> dict[int, BranchRuns]:
        missing_type = _parse_array(blocks[index], "decision_type", int) >> 2
        features = _parse_array(blocks[index], "split_feature", int)[missing_type == _MISSING_TYPE_ZERO]
        nodes = np.flatnonzero(np.isin(tree.feature, features) & ~np.isnan(tree.threshold))
        return route_as_missing(tree, nodes, _BELOW_ZERO_RANGE, _ZERO_THRESHOLD)

    trees = rewrite_splits(trees, build_zero_overrides, "zero_as_missing")
    metadata = ModelMetadata(method=f"imported from LightGBM with the objective {header['objective'].split()[0]}")
    model = Ensemble(schema, tuple(trees), transform, metadata=metadata)
    is_reweighted = re.search(r"^\[(is_unbalance: 1|scale_pos_weight: (?!1\]))", footer, re.MULTILINE) is not None
    return ImportedModel(model, columns, has_names, is_reweighted)


def load_booster(text: str) -> Any:
    import lightgbm

    # Given the trees' sizes, LightGBM parses them on several threads, where an error ends the process.
    text = re.sub("\ntree_sizes=.*", "", text.replace("\r\n", "\n"), count=1)
    try:
        return lightgbm.Booster(model_str=text)
    except lightgbm.basic.LightGBMError:
        raise ModelIntegrityError("LightGBM itself cannot read it") from None


def build_reference(booster: Any) -> ReferencePredictor:
    return ReferencePredictor("LightGBM", booster.predict, lambda table: booster.predict(table, pred_leaf=True))


def _parse_fields(block: str) -> BlockFields:
    return {key: value for key, _, value in (line.partition("=") for line in block.split("\n"))}


def _parse_array(block: BlockFields, key: str, dtype: type = float) -> Array:
    return np.array(block.get(key, "").split(), dtype)


def _build_output_transform(header: BlockFields, n_trees: int) -> OutputTransform:
    objective, *settings = header.get("objective", "custom").split()
    if objective not in _LINK_BY_OBJECTIVE:
        raise UnsupportedModelError(f"Unsupported objective {objective!r}. Use one of {', '.join(_LINK_BY_OBJECTIVE)}.")
    if "sqrt" in settings:
        raise UnsupportedModelError("Cannot import a model that was trained with reg_sqrt.")
    link = _LINK_BY_OBJECTIVE[objective]
    n_scores = int(header.get("num_tree_per_iteration") or header["num_class"])
    require_valid(n_scores > 0 and n_trees % n_scores == 0, "its trees do not make whole iterations")
    scale = n_trees / n_scores if "average_output" in header else 1.0
    if objective == "binary":
        scale /= float(dict(setting.split(":") for setting in settings)["sigmoid"])
    return OutputTransform((0.0,) * n_scores, link, scale, ScoreCutoff(1) if link == "logistic" else None)


def _build_columns(
    names: list[str], infos: list[str], footer: str, distinct_values: ValuesByColumn
) -> list[ImportedColumn]:
    """Build the columns from `infos`: `none` if unused, `[min:max]` if numeric, or else colon-separated codes."""
    require_valid(len(names) == len(infos), "its columns and their ranges do not match")
    match = re.search("^pandas_categorical:(.*)", footer, re.MULTILINE)
    category_lists = (json.loads(match[1]) if match else None) or []
    declared = {index for index, info in enumerate(infos) if info != "none" and not info.startswith("[")}
    if setting := re.search(r"^\[categorical_feature: ([0-9,]+)\]", footer, re.MULTILINE):
        declared |= set(map(int, setting[1].split(",")))
    column_values = [distinct_values[name].values if name in distinct_values else () for name in names]
    indices = _assign_category_lists(category_lists, infos, declared, column_values)
    categories = dict(zip(indices, category_lists, strict=True))

    columns = []
    for index, (name, info) in enumerate(zip(names, infos, strict=True)):
        if index in categories:
            columns.append(conversion.build_category_column(name, categories[index], is_pandas_category=True))
        elif index in declared and info != "none":
            codes = [code for code in map(int, info.split(":")) if code >= 0]
            columns.append(conversion.build_coded_column(name, codes))
        else:
            columns.append(conversion.build_numeric_column(name, allows_infinity=True))
    return columns


def _assign_category_lists(
    lists: list[list[Any]], infos: list[str], declared: set[int], values: list[Sequence[Any]]
) -> list[int]:
    """Return the column index of each category list in `lists`.

    LightGBM stores the lists of pandas category columns in order, but not their indices. Usually those are the
    `declared` categorical columns, but an ordered category is not declared, and a column of integer codes may be.
    """

    def is_compatible(column: int, categories: list[Any]) -> bool:
        observed = {to_text(value) for value in values[column]}
        if observed and 2 * len(observed & set(map(to_text, categories))) < min(len(observed), len(categories)):
            return False
        bounds = [] if infos[column] == "none" else map(float, infos[column].strip("[]").split(":"))
        return all(bound.is_integer() and -1 <= bound < len(categories) for bound in bounds)

    def find_assignments(required: set[int], allowed: set[int]) -> list[list[int]]:
        """Return up to two order-preserving assignments of `lists` to `allowed` columns that cover `required`."""
        assignments: list[list[list[int]]] = [[[]], *([] for _ in lists)]  # By number of lists assigned.
        for column in sorted(allowed & set(range(len(infos)))):
            for count in reversed(range(len(lists) + 1)):
                if_skipped = [] if column in required else assignments[count]
                can_assign = count > 0 and assignments[count - 1] and is_compatible(column, lists[count - 1])
                if_assigned = [[*prefix, column] for prefix in assignments[count - 1]] if can_assign else []
                assignments[count] = (if_skipped + if_assigned)[:2]
        return assignments[-1]

    all_columns = set(range(len(infos)))
    for required, allowed in [(set(), declared), (declared, all_columns), (set(), all_columns)]:
        if assignments := find_assignments(required, allowed):
            break
    if len(assignments) != 1:
        raise DataError(
            "LightGBM does not record which column each category list belongs to, and in this model that is "
            "ambiguous. Give some of the training rows with --data."
        )
    return assignments[0]


def _read_tree(block: BlockFields, columns: list[ImportedColumn], first_score: int) -> BinaryTree:
    """Read one tree, with its leaves after its splits. LightGBM indexes the two separately, and writes leaf k as ~k."""
    values = _parse_array(block, "leaf_value")
    n_splits = len(values) - 1
    feature = _parse_array(block, "split_feature", int)
    threshold = _parse_array(block, "threshold")
    decision = _parse_array(block, "decision_type", int)
    is_categorical = decision & _CATEGORICAL_MASK > 0
    missing_type = decision >> 2
    missing_left = np.where(missing_type == _MISSING_TYPE_NONE, threshold >= 0, decision & _DEFAULT_LEFT_MASK > 0)
    missing_left &= ~is_categorical

    categories_left = {}
    bounds = _parse_array(block, "cat_boundaries", int)
    words = _parse_array(block, "cat_threshold", int)
    for node in range(n_splits):
        column = columns[feature[node]]
        if is_categorical[node]:
            index = int(threshold[node])
            left_codes = conversion.decode_bitset(words[bounds[index] : bounds[index + 1]])
            categories_left[node] = np.isin(column.codes, left_codes)
        elif column.feature.is_categorical:  # An ordered category is split by its codes.
            categories_left[node] = np.array(column.codes) <= threshold[node]
            if missing_type[node] == _MISSING_TYPE_ZERO:
                categories_left[node][column.codes.index(0)] = missing_left[node]
    zero_bound = np.where(threshold < 0, _BELOW_ZERO_RANGE, _ZERO_THRESHOLD)
    threshold = np.where(np.abs(threshold) <= _ZERO_THRESHOLD, zero_bound, threshold)

    def append_leaves(split_values: Array, leaf_values: Any) -> Array:
        require_valid(len(split_values) == n_splits, "a tree's arrays differ in length")
        return np.concatenate([split_values, np.broadcast_to(leaf_values, len(values))])

    left, right = (_parse_array(block, side, int) for side in ("left_child", "right_child"))
    leaf_counts = _parse_array(block, "leaf_count")
    return BinaryTree(
        left=append_leaves(np.where(left < 0, n_splits + ~left, left), -1),
        right=append_leaves(np.where(right < 0, n_splits + ~right, right), -1),
        feature=append_leaves(feature, 0),
        threshold=append_leaves(threshold, np.nan),
        missing_left=append_leaves(missing_left, False),
        value=append_leaves(np.zeros(n_splits), values)[:, None],
        cover=append_leaves(_parse_array(block, "internal_count"), leaf_counts if len(leaf_counts) else 0),
        gain=append_leaves(_parse_array(block, "split_gain"), 0),
        leaf_id=np.arange(-n_splits, len(values)),
        first_score=first_score,
        categories_left=categories_left,
    )
