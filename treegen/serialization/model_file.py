"""The model file: versioned JSON with one line per node. Loading validates everything and executes nothing."""

import hashlib
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field

from treegen import limits
from treegen.errors import CorruptModelError, FileError, UnsupportedModelError
from treegen.model.ensemble import Ensemble, ModelKind
from treegen.model.metadata import ModelMetadata
from treegen.model.monotone import has_order
from treegen.model.output_transform import Calibration, OutputTransform
from treegen.model.schema import ColumnFormat, Feature, FeatureKind, Label, Schema
from treegen.model.settings import ModelSettings
from treegen.model.slope import Slope
from treegen.model.tree import Tree
from treegen.serialization import migrations
from treegen.serialization import nodes as node_codec
from treegen.serialization.integrity import ModelIntegrityError, require_valid
from treegen.serialization.nodes import NonNegativeInt32, StoredNode
from treegen.utils.logging import log_warning
from treegen.utils.output import StrPath

FORMAT_NAME = "treegen-model"
FORMAT_VERSION = 3


class _ModelFileHeader(Struct):
    format: str
    version: int


class _StoredFeature(Struct, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    kind: FeatureKind
    levels: tuple[str | float, ...] = ()
    spellings: dict[str, str] = {}
    numbered: bool = False
    notation: ColumnFormat | None = None
    ordered: bool = False
    has_gaps: bool = True
    indicator: bool = False
    special: tuple[float, ...] = ()


class _StoredTree(Struct, omit_defaults=True, forbid_unknown_fields=True):
    nodes: NonNegativeInt32  # This tree's number of entries in the file's `nodes`. Child indices are per tree.
    first_score: NonNegativeInt32 = 0
    follows_majority: bool = False
    slope: Slope | None = None


class _ModelFile(_ModelFileHeader, forbid_unknown_fields=True, kw_only=True):
    kind: ModelKind = "tree"
    target: str
    classes: tuple[Label, ...]
    event: NonNegativeInt32 | None = None
    target_notation: ColumnFormat = field(default_factory=ColumnFormat)
    markers: tuple[str, ...]
    text_markers: tuple[str, ...]
    combine: OutputTransform | None = None  # None for a standalone tree.
    settings: ModelSettings = field(default_factory=ModelSettings)
    fingerprint: str = ""
    seal: str = ""  # A checksum that ties the fingerprint, and so the statistics, to the content.
    training: dict[str, Any]
    features: list[_StoredFeature]
    trees: list[_StoredTree] | None = None
    nodes: list[StoredNode]
    model: _ModelFile | None = None  # The inner model of a policy, whose features the policy shares.


def dumps(model: Ensemble) -> bytes:
    schema = model.schema
    file = _ModelFile(
        FORMAT_NAME,
        FORMAT_VERSION,
        kind=model.kind,
        target=schema.target,
        classes=schema.classes,
        event=schema.event,
        target_notation=schema.target_format,
        markers=schema.markers,
        text_markers=schema.text_markers,
        combine=None if model.is_standalone else model.transform,
        settings=model.settings,
        fingerprint=model.fingerprint,
        seal=_compute_checksum(model, model.fingerprint, FORMAT_VERSION),
        training=msgspec.to_builtins(model.metadata),
        features=[] if model.inner else [_serialize_feature(feature) for feature in schema.features],
        trees=[_StoredTree(tree.n_nodes, tree.first_score, tree.follows_majority, tree.slope) for tree in model.trees],
        nodes=[n for tree in model.trees for n in node_codec.serialize_tree(tree, is_standalone=model.is_standalone)],
    )
    encode = msgspec.json.Encoder().encode
    lines = []
    for key, value in msgspec.structs.asdict(file).items():
        if key in ("features", "nodes") and value:
            lines.append(b"  %b: [\n    %b\n  ]" % (encode(key), b",\n    ".join(map(encode, value))))
        elif value not in (None, ColumnFormat(), ModelSettings()):
            lines.append(b"  %b: %b" % (encode(key), encode(value)))
    if model.inner:
        lines.append(b'  "model": ' + dumps(model.inner).rstrip().replace(b"\n", b"\n  "))
    return b"{\n%b\n}\n" % b",\n".join(lines)


def _serialize_feature(feature: Feature) -> _StoredFeature:
    column_format = None if feature.column_format == ColumnFormat() else feature.column_format
    return _StoredFeature(
        feature.name,
        feature.kind,
        feature.categories,
        dict(feature.aliases),
        feature.has_integer_name,
        column_format,
        feature.ordered,
        feature.has_missing,
        feature.is_indicator,
        feature.special_values,
    )


def _compute_checksum(model: Ensemble, fingerprint: str, version: int) -> str:
    content_hash = model.prediction_hash if version == 2 else model.content_fingerprint
    keys = ("decimal", "percent", "unit", "date_order")  # Saved checksums cover these, whatever the Python names are.
    formats = [dict(zip(keys, feature.column_format.to_tuple(), strict=True)) for feature in model.inputs]
    return hashlib.sha256(msgspec.json.encode([fingerprint, content_hash, formats])).hexdigest()[:16]


def load(path: StrPath) -> Ensemble:
    return loads(read_model_bytes(path), str(path))


def read_model_bytes(path: StrPath) -> bytes:
    try:
        size = os.stat(path).st_size
        limits.check_limit(size, limits.MAX_MODEL_BYTES, f"Bytes in {path}", "Train with --max-leaves.")
        return Path(path).read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None


def detect_library(content: bytes) -> str | None:
    """Return the name of the library that wrote `content`, if `treegen import` supports it."""
    if re.match(rb"tree\r?\n(version|num_class)=", content):
        return "LightGBM"
    if re.match(rb'\s*\{(\s*"|L\x00{7}\x07)learner', content):
        return "XGBoost"
    if content.startswith(b"CBM1") or re.match(rb'\s*\{\s*"(ctr_data|features_info|model_info)"', content):
        return "CatBoost"
    return None


def loads(content: bytes, name: str) -> Ensemble:
    content = content.removeprefix(b"\xef\xbb\xbf")  # Windows editors add this byte order mark.
    if library := detect_library(content):
        raise UnsupportedModelError(f"{name} is a model of {library}. Convert it with `treegen import FILE -o MODEL`.")
    try:
        header = msgspec.json.decode(content, type=_ModelFileHeader)
        require_valid(header.format == FORMAT_NAME, f"its format is {header.format!r}")
        if header.version <= FORMAT_VERSION:
            require_valid(header.version >= 1, f"its version is {header.version}")
            return _deserialize_model(msgspec.json.decode(content, type=_ModelFile), name)
    except (msgspec.MsgspecError, UnicodeError, RecursionError, ModelIntegrityError) as error:
        raise CorruptModelError(f"{name} is damaged, or is not a treegen model: {error}.") from None
    raise UnsupportedModelError(
        f"{name} has model format {header.version}, which needs a newer treegen (this reads {FORMAT_VERSION})."
    )


def _deserialize_model(file: _ModelFile, name: str) -> Ensemble:
    schema = _deserialize_schema(file)
    require_valid((file.kind == "policy") == (file.model is not None), "only kind 'policy' has `model`, and it must")
    inner = None
    if file.model:
        require_valid(file.model.kind != "policy" and file.model.version == file.version, "`model` is invalid")
        inner = _deserialize_model(file.model, name)
        schema = replace(inner.schema, target=schema.target, classes=schema.classes, event=schema.event)
    metadata = msgspec.convert(file.training, ModelMetadata, str_keys=True)
    if file.version == 1:
        model = migrations.migrate_v1_model(schema, file.nodes, metadata, file.training.get("conventions", {}))
        return migrations.add_settings(model, file.training, file.version)

    entries = file.trees or []
    n_nodes = sum(entry.nodes for entry in entries)
    require_valid(n_nodes == len(file.nodes), f"`trees` declares {n_nodes} nodes, but `nodes` has {len(file.nodes)}")
    trees: list[Tree] = []
    start = 0
    for entry in entries:
        nodes = file.nodes[start : start + entry.nodes]
        tree: Tree
        if file.kind in ("rule list", "policy"):
            tree = node_codec.deserialize_rule_list(nodes, schema, inner.schema if inner else None)
        else:
            tree = node_codec.deserialize_tree(nodes, schema, is_standalone=file.kind == "tree")
        require_valid(file.kind == "scorecard" or not entry.slope, "only a scorecard has slopes")
        trees.append(
            replace(tree, first_score=entry.first_score, follows_majority=entry.follows_majority, slope=entry.slope)
        )
        start += entry.nodes
    if file.kind in ("tree", "rule list", "policy"):
        is_standalone = len(trees) == 1 and not trees[0].first_score and file.combine is None
        require_valid(is_standalone, f"kind {file.kind!r} requires exactly 1 tree, with no `first_score` or `combine`")
        model = replace(Ensemble.from_tree(trees[0], metadata), kind=file.kind, inner=inner)
    elif file.combine is None:
        raise ModelIntegrityError(f"kind {file.kind!r} requires `combine`")
    else:
        model = Ensemble(schema, tuple(trees), file.combine, file.kind, metadata)
        check_ensemble(model)
    _check_rule_numbers(model)

    model = replace(model, settings=file.settings)
    _check_settings(model)

    is_unchanged = file.seal == _compute_checksum(model, file.fingerprint, file.version)
    if file.version == 2:
        model = migrations.add_settings(model, file.training, file.version)
    if not is_unchanged:
        log_warning(f"{name} was changed after it was saved, so its scores, support and checks no longer apply.")
        return model.drop_statistics()
    is_current = file.fingerprint == model.content_fingerprint
    return model if is_current else replace(model, legacy_fingerprint=file.fingerprint)


def _check_settings(model: Ensemble) -> None:
    settings = model.settings
    schema = model.schema
    inputs = {feature.name: feature for feature in model.inputs}
    for name in settings.monotone:
        require_valid(name not in inputs or has_order(inputs[name]), f"settings.monotone has unordered input {name!r}")
    unknown = [name for names in settings.reasons.values() for name in names if name not in inputs]
    require_valid(not unknown, f"settings.reasons has unknown inputs {unknown}")
    require_valid(all(settings.reason_texts.values()), "settings.reason_texts has an empty text")
    if isinstance(weights := settings.class_weights, tuple):
        n_classes = len(schema.classes)
        require_valid(len(weights) == n_classes, f"settings.class_weights has length {len(weights)}, not {n_classes}")
    if settings.clip_bounds:
        low, high = settings.clip_bounds
        message = f"settings.clip_bounds requires regression and low < high; got {low}, {high}"
        require_valid(schema.is_regression and low < high, message)
    require_valid(settings.cutoff is None or schema.event is not None, "settings.cutoff requires an event")


def check_ensemble(model: Ensemble) -> None:
    transform = model.transform
    n_classes = len(model.schema.classes)
    links: dict[str, bool] = {
        "identity": model.n_scores == (n_classes or 1),
        "exp": (n_classes, model.n_scores) == (0, 1),
        "logistic": (n_classes, model.n_scores) == (2, 1) and transform.cutoff is not None,
        "softmax": model.n_scores == n_classes > 1,
    }
    message = f"link {transform.link!r} is invalid for n_classes={n_classes}, n_scores={model.n_scores}"
    require_valid(links[transform.link], message)
    require_valid(1e-300 < transform.scale < math.inf, f"scale {transform.scale} is out of range")
    require_valid(not transform.offset or transform.link == "logistic", "an offset needs the logistic link")
    is_plain_sum = transform.link == "identity" and model.schema.is_regression
    require_valid(
        not transform.non_negative or is_plain_sum, "`non_negative` needs a regression with the identity link"
    )
    require_valid(not transform.minus_one or transform.link == "exp", "`minus_one` needs the exp link")
    if calibration := transform.calibration:
        _check_calibration(calibration, transform)
    if transform.cutoff is not None:
        positive = transform.cutoff.positive
        message = f"cutoff requires 2 classes and positive 0 or 1; got n_classes={n_classes}, positive={positive}"
        require_valid(n_classes == 2 and positive in (0, 1), message)
    for index, tree in enumerate(model.trees):
        stop = tree.first_score + tree.value.shape[1]
        require_valid(stop <= model.n_scores, f"tree {index} needs {stop} scores, but n_scores={model.n_scores}")
    max_score = model.max_abs_score
    require_valid(max_score < (2**53 if model.has_points else 1e300), f"scores up to {max_score:g} are too large")
    if model.has_points:
        for index, tree in enumerate(model.trees):
            is_rule = len(tree.rule_leaves) == 1 and tree.value.shape[1] == model.n_scores
            require_valid(is_rule, f"tree {index} must have exactly 1 rule, with points for each score")
            others = [leaf for leaf in tree.traversal.leaves if not tree.rule_numbers[leaf]]
            require_valid(not tree.value[others].any(), f"tree {index} has points outside its rule")
            if tree.slope:
                _check_slope(tree, tree.slope)
            expected = np.outer(tree.rule.multipliers[tree.rule.leaves], tree.rule.value)
            require_valid(
                (tree.value[tree.rule.leaves] == expected).all(), f"the points of tree {index} are inconsistent"
            )
            require_valid(not tree.slope or model.has_integer_scores, "a slope needs points that are all integers")


def _check_calibration(calibration: Calibration, transform: OutputTransform) -> None:
    is_binary = transform.link == "logistic" and transform.cutoff is not None and transform.cutoff.positive == 1
    require_valid(is_binary, "a calibration needs the logistic link, with scores for class 1")
    knots = calibration.knots
    outputs = calibration.outputs
    is_monotone = len(knots) == len(outputs) > 0 and (np.diff(knots) > 0).all() and (np.diff(outputs) >= 0).all()
    is_valid = is_monotone and (calibration.gives_log_odds or 0 <= outputs[0] <= outputs[-1] <= 1)
    require_valid(is_valid, "a calibration needs ascending knots, each with a probability")


def _check_slope(tree: Tree, slope: Slope) -> None:
    """Check that each leaf of the rule lies within one step."""
    is_numeric = any(feature.name == slope.feature_name and feature.kind == "number" for feature in tree.inputs)
    require_valid(is_numeric and slope.find_error() is None, f"the slope on {slope.feature_name!r} is invalid")
    low, high, missing = np.array(tree.rule.list_slope_intervals()).T
    is_one_step = slope.count_steps(np.nextafter(low, np.inf)) == slope.count_steps(high)
    is_valid = (is_one_step & (low >= slope.low)).all() and not missing.any() and tree.rule.multipliers.any()
    require_valid(is_valid, f"the slope on {slope.feature_name!r} does not match its tree")


def _check_rule_numbers(model: Ensemble) -> None:
    if model.has_points:
        numbers = {tree.rule.number for tree in model.trees}
        require_valid(len(numbers) == len(model.trees), "a rule number is used twice")
        return
    for tree in model.trees:
        leaves = np.flatnonzero(tree.is_leaf).tolist()
        require_valid(all(tree.rule_numbers[leaf] for leaf in leaves), "a leaf has no rule number")
        if len(tree.rule_leaves) < len(leaves):
            require_valid(model.is_standalone, "a rule number is used twice")
            outputs = {(tree.rule_numbers[leaf], tree.predictions[leaf], *tree.value[leaf].tolist()) for leaf in leaves}
            require_valid(len(outputs) == len(tree.rule_leaves), "a rule number is used twice")


def _deserialize_feature(stored: _StoredFeature) -> Feature:
    return Feature(
        stored.name,
        stored.kind,
        stored.levels,
        stored.spellings,
        stored.numbered,
        stored.notation or ColumnFormat(),
        stored.ordered,
        stored.has_gaps,
        stored.indicator,
        tuple(sorted(set(stored.special))),
    )


def _deserialize_schema(file: _ModelFile) -> Schema:
    features = tuple(map(_deserialize_feature, file.features))
    require_valid(len({f.name for f in features}) == len(features), "a feature is listed twice")
    require_valid(len(set(file.classes)) == len(file.classes), "a class is listed twice")
    require_valid(len({type(label) for label in file.classes}) <= 1, "the classes are of mixed types")
    require_valid(file.event is None or file.event < len(file.classes), f"event {file.event} is not a class index")
    for feature in features:
        _check_feature(feature, file.text_markers)
    return Schema(
        features, file.target, file.classes, file.text_markers, file.markers, file.target_notation, file.event
    )


def _check_feature(feature: Feature, text_markers: tuple[str, ...]) -> None:
    categories = set(feature.categories)
    require_valid(
        len(categories) == len(feature.categories)
        and all(isinstance(category, str if feature.kind == "category" else float) for category in categories)
        and (feature.is_categorical or not categories)
        and (feature.kind != "boolean" or categories <= {0, 1})
        and categories.issuperset(feature.aliases.values())
        and categories.isdisjoint(feature.aliases)
        and feature.category_codes.keys().isdisjoint(["", *text_markers]),
        f"the categories of {feature.name!r} are inconsistent",
    )
    if feature.has_integer_name:
        require_valid(re.fullmatch("-?[0-9]{1,18}", feature.name), f"{feature.name!r} is not a column number")
