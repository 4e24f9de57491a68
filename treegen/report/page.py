"""Assembling the report page."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treegen.analysis.plot import render
from treegen.analysis.plot.bar_layout import build_points_chart
from treegen.analysis.rules import build_rule_reports
from treegen.analysis.text import build_pruning_table, list_footnotes
from treegen.codegen.backend import get_template_loader
from treegen.model.captions import describe_model
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import escape_unprintable, format_count, format_percent, format_value
from treegen.report import quality, risks, rules, scores, summary
from treegen.report.components import ReportData, ReportTable
from treegen.report.form import build_form_data, render_leaf_index_script, render_scoring_script
from treegen.utils.gc import pause_gc

_CHECKSUM_LINE = "<!-- SHA-256 of the text above this line: {} -->\n"
_TITLES = {
    "tree": "Decision tree",
    "rule list": "Rule list",
    "policy": "Decision policy",
    "scorecard": "Scorecard",
    "ensemble": "Ensemble of trees",
}
# The maximum (width, height) of a plot, in pixels. In print it is scaled down to fit, and must stay legible.
_SCREEN_SIZE = (1500, 1500)
_PRINT_SIZE = (950, 1250)


@pause_gc()
def render_report(
    root: Ensemble, data: ReportData | None = None, templates: str | None = None, proofs: Sequence[Any] | None = None
) -> str:
    """Render the report of `root`. That of a policy is its inner model's, with the policy's rules first."""
    model = replace(root.scorer, legacy_fingerprint=root.fingerprint).with_metadata(checks=root.metadata.checks)
    schema = model.schema
    metadata = model.metadata
    reports = [] if model.kind == "ensemble" else build_rule_reports(model, data.node_counts if data else None)
    metric_sets = scores.collect_metric_sets(model, data)
    script = render_scoring_script(root, templates).source
    script_hash = hashlib.sha256(script.encode()).hexdigest()
    form_data = build_form_data(root) | (rules.build_rule_data(root, reports, data) if reports else {})
    context = {
        "model": model,
        "record": metadata,
        "sample": data,
        "printable": escape_unprintable,
        # Summary
        "title": f"{_TITLES[root.kind]} for {format_value(root.schema.target)}",
        "policy_summary": describe_model(root) if root.inner else None,
        "policy_tables": rules.build_policy_tables(root, data) if root.inner else {},
        "target": format_value(schema.target),
        "classes": _format_classes(model),
        "event": None if schema.event is None else format_value(schema.classes[schema.event]),
        "how_it_decides": summary.describe_model(model),
        "tiles": summary.build_metric_tiles(metric_sets),
        "verdict": summary.summarize_checks(metadata.checks),
        "warnings": list(summary.iter_warnings(model, metric_sets, data)),
        "proofs": None if proofs is None else list(proofs),
        # Quality
        "scores": metric_sets,
        "score_table": scores.build_metric_table(metric_sets),
        "detail": quality.build_quality_section(model, data),
        "groups": quality.build_group_section(model, data),
        "size_chart": quality.build_pruning_chart(metadata),
        "size_table": ReportTable(*build_pruning_table(metadata)),
        # Rules
        "rules": reports,
        "remarks": list_footnotes(model),
        "pictures": _render_plots(model, templates),
        "outcome_bars": rules.build_rule_bars(model, reports, data),
        "bins": rules.build_bin_table(model, data),
        "most_bars": rules.MAX_BARS,
        # Scoring form
        "script": script,
        "script_hash": script_hash,
        "script_is_verified": any(c.status == "verified" and c.sha256 == script_hash for c in metadata.checks),
        "leaf_finder": None if model.is_standalone and not root.inner else render_leaf_index_script(model, templates),
        "data": _encode_script_json(form_data),
        # Risks
        "importance": risks.build_importance_bars(model),
        "drift": risks.build_drift_section(data.drift_report) if data and data.drift_report else None,
        "columns": risks.build_feature_table(model),
        "options": {name.replace("_", " "): _format_option_value(value) for name, value in metadata.options.items()},
    }
    page = get_template_loader(templates).render_template("report/page.html.j2", context)
    return page + _CHECKSUM_LINE.format(hashlib.sha256(page.encode()).hexdigest())


def is_edited_report(text: str) -> bool:
    """Return whether `text` no longer matches the checksum on its last line. A report of 0.2.0 has no checksum."""
    page, separator, _ = text.rpartition(_CHECKSUM_LINE.partition("{")[0])
    return bool(separator) and text != page + _CHECKSUM_LINE.format(hashlib.sha256(page.encode()).hexdigest())


def _format_classes(model: Ensemble) -> list[str]:
    """Return each class label, with its training row count if that is known."""
    labels = map(format_value, model.schema.classes)
    counts = model.trees[0].counts if model.trees else None
    if counts is None or not counts[0].any() or model.schema.is_regression or model.kind == "ensemble":
        return list(labels)
    return [
        f"{label} ({format_count(count)} training rows, {format_percent(count / counts[0].sum())})"
        for label, count in zip(labels, counts[0].tolist(), strict=True)
    ]


def _render_plots(model: Ensemble, templates: str | None) -> dict[str, str]:
    """Return the SVG by output medium. A printed page cannot scroll, so it may get a shallower tree."""
    if model.kind in ("ensemble", "rule list"):
        return {}
    if model.has_points:
        chart = build_points_chart(model)  # In print, the rule table has the same information.
        medium = "all" if chart.width <= _PRINT_SIZE[0] and chart.height <= _PRINT_SIZE[1] else "screen"
        return {medium: render.render_svg(model, None, templates)}
    screen, paper = render.find_page_depths(model.tree, [_SCREEN_SIZE, _PRINT_SIZE])
    depths = {"all": screen} if screen == paper else {"screen": screen, "paper": paper}
    return {medium: render.render_tree_svg(model.tree, depths[medium], templates, links=True) for medium in depths}


def _format_option_value(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{format_value(key)}: {_format_option_value(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_option_value, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format_value(value)


def _encode_script_json(data: dict[str, Any]) -> str:
    """Encode `data` as JSON with `<` escaped, so that it cannot close its script element."""
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
