"""The summaries that `build`, `train` and `verify` print."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from treegen.analysis.plot.render import find_max_depth
from treegen.analysis.tables import truncate_lists
from treegen.analysis.text import format_model_lines, list_footnotes
from treegen.api.model import Model
from treegen.errors import format_plural
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import escape_unprintable, format_value
from treegen.model.metadata import CheckResult, ValidationScore
from treegen.model.schema import Feature

_MAX_NAMES = 15
_MAX_LINES = 80
_KIND_TITLES = {"category": "Categories", "numeric-category": "Codes"}


def _join_truncated(names: Sequence[str]) -> str:
    suffix = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + suffix


def _format_feature_name(feature: Feature) -> str:
    name = format_value(feature.name)
    return f"{name} ({len(feature.categories):,})" if feature.categories and feature.kind != "boolean" else name


def format_model_summary(model: Model) -> Iterator[str]:
    schema = model.ensemble.schema
    metadata = model.ensemble.metadata
    target = f"Target      {format_value(schema.target)}: {'classification' if schema.classes else 'regression'}"
    if schema.classes:
        labels = _join_truncated(list(map(format_value, schema.classes)))
        target += f", {format_plural(len(schema.classes), 'class', 'classes')}: {labels}"
    yield target
    if model.event is not None:
        yield f"Event       {format_value(model.event)}"
    if metadata.rows:
        yield f"Rows        {metadata.rows:,}"
    for kind in dict.fromkeys(feature.kind for feature in schema.features):
        names = [_format_feature_name(feature) for feature in schema.features if feature.kind == kind]
        yield f"{_KIND_TITLES.get(kind, kind.title() + 's'):<12}{_join_truncated(names)}"
    yield ""
    if model.kind != "ensemble":
        yield from _format_rule_preview(model.ensemble)
        yield ""
    yield f"{model.kind.capitalize():<12}{_format_model_size(model)}: {metadata.method}"
    if metadata.score:
        yield from _format_score_lines(metadata.score)
    if metadata.precision:
        yield ""
        yield "On held-out rows, with the precision and recall of all the rules down to each:"
        yield f"{'rule':>6}{'hits':>10}{'precision':>11}{'recall':>9}"
        for entry in metadata.precision:
            yield f"{entry.rule:>6}{entry.hits:>10,}{entry.precision:>11.1%}{entry.recall:>9.1%}"


def _format_rule_preview(model: Ensemble) -> Iterator[str]:
    depth = find_max_depth(model.tree, _MAX_LINES) if model.is_tree else None
    lines = list(islice(format_model_lines(model, depth), _MAX_LINES + 1))
    preview = [truncate_lists(line) for line in lines[:_MAX_LINES]]
    yield from preview
    if preview != lines or (depth is not None and depth < model.tree.depth):
        yield "`treegen rules --format tree` prints it all."
    yield from list_footnotes(model)


def _format_model_size(model: Model) -> str:
    if model.kind not in ("tree", "ensemble"):
        return format_plural(model.n_rules, "rule")
    leaves = f"{format_plural(model.n_leaves, 'leaf', 'leaves')}, depth {model.depth}"
    return leaves if model.kind == "tree" else f"{format_plural(model.n_trees, 'tree')}, {leaves}"


def _format_score_lines(score: ValidationScore) -> Iterator[str]:
    line = f"Score       {'R²' if score.metric == 'r2' else score.metric} {score.value:.3f} ({score.method})"
    yield line if score.baseline is None else f"{line}; always guessing the commonest class gives {score.baseline:.3f}"
    if score.auc is not None:
        yield f"            AUC {score.auc:.3f}; ranking at random gives 0.500"


def format_check_summary(model: Model, checks: Sequence[CheckResult]) -> Iterator[str]:
    for check in checks:
        status = check.status.capitalize() if check.status != "failed" else "FAILED"
        line = f"{status:<12}{escape_unprintable(check.name)}"
        if check.sha256 and check.status != "not run":
            line += f" (sha256 {check.sha256[:12]})"
        if check.engine:
            line += f" on {check.engine}"
        if check.rows or check.probes:
            counts = [format_plural(n, noun) for n, noun in ((check.rows, "row"), (check.probes, "probe")) if n]
            line += f": {check.differing:,} differing of {' and '.join(counts)}"
        if check.leaves_reached and model.ensemble.rule_list:
            line += f", {check.leaves_reached:,} of {format_plural(model.n_leaves, 'rule')} reached"
        elif check.leaves_reached and model.kind != "scorecard":
            line += f", {check.leaves_reached:,} of {format_plural(model.n_leaves, 'leaf', 'leaves')} "
            if check.leaves_reached == model.n_leaves or model.kind != "tree":
                line += "reached"
            else:
                line += "told apart (neighbours with one answer count once)"
        yield line
        yield from (f"  {escape_unprintable(detail)}" for detail in check.details)


def build_json_summary(model: Model) -> dict[str, Any]:
    identity = {"kind": model.kind, "target": model.target, "task": model.task}
    schema = {"classes": model.classes, "event": model.event, "features": model.features}
    size = {"leaves": model.n_leaves, "rules": model.n_rules, "depth": model.depth, "fingerprint": model.fingerprint}
    return identity | schema | size | msgspec.to_builtins(model.ensemble.metadata)
