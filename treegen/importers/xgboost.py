"""Reads XGBoost's JSON and UBJSON model formats."""

import json
import math
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from treegen.data.table import is_sparse
from treegen.errors import DataError, UnsupportedModelError
from treegen.importers import conversion, ubjson
from treegen.importers.conversion import BinaryTree, ImportedColumn, ImportedModel, ReferencePredictor, ValuesByColumn
from treegen.importers.split_rewriting import BranchRuns, rewrite_splits, route_as_missing
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_event
from treegen.model.metadata import ModelMetadata
from treegen.model.output_transform import LinkFunction, OutputTransform, ScoreCutoff
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.serialization.integrity import require_valid
from treegen.utils.logging import log_warning

_LINK_BY_OBJECTIVE: dict[str, LinkFunction] = {
    **dict.fromkeys(["reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror"], "identity"),
    **dict.fromkeys(["reg:absoluteerror", "reg:quantileerror"], "identity"),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], "exp"),
    **dict.fromkeys(["binary:logistic", "reg:logistic"], "logistic"),
    **dict.fromkeys(["multi:softprob", "multi:softmax"], "softmax"),
}
# XGBoost's type codes for integer categories. It refuses a frame whose categories have another dtype.
_INTEGER_DTYPES = dict(enumerate(["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"], 9))

JsonObject = dict[str, Any]


def parse_document(content: bytes) -> JsonObject:
    return ubjson.loads(content) if content.startswith(b"{L") else json.loads(content)


def read_stored_missing_value(document: JsonObject) -> float:
    """Return the `missing` parameter that an estimator of XGBoost 1.x saved in its file, or NaN."""
    missing = _read_estimator_parameters(document["learner"]).get("missing")
    return math.nan if missing is None else float(missing)


def _read_estimator_parameters(learner: JsonObject) -> JsonObject:
    return json.loads(learner["attributes"].get("scikit_learn", "{}"))


def _count_best_trees(learner: JsonObject, gbtree: JsonObject, n_scores: int) -> int | None:
    """Return the number of trees up to early stopping's best iteration, or None if the model records none."""
    # Before version 1.6, only the attributes and the estimator's parameters record the number of parallel trees.
    parameters = _read_estimator_parameters(learner) | learner["attributes"] | gbtree["gbtree_model_param"]
    if parameters.get("best_iteration") is None:
        return None
    round_count = int(parameters["best_iteration"]) + 1
    if parameters.get("num_parallel_tree"):
        return round_count * int(parameters["num_parallel_tree"]) * n_scores
    if n_scores > 1:  # A round's parallel trees for the first class come first.
        return round_count * gbtree["tree_info"].index(1) * n_scores
    return int(parameters.get("best_ntree_limit") or round_count)


