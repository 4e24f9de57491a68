"""Converts a CatBoost model. The library itself says which categories each categorical split selects."""

import json
import math
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import catboost
import numpy as np
import pandas as pd

from treegen.errors import OptionError, UnsupportedModelError, format_plural
from treegen.importers import conversion
from treegen.importers.conversion import BinaryTree, ImportedColumn, ImportedModel, ReferencePredictor, ValuesByColumn
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_cutoff, with_event
from treegen.model.output_transform import LinkFunction, OutputTransform, ScoreCutoff
from treegen.model.schema import UNSEEN
from treegen.model.structure import Array

_IDENTITY_LOSSES = ("RMSE", "MAE", "Quantile", "MAPE", "Huber", "Expectile", "Lq", "LogCosh")
_LINKS: dict[str, LinkFunction] = {
    "Logloss": "logistic",
    "CrossEntropy": "logistic",
    "MultiClass": "softmax",
    "Poisson": "exp",
    "Tweedie": "exp",
} | dict.fromkeys(_IDENTITY_LOSSES, "identity")  # type: ignore[assignment]
_PREDICTION_TYPES = {"logistic": "Probability", "softmax": "Probability", "exp": "Exponent"}
_HASH_MULTIPLIER = 0x4906BA494954CB65  # A statistics table's key is a category's hash times its square.
_EMPTY_KEY = 2**64 - 1
_UNSEEN_INTEGER = "-918273645546372819"

Document = dict[str, Any]  # The model in CatBoost's JSON format.


def load_user_file(path: str, *, is_json: bool) -> Any:
    """Load the file in a child process first, because CatBoost crashes on some damaged files."""
    script = "import sys, catboost; catboost.CatBoost().load_model(*sys.argv[1:])"
    command = [sys.executable, "-P", "-c", script, path, "json" if is_json else "cbm"]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        raise ValueError(f"CatBoost cannot load {path}")
    return _load_model(path, is_json=is_json)


def _load_model(path: str, *, is_json: bool) -> Any:
    try:
        return catboost.CatBoost().load_model(path, format="json" if is_json else "cbm")
    except catboost.CatBoostError as error:
        raise ValueError(str(error)) from error


def convert_model(model: Any, distinct_values: ValuesByColumn) -> tuple[ImportedModel, ReferencePredictor]:
    if not model.is_fitted():
        raise OptionError(f"The {type(model).__name__} is not fitted.")
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise UnsupportedModelError("Cannot import a CatBoost model with text_features or embedding_features.")
    columns = _build_columns(model, distinct_values)
    document = _export_document(model, columns)
    loss = document["model_info"].get("params", {}).get("loss_function", {}).get("type")
    if loss not in _LINKS:
        raise UnsupportedModelError(f"Cannot import a CatBoost model with loss_function={loss!r}.")
    link = _LINKS[loss]
    _check_categories(document, columns)
    scale, bias = document["scale_and_bias"]
    n_classes = {"logistic": 2, "softmax": len(bias)}.get(link, 0)
    schema = conversion.build_schema(columns, n_classes)
    if n_classes and len(model.classes_) == n_classes:
        schema = replace(schema, classes=tuple(np.asarray(model.classes_).tolist()))

    is_symmetric = "oblivious_trees" in document
    trees = (
        list(map(_list_symmetric_nodes, document["oblivious_trees"]))
        if is_symmetric
        else list(map(_list_nested_nodes, document["trees"]))
    )
    imported = ImportedModel(Ensemble(schema, (), OutputTransform(())), columns, has_feature_names=True)
    reader = _TreeReader(document, imported, trees, scale)
    converted = tuple(conversion.convert_tree(reader.read_tree(nodes), schema) for nodes in trees)
    transform = OutputTransform(tuple(map(float, bias)), link, cutoff=ScoreCutoff(1) if link == "logistic" else None)
    ensemble = Ensemble(schema, converted, transform).with_metadata(method=f"imported from CatBoost with {loss}")
    threshold = float(document["model_info"].get("binclass_probability_threshold", 0.5))
    if link == "logistic" and threshold != 0.5:
        ensemble = with_cutoff(with_event(ensemble, 1), math.nextafter(threshold, 1)).with_settings(cutoff=threshold)
        imported = replace(imported, has_fixed_event=True)

    def predict(table: Any) -> Array:
        try:
            return catboost.CatBoost.predict(model, table, prediction_type=_PREDICTION_TYPES.get(link, "RawFormulaVal"))
        except catboost.CatBoostError as error:
            raise ValueError(str(error)) from error

    reference = ReferencePredictor("CatBoost", predict, model.calc_leaf_indexes if is_symmetric else None)
    is_reweighted = bool(document["model_info"]["params"].get("data_processing_options", {}).get("class_weights"))
    return replace(imported, model=ensemble, is_reweighted=is_reweighted), reference


