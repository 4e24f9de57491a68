"""The model representation: an additive ensemble of trees.

A row's scores are the base scores plus the value of its leaf in each tree, added in order. A decision tree is an
ensemble of one tree. A scorecard has one tree per rule, in which one leaf holds the points.
A rule list is one `RuleList`. A decision policy is a rule list that can also test the score of an `inner` model.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np

from treegen.model.formulas import describe_formula
from treegen.model.metadata import ModelMetadata
from treegen.model.output_transform import OutputTransform
from treegen.model.rule_list import RuleList
from treegen.model.schema import Feature, Label, Schema
from treegen.model.settings import ModelSettings
from treegen.model.structure import Array
from treegen.model.tree import Tree

ModelKind = Literal["tree", "rule list", "scorecard", "ensemble", "policy"]


@dataclass(frozen=True, eq=False)
class Ensemble:
    schema: Schema
    trees: tuple[Tree, ...]
    transform: OutputTransform
    kind: ModelKind = "ensemble"
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    # The fingerprint from an earlier format or tree layout with the same outputs. Deployed files contain it.
    legacy_fingerprint: str | None = None
    settings: ModelSettings = field(default_factory=ModelSettings)
    # The model that a policy decides on. It has the same features and missing-value markers, and its own target.
    inner: Ensemble | None = None

    @staticmethod
    def from_tree(tree: Tree, metadata: ModelMetadata | None = None) -> Ensemble:
        transform = OutputTransform((0.0,) * tree.value.shape[1])
        kind: ModelKind = "rule list" if isinstance(tree, RuleList) else "tree"
        return Ensemble(tree.schema, (tree,), transform, kind, metadata or ModelMetadata())

    @property
    def is_tree(self) -> bool:
        return self.kind == "tree"

    @property
    def is_standalone(self) -> bool:
        """Whether one leaf of `tree` gives a row's prediction, as in a tree, a rule list or a policy."""
        return self.kind in ("tree", "rule list", "policy")

    @property
    def rule_list(self) -> RuleList | None:
        """The rules of a rule list or a policy."""
        tree = self.trees[0] if self.is_standalone else None
        return tree if isinstance(tree, RuleList) else None

    @property
    def scorer(self) -> Ensemble:
        """The model that gives the scores and probabilities: a policy's inner model, or else this one."""
        return self.inner or self

    @property
    def event_score_index(self) -> int:
        """The index of the score that a policy tests: the event's, or else the only one."""
        return (self.schema.event or 0) if self.n_scores > 1 else 0

    @property
    def has_points(self) -> bool:
        """Whether each tree is one rule with its points."""
        return self.kind == "scorecard"

    @cached_property
    def has_integer_scores(self) -> bool:
        """Whether this is a scorecard with integer points. Those of an imported one are not."""
        values = [np.array(self.transform.base), *(tree.value for tree in self.trees)] if self.has_points else []
        return self.has_points and not any((value % 1).any() for value in values)

    @property
    def tree(self) -> Tree:
        assert self.is_standalone
        return self.trees[0]

    @property
    def n_scores(self) -> int:
        return len(self.transform.base)

    @property
    def n_leaves(self) -> int:
        return sum(tree.n_leaves for tree in self.trees)

    @property
    def n_rules(self) -> int:
        if self.is_standalone:
            return len(self.tree.rule_leaves)
        return len(self.trees) - len(self.settings.average_rules) if self.has_points else self.n_leaves

    @cached_property
    def input_indices(self) -> list[int]:
        """The sorted indices of the features that any split or rule tests."""
        trees = (*self.trees, *self.inner.trees) if self.inner else self.trees
        return sorted({index for tree in trees for index in tree.input_indices})

    @property
    def inputs(self) -> list[Feature]:
        return [self.schema.features[index] for index in self.input_indices]

    @property
    def has_constant_label(self) -> bool:
        """Whether this is a tree or a rule list whose several rules all predict the same class."""
        if self.inner or not self.is_standalone or self.tree.class_indices is None or self.tree.n_leaves == 1:
            return False
        return len(np.unique(self.tree.class_indices[self.tree.is_leaf])) == 1

    @cached_property
    def max_abs_score(self) -> float:
        """An upper bound on the absolute value of any row's score."""
        bounds = np.abs(self.transform.base)
        for tree in self.trees:
            bounds[tree.first_score : tree.first_score + tree.value.shape[1]] += np.abs(tree.value).max(axis=0)
        return float(bounds.max())

    def compute_score_bounds(self) -> tuple[float, float]:
        """Return bounds on the score that a policy tests. They are not tight, since the trees are dependent."""
        index = self.event_score_index
        low = high = self.transform.base[index]
        for tree in self.trees:
            if 0 <= index - tree.first_score < tree.value.shape[1]:
                values = tree.value[tree.is_leaf, index - tree.first_score]
                low += float(values.min())
                high += float(values.max())
        return low, high

    def with_schema(self, schema: Schema) -> Ensemble:
        return replace(self, schema=schema, trees=tuple(replace(tree, schema=schema) for tree in self.trees))

    def with_metadata(self, **changes: Any) -> Ensemble:
        return replace(self, metadata=msgspec.structs.replace(self.metadata, **changes))

    def with_settings(self, **changes: Any) -> Ensemble:
        return replace(self, settings=msgspec.structs.replace(self.settings, **changes))

    def drop_statistics(self) -> Ensemble:
        """Return the model marked as edited, without the statistics and checks that the edit invalidated."""
        trees = tuple(replace(tree, statistics=None, follows_majority=False) for tree in self.trees)
        if self.inner and self.rule_list:
            trees = (replace(self.rule_list, statistics=None, target_counts=None),)
        model = replace(self, trees=trees, legacy_fingerprint=None).with_metadata(precision=(), bins={})
        return model.with_metadata(
            rows=0, sketch="", sizes=(), measure="", score=None, checks=(), notes=(), population=None, edited=True
        )

    def encode_record(self, record: Mapping[Any, Any]) -> dict[int, float]:
        """Return the encoded inputs of `record` by feature index."""
        features = self.schema.features
        encoded = {}
        for index in self.input_indices:
            feature = features[index]
            value = record.get(feature.name)
            is_encoded = type(value) is float and feature.kind == "number"  # Fast path: a float needs no parsing.
            encoded[index] = value if is_encoded else self.schema.encode_feature(feature, record)
        return encoded  # type: ignore[return-value]

    def sum_leaf_values(self, leaves: Sequence[Array | list[int]]) -> Array:
        """Return float64 (n_rows, n_scores) scores. `leaves` holds an (n_rows,) array of node indices per tree."""
        scores = np.tile(self.transform.base, (len(leaves[0]) if leaves else 1, 1))
        for tree, leaf_indices in zip(self.trees, leaves, strict=True):
            scores[:, tree.first_score : tree.first_score + tree.value.shape[1]] += tree.value[leaf_indices]
        return scores

    def predict_from_scores(self, scores: Array) -> Array:
        """Return each row's class index or predicted number."""
        if self.schema.is_regression:
            return self.transform.apply_link(scores)[:, 0]
        return self.transform.predict_class_indices(scores)

    def decode_labels(self, encoded_labels: Array) -> Array:
        """Map class indices to the target's labels. Regression predictions are returned unchanged."""
        classes: tuple[Label, ...] = self.schema.classes
        if not classes:
            return encoded_labels
        return np.array(classes, object if isinstance(classes[0], str) else None).take(encoded_labels)

    @property
    def fingerprint(self) -> str:
        return self.legacy_fingerprint or self.content_fingerprint

    @cached_property
    def content_fingerprint(self) -> str:
        """A hash of `prediction_hash` and of what else determines reasons: event, stored reasons and split values."""
        description = ascii((self.prediction_hash, self.schema.event, sorted(self.settings.reasons.items())))
        if self.settings.reason_texts:
            description += ascii(sorted(self.settings.reason_texts.items()))
        if slopes := [tuple(tree.slope) for tree in self.trees if tree.slope]:
            description += ascii(slopes)
        if self.settings.feature_reasons:
            description += ascii(sorted(self.settings.feature_reasons.items()))
        if self.inner:
            description += self.inner.fingerprint
        has_split_values = not (self.has_points or self.inner)
        split_values = [tree.value[~tree.is_leaf].ravel() for tree in self.trees if has_split_values]
        return hashlib.sha256(description.encode() + pack_float64([], *split_values)).hexdigest()[:12]

    @cached_property
    def prediction_hash(self) -> str:
        """A hash of all that determines a prediction: inputs, splits, leaves, rule numbers and output transform."""
        schema = self.schema
        transform = self.transform
        inputs = [(f.name, f.kind, f.categories, sorted(f.aliases.items())) for f in self.inputs]
        cutoff = transform.cutoff
        decision = cutoff and (cutoff.positive, float(cutoff.score), cutoff.inclusive)
        description = inputs, schema.markers, schema.text_markers, schema.classes, self.kind, transform.link, decision
        digest = hashlib.sha256(ascii(description).encode() + pack_float64(transform.base, [transform.scale]))
        if transform.offset:
            digest.update(pack_float64([transform.offset]))
        if transform.non_negative:
            digest.update(b"non-negative")
        if transform.minus_one or transform.calibration:
            digest.update(msgspec.json.encode([transform.minus_one, transform.calibration]))
        for tree in self.trees:
            class_indices = () if tree.class_indices is None else tree.class_indices[tree.is_leaf]
            outputs = [tree.first_score], tree.value[tree.is_leaf].ravel(), class_indices, tree.rule_numbers
            digest.update(pack_float64(*build_routing_arrays(tree, self.input_indices), *outputs))
        if self.rule_list:
            digest.update(ascii([describe_formula(schema, formula) for formula in self.rule_list.formulas]).encode())
        if self.inner:
            digest.update(ascii((self.inner.prediction_hash, self.inner.event_score_index)).encode())
        return digest.hexdigest()[:12]


def build_routing_arrays(tree: Tree, input_indices: list[int]) -> list[Array]:
    """Return the arrays that determine a row's leaf, with features numbered by their position in `input_indices`."""
    features = np.where(tree.is_leaf, 0, np.searchsorted(input_indices, tree.feature))
    category_arrays = [tree.n_categories, tree.category_codes, tree.category_branches]
    thresholds = np.where(np.isnan(tree.threshold), 0, tree.threshold)
    return [features, tree.n_children, tree.missing_branch, tree.unseen_branch, *category_arrays, thresholds]


def pack_float64(*arrays: Any) -> bytes:
    return np.concatenate(arrays).astype("<f8").tobytes()