def read_model(
    document: JsonObject, distinct_values: ValuesByColumn, *, stop_at_best: bool, missing: float = math.nan
) -> ImportedModel:
    """Convert `document`. `missing` is XGBoost's parameter of that name: a value to treat as missing, or NaN."""
    learner = document["learner"]
    booster = learner["gradient_booster"]
    settings = learner["learner_model_param"]
    if booster["name"] not in ("gbtree", "dart"):
        raise UnsupportedModelError(f"Cannot import the booster {booster['name']!r}: it has no trees.")
    gbtree = booster.get("gbtree", booster)["model"]
    if int(settings.get("num_target", 1)) > 1:
        raise UnsupportedModelError(f"Cannot import several outputs (num_target={settings['num_target']}).")
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in gbtree["trees"]):
        raise UnsupportedModelError("Cannot import a model with multi_strategy='multi_output_tree'.")
    objective = learner["objective"]["name"]
    transform = _build_output_transform(objective, settings)
    n_scores = len(transform.base)

    names = learner.get("feature_names") or conversion.generate_feature_names(int(settings["num_feature"]))
    _validate_indices(gbtree)
    columns = _build_columns(document, names, gbtree, distinct_values)
    schema = conversion.build_schema(columns, {"logistic": 2, "softmax": n_scores}.get(transform.link, 0))
    # DART weights each tree. Newer versions of XGBoost store `weight_drop` in the model, and older ones in the booster.
    weights = _round_to_float32(gbtree.get("weight_drop") or booster.get("weight_drop") or [1] * len(gbtree["trees"]))
    terms = list(zip(gbtree["trees"], weights, gbtree["tree_info"], strict=True))
    if (n_best := _count_best_trees(learner, gbtree, n_scores)) is not None:
        if n_best < len(terms) and stop_at_best:
            log_warning(f"Kept the {n_best:,} trees up to early stopping's best iteration, of {len(terms):,}.")
            terms = terms[:n_best]
        elif n_best < len(terms):
            log_warning(
                "Kept all the trees, as Booster.predict does. booster[: booster.best_iteration + 1] has only the best."
            )
    require_valid(terms and all(0 <= score < n_scores for *_, score in terms), "its trees do not fit its classes")
    # Before version 3.5, `missing` also applied to the category codes of a DataFrame.
    is_numeric_only = document["version"] >= [3, 5]
    missing_codes = [math.nan if is_numeric_only and column.is_pandas_category else missing for column in columns]
    trees = [conversion.convert_tree(_read_tree(*term, columns, missing_codes), schema) for term in terms]

    def build_missing_overrides(index: int, tree: Tree) -> dict[int, BranchRuns]:
        if math.isnan(missing):
            return {}
        bounds = np.concatenate([_compute_previous_float32([missing]), _round_to_float32([missing])])
        low, high = conversion.widen_float32_thresholds(bounds)
        return route_as_missing(tree, np.flatnonzero(~np.isnan(tree.threshold)), low, high)

    trees = rewrite_splits(trees, build_missing_overrides, f"missing={missing}")
    metadata = ModelMetadata(method=f"imported from XGBoost with the objective {objective}")
    model = Ensemble(schema, tuple(trees), transform, metadata=metadata)
    positive_weight = float(learner["objective"].get("reg_loss_param", {}).get("scale_pos_weight", 1))
    if len(schema.classes) == 2 and positive_weight != 1:  # The class that was given more weight is the rarer one.
        model = with_event(model, int(positive_weight > 1))
    return ImportedModel(model, columns, has_feature_names=bool(learner.get("feature_names")))


def load_booster(content: bytes) -> Any:
    import xgboost

    return xgboost.Booster(model_file=bytearray(content))