def _build_columns(model: Any, distinct_values: ValuesByColumn) -> list[ImportedColumn]:
    names = list(model.feature_names_)
    columns = [conversion.build_numeric_column(name) for name in names]
    by_position = list(distinct_values.values()) if len(distinct_values) == len(names) else None
    for index in model.get_cat_feature_indices():
        found = distinct_values.get(names[index], by_position and by_position[index])
        if not found or not found.values:
            raise OptionError(
                f"CatBoost keeps only hashes of the categories of {names[index]!r}. Give data that has them."
            )
        column = conversion.build_category_column(names[index], found.values, missing_value=None, allows_missing=False)
        if column.feature.kind == "numeric-category":  # CatBoost hashes an integer's digits, and refuses a float.
            labels = tuple(str(int(label)) for label in column.labels)
            column = replace(column, labels=labels, unseen_value=_UNSEEN_INTEGER)
        columns[index] = column
    return columns


def _build_category_rows(imported: ImportedModel) -> pd.DataFrame:
    """Return a table whose row n has the category with code n in every column, or else an unseen one."""
    n_rows = 1 + max(len(column.labels) for column in imported.columns)
    codes = np.arange(n_rows, dtype=float)
    encoded = {
        index: np.where(codes < len(column.labels), codes, 0 if column.feature.kind == "boolean" else UNSEEN)
        for index, column in enumerate(imported.columns)
        if column.labels
    }
    return imported.build_input_table(encoded, n_rows)


def _export_document(model: Any, columns: list[ImportedColumn]) -> Document:
    """Return the JSON form of `model`, with the hashes of the categories of `columns`."""
    pool = None
    if indices := model.get_cat_feature_indices():
        schema = conversion.build_schema(columns, 0)
        rows = _build_category_rows(ImportedModel(Ensemble(schema, (), OutputTransform(())), columns, True))
        pool = catboost.Pool(rows, cat_features=indices)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.json"
        model.save_model(str(path), format="json", pool=pool)
        return dict(json.loads(path.read_bytes()))


def _check_categories(document: Document, columns: list[ImportedColumn]) -> None:
    """Raise an error unless each split reads one column, and every category that the model knows has a name."""
    info = document["features_info"]
    hash_by_text = {item["value"]: item["hash"] for item in info.get("cat_features_hash", ())}
    features = info.get("categorical_features", ())
    keys: list[set[int]] = [{_compute_table_key(value) for value in feature.get("values", ())} for feature in features]
    for statistic in info.get("ctrs", ()):
        element, *others = statistic["elements"]
        if others or element["combination_element"] != "cat_feature_value":
            raise UnsupportedModelError(
                "Cannot import a CatBoost model with statistics on combinations of columns. Train it with "
                "max_ctr_complexity=1."
            )
        table = document["ctr_data"][statistic["identifier"]]
        keys[element["cat_feature_index"]].update(map(int, table["hash_map"][:: table["hash_stride"]]))
    for feature, model_keys in zip(features, keys, strict=True):
        column = columns[feature["flat_feature_index"]]
        named_keys = {_compute_table_key(hash_by_text[str(label)]) for label in column.labels}
        if unnamed := model_keys - named_keys - {_EMPTY_KEY}:
            count = format_plural(len(unnamed), "more category", "more categories")
            raise OptionError(
                f"The model knows {count} of {column.feature.name!r} than data has, and "
                "CatBoost keeps only their hashes. Give the training rows as data."
            )


def _compute_table_key(category_hash: int) -> int:
    signed_hash = (category_hash + 2**31) % 2**32 - 2**31
    return signed_hash * _HASH_MULTIPLIER**2 % 2**64


def _list_symmetric_nodes(tree: Document) -> list[Document]:
    """Return the nodes breadth-first. The last split is the root, which keeps the library's order of leaves."""
    nodes: list[Document] = []
    for depth, split in enumerate(reversed(tree["splits"] or [])):
        nodes += [{"split": split}] * 2**depth
    values = np.reshape(tree["leaf_values"], (len(nodes) + 1, -1)).tolist()
    return nodes + [
        {"value": value, "weight": weight} for value, weight in zip(values, tree["leaf_weights"], strict=True)
    ]


def _list_nested_nodes(root: Document) -> list[Document]:
    nodes = [root]
    for node in nodes:  # The list grows during iteration.
        nodes += [node["left"], node["right"]] if "split" in node else []
    return nodes


class _TreeReader:
    def __init__(self, document: Document, imported: ImportedModel, trees: list[list[Document]], scale: float) -> None:
        self._info = document["features_info"]
        self._scale = scale
        self._columns = imported.columns
        splits = {node["split"]["split_index"]: node["split"] for nodes in trees for node in nodes if "split" in node}
        category_splits = [split for split in splits.values() if split["split_type"] != "FloatFeature"]
        self._goes_left = _run_category_splits(document, imported, category_splits) if category_splits else {}
        # The categorical feature of each split index. Those of statistics follow the numeric and the one-hot splits.
        n_borders = sum(len(feature.get("borders") or ()) for feature in self._info.get("float_features", ()))
        features = self._info.get("categorical_features", ())
        owners = [index for index, feature in enumerate(features) for _ in feature.get("values", ())]
        owners += [
            item["elements"][0]["cat_feature_index"] for item in self._info.get("ctrs", ()) for _ in item["borders"]
        ]
        self._owner_by_split = {n_borders + i: features[owner]["flat_feature_index"] for i, owner in enumerate(owners)}

    def read_tree(self, nodes: list[Document]) -> BinaryTree:
        is_split = np.array(["split" in node for node in nodes])
        left = np.where(is_split, 2 * is_split.cumsum() - 1, -1)
        feature = np.zeros(len(nodes), np.int64)
        border = np.zeros(len(nodes))
        missing_left = np.ones(len(nodes), bool)
        categories_left = {}
        for index in np.flatnonzero(is_split).tolist():
            split = nodes[index]["split"]
            if split["split_type"] == "FloatFeature":
                source = self._info["float_features"][split["float_feature_index"]]
                feature[index] = source["flat_feature_index"]
                border[index] = split["border"]
                missing_left[index] = source["nan_value_treatment"] != "AsTrue"
            else:
                feature[index] = self._owner_by_split[split["split_index"]]
                goes_left = self._goes_left[split["split_index"]]
                categories_left[index] = goes_left[: len(self._columns[feature[index]].labels)]
                missing_left[index] = goes_left[-1]  # CatBoost refuses a missing category, so it goes as an unseen one.
        leaves = [node for node in nodes if "split" not in node]
        value = np.zeros((len(nodes), np.size(leaves[0]["value"])))
        value[~is_split] = self._scale * np.reshape([node["value"] for node in leaves], (len(leaves), -1))
        cover = [float(node.get("weight", 0)) for node in nodes]
        for index in reversed(np.flatnonzero(is_split).tolist()):
            cover[index] = cover[left[index]] + cover[left[index] + 1]
        return BinaryTree(
            left=left,
            right=left + 1,
            feature=feature,
            threshold=conversion.widen_float32_thresholds(border.astype(np.float32).astype(float)),
            missing_left=missing_left,
            value=value,
            cover=np.array(cover),
            leaf_id=(~is_split).cumsum() - 1,
            categories_left=categories_left,
        )


def _run_category_splits(document: Document, imported: ImportedModel, splits: list[Document]) -> dict[int, Array]:
    """Return, by split index, whether each row of `_build_category_rows` goes left. A model of stumps tells."""
    stumps = [{"splits": [split], "leaf_values": [0, 1], "leaf_weights": [1, 1]} for split in splits]
    probe = {key: value for key, value in document.items() if key != "trees"}
    probe |= {"oblivious_trees": stumps, "scale_and_bias": [1, [0]], "model_info": {}}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "stumps.json"
        path.write_text(json.dumps(probe), "utf-8")
        leaves = _load_model(str(path), is_json=True).calc_leaf_indexes(_build_category_rows(imported))
    return {split["split_index"]: column == 0 for split, column in zip(splits, leaves.T, strict=True)}