def build_reference(booster: Any, model: Ensemble, missing: float = math.nan) -> ReferencePredictor:
    import xgboost

    rounds = (0, len(model.trees) * booster.num_boosted_rounds() // _count_trees(booster))

    def predict(table: Any, **options: bool) -> Array:
        # An explicit zero in a sparse matrix is a value, even where the import takes zero for missing.
        missing_value = math.nan if is_sparse(table) and missing == 0 else missing
        matrix = xgboost.DMatrix(table, missing=missing_value, enable_categorical=True)
        return booster.predict(matrix, iteration_range=rounds, validate_features=False, **options)

    def predict_outputs(table: Any) -> Array:
        if model.transform.link == "softmax":  # With multi:softmax, XGBoost gives no probabilities.
            return model.transform.apply_link(predict(table, output_margin=True).astype(float))
        return predict(table)

    predict_leaves = partial(predict, pred_leaf=True)
    return ReferencePredictor("XGBoost", predict_outputs, predict_leaves, np.float32, sparse_is_missing=True)


def _count_trees(booster: Any) -> int:
    settings = json.loads(booster.save_config())["learner"]["gradient_booster"]
    return int(settings.get("gbtree", settings)["gbtree_model_param"]["num_trees"])


def _validate_indices(gbtree: JsonObject) -> None:
    """Check the indices that XGBoost does not, since an invalid one would crash the process during validation."""
    trees = gbtree["trees"]
    ends = gbtree.get("iteration_indptr", [0, len(gbtree["trees"])])
    require_valid(sorted(tree["id"] for tree in trees) == list(range(len(trees))), "its trees are misnumbered")
    require_valid(ends == sorted(ends) and (ends[0], ends[-1]) == (0, len(trees)), "its iterations are misnumbered")
    for tree in trees:
        n_nodes = len(tree["parents"])
        codes = tree.get("categories", [])
        require_valid(all(0 <= parent < n_nodes for parent in tree["parents"][1:]), "a node has no parent")
        require_valid(min(tree["left_children"]) == -1, "a node's child is malformed")
        ends = [0, *accumulate(tree.get("categories_sizes", []))]
        is_valid = tree.get("categories_segments", []) == ends[:-1] and ends[-1] == len(codes)
        require_valid(is_valid and all(0 <= code < 2**24 for code in codes), "a split's categories are malformed")
    if categories := gbtree.get("cats"):
        order = categories["sorted_idx"]
        ends = categories["feature_segments"]
        for encoding, (start, stop) in zip(categories["enc"], pairwise(ends), strict=True):
            is_text = bool(encoding.get("offsets"))
            values = _get_stored_categories(encoding)
            count = len(encoding["offsets"]) - 1 if is_text else len(values)
            is_valid = sorted(order[start:stop]) == list(range(count)) and stop - start == count
            require_valid(is_valid and not (is_text and 0 in values), "its category names are malformed")


def _get_stored_categories(encoding: JsonObject) -> list[int]:
    """Return a column's integer categories, or the concatenated bytes of its string categories."""
    return encoding["utf8_bytes"] if "utf8_bytes" in encoding else encoding["values"]  # 3.5 added "utf8_bytes".


def _round_to_float32(numbers: Any) -> Array:
    """Return `numbers` rounded to float32, as float64. XGBoost's JSON has only the digits that float32 needs."""
    return np.array(numbers, np.float32).astype(float)


def _compute_previous_float32(numbers: Any) -> Array:
    return np.nextafter(np.array(numbers, np.float32), np.float32(-np.inf)).astype(float)


def _build_output_transform(objective: str, settings: JsonObject) -> OutputTransform:
    if objective not in _LINK_BY_OBJECTIVE:
        raise UnsupportedModelError(f"Unsupported objective {objective!r}. Use one of {', '.join(_LINK_BY_OBJECTIVE)}.")
    link = _LINK_BY_OBJECTIVE[objective]
    base = _round_to_float32(settings["base_score"].strip("[]").split(","))
    if link == "logistic":  # The base score is stored as a prediction, except for softmax.
        return OutputTransform((-math.log(np.float32(1) / np.float32(base.item()) - 1),), link, cutoff=ScoreCutoff(1))
    if link == "softmax":
        return OutputTransform(tuple(np.broadcast_to(base, int(settings["num_class"])).tolist()), link)
    return OutputTransform((math.log(base.item()) if link == "exp" else base.item(),), link)


def _build_columns(
    document: JsonObject, names: list[str], gbtree: JsonObject, distinct_values: ValuesByColumn
) -> list[ImportedColumn]:
    codes: dict[int, set[int]] = {}
    for tree in gbtree["trees"]:
        for node, right_codes in _read_category_splits(tree).items():
            codes.setdefault(tree["split_indices"][node], set()).update(right_codes)
    encodings = gbtree.get("cats", {}).get("enc") or [{"values": []}] * len(names)
    feature_types = document["learner"].get("feature_types") or ["float"] * len(names)

    columns = []
    for index, (name, feature_type, encoding) in enumerate(zip(names, feature_types, encodings, strict=True)):
        if _get_stored_categories(encoding):
            if "offsets" in encoding:
                dtype = None
                categories = _decode_category_names(name, encoding, distinct_values)
            else:
                dtype = np.dtype(_INTEGER_DTYPES.get(encoding.get("type"), np.int64))
                categories = np.array(encoding["values"]).astype(dtype).tolist()
            column = conversion.build_category_column(name, categories, is_pandas_category=True, allows_unseen=False)
            columns.append(replace(column, dtype=dtype))
        elif index in codes and document["learner"].get("feature_names"):
            values = distinct_values.get(name, conversion.DistinctValues())
            columns.append(_infer_category_column(name, list(codes[index]), values))
        elif index in codes or feature_type == "c":
            columns.append(conversion.build_coded_column(name, list(codes.get(index, ()))))
        else:
            columns.append(conversion.build_numeric_column(name, is_boolean=feature_type == "i"))
    return columns


def _infer_category_column(name: str, codes: list[int], values: conversion.DistinctValues) -> ImportedColumn:
    """Infer the categories from `values`. Before version 3.1, XGBoost stored only the codes of the input frame."""
    if values.is_categorical:
        return conversion.build_category_column(name, values.values, is_pandas_category=True, allows_unseen=False)
    if values.values and all(isinstance(value, int | float) for value in values.values):
        return conversion.build_coded_column(name, codes)
    raise DataError(
        f"This model has codes for the categories of {name!r}, but not their names, which XGBoost keeps from version "
        "3.1. Give the training rows with --data, as a DataFrame or Parquet file with the same column types."
    )


def _decode_category_names(column: str, encoding: JsonObject, distinct_values: ValuesByColumn) -> list[str]:
    content = bytes(value % 256 for value in _get_stored_categories(encoding))
    offsets = encoding["offsets"]
    if content.isascii() or "utf8_bytes" in encoding:
        return [content[start:stop].decode() for start, stop in pairwise(offsets)]
    # With pandas input, earlier versions may count offsets in characters but slice bytes, which truncates the names.
    values = distinct_values.get(column, conversion.DistinctValues()).values
    observed = [value for value in values if isinstance(value, str) and value]
    for names in (observed, sorted(observed)):
        encoded = [name.encode() for name in names]
        candidate_offsets = [[0, *accumulate(map(len, texts))] for texts in (names, encoded)]
        if offsets in candidate_offsets and b"".join(encoded).startswith(content):
            return names
    raise DataError(
        f"XGBoost truncates category names that are not ASCII, and column {column!r} has some. "
        "Give rows that hold all of its categories with --data."
    )


def _read_category_splits(tree: JsonObject) -> dict[int, list[int]]:
    """Return the category codes that go right, by node."""
    arrays = (tree.get(f"categories_{suffix}", []) for suffix in ("nodes", "segments", "sizes"))
    return {node: tree["categories"][start : start + size] for node, start, size in zip(*arrays, strict=True)}


def _read_tree(
    tree: JsonObject, weight: float, first_score: int, columns: list[ImportedColumn], missing_codes: list[float]
) -> BinaryTree:
    left = np.array(tree["left_children"])
    feature = np.array(tree["split_indices"])
    missing_left = np.array(tree["default_left"], bool)
    categories_left = {}
    for node, right_codes in _read_category_splits(tree).items():
        if left[node] >= 0:  # Pruning leaves the list of a split that it removes.
            codes = np.array(columns[feature[node]].codes)
            is_missing = codes == missing_codes[feature[node]]
            categories_left[node] = np.where(is_missing, missing_left[node], ~np.isin(codes, right_codes))
    conditions = tree["split_conditions"]  # The threshold of a split, or the value of a leaf.
    return BinaryTree(
        left=left,
        right=np.array(tree["right_children"]),
        feature=feature,
        threshold=conversion.widen_float32_thresholds(_compute_previous_float32(conditions)),  # XGBoost uses <.
        missing_left=missing_left,
        value=weight * _round_to_float32(conditions)[:, None],
        cover=_round_to_float32(tree["sum_hessian"]),
        gain=_round_to_float32(tree["loss_changes"]),
        first_score=first_score,
        categories_left=categories_left,
        unseen_left=np.ones(len(left), bool),
    )
