"""The report's summary section: the model's description, headline metrics, verification status and warnings."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from treegen.analysis.text import describe_decision, describe_scoring, format_base_points
from treegen.errors import format_plural
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import escape_unprintable, format_value
from treegen.model.metadata import CheckResult
from treegen.report.components import ReportData
from treegen.report.scores import METRIC_LABELS, MetricSet, format_metric

_MIN_GAIN_OVER_BASELINE = 0.005  # In accuracy or R².
_OVERFIT_THRESHOLD = 0.1  # Between the training score and the held-out one.
_MIN_RULE_SUPPORT = 10


class MetricTile(NamedTuple):
    name: str
    value: str
    caption: str
    data_label: str  # The rows that it was measured on, in a few words.


class VerificationSummary(NamedTuple):
    status: Literal["verified", "failed", "not run"]
    text: str
    caption: str


def describe_model(model: Ensemble) -> str:
    if model.is_tree:
        rules = format_plural(model.n_rules, "rule")
        depth = format_plural(model.tree.depth, "test")
        return f"It has {rules}, and every row meets exactly one, after at most {depth}."
    if model.rule_list:
        return f"It has {format_plural(model.n_rules, 'rule')}, and the first that a row meets decides."
    if model.has_points:
        return (
            f"It has {format_plural(model.n_rules, 'rule')}. A row starts with {format_base_points(model)}, and gets "
            f"the points of every rule that it meets. {describe_scoring(model)}"
        )
    leaves = format_plural(model.n_leaves, "leaf", "leaves")
    return f"It adds up {format_plural(len(model.trees), 'tree')} with {leaves} in all.{describe_decision(model)}"


def build_metric_tiles(metric_sets: list[MetricSet]) -> list[MetricTile]:
    """Return tiles for the first of `metric_sets`. If it has no RMSE, add the training RMSE."""
    if not metric_sets:
        return []
    primary = metric_sets[0]
    training = metric_sets[-1]
    tiles = [_build_tile(name, primary) for name in ("accuracy", "auc", "r2", "rmse") if name in primary.values]
    if "rmse" not in primary.values and "rmse" in training.values:
        tiles.append(_build_tile("rmse", training))
    return tiles


def _build_tile(name: str, metric_set: MetricSet) -> MetricTile:
    values = metric_set.values
    captions = {"auc": "Ranking at random gives 0.500", "r2": "Guessing the mean gives 0.000"}
    if "baseline" in values:
        captions["accuracy"] = f"Guessing the commonest class gives {values['baseline']:.3f}"
    if "baseline_rmse" in values:
        captions["rmse"] = f"Guessing the mean gives {format_metric('rmse', values['baseline_rmse'])}"
    title = f"{METRIC_LABELS[name]} on training rows" if metric_set.is_in_sample else METRIC_LABELS[name]
    return MetricTile(title, format_metric(name, values[name]), captions.get(name, ""), metric_set.data_label)


def summarize_checks(all_checks: tuple[CheckResult, ...]) -> VerificationSummary:
    """Summarize the file checks. A pass without a hash, such as an import's check against its library, is not one."""
    checks = [check for check in all_checks if check.sha256 or check.status != "verified"]
    if not checks:
        caption = "No check of a file is on record for this model"
        if all_checks:
            caption += f". Only the import was checked, against {all_checks[0].engine}"
        return VerificationSummary("not run", "Not verified", caption)
    n_verified = sum(check.status == "verified" for check in checks)
    count_text = f"{n_verified} of {format_plural(len(checks), 'file')} verified"
    if n_failed := sum(check.status == "failed" for check in checks):
        return VerificationSummary("failed", f"{format_plural(n_failed, 'file')} failed", count_text)
    if n_verified == len(checks):
        return VerificationSummary("verified", count_text, "Each was run, and gave the model's answers")
    not_run = f"{format_plural(len(checks) - n_verified, 'file')} not run"
    return VerificationSummary("not run", count_text if n_verified else "Not verified", not_run)


def iter_warnings(model: Ensemble, metric_sets: list[MetricSet], data: ReportData | None) -> Iterator[str]:
    """Yield the report's warnings, the most severe first."""
    if metric_sets and metric_sets[0].is_overlap_unknown:
        yield (
            "It cannot be told whether the rows given were among the training rows. If they were, these "
            "scores overstate how well it does on new cases."
        )
    if model.metadata.edited:
        yield "This model was edited by hand."
    if any(tree.statistics is None for tree in model.trees):
        yield "The model holds no figures from training, so none are shown."
    yield from _iter_metric_warnings(metric_sets)
    if model.has_constant_label:
        label = format_value(model.tree.predictions[model.tree.rule_leaves[0]])
        yield f"Every rule answers {label}. The rules differ only in their probabilities."
    if data and data.drift_report and data.drift_report.alarms:
        first, *others = data.drift_report.alarms
        suffix = f" Drift lists {format_plural(len(others), 'more change')}." if others else ""
        yield f"The rows given differ from the training rows. {first}{suffix}"
    if model.kind != "ensemble":
        supports = [
            tree.sum_by_rule(tree.statistics.support)[tree.rule_leaves]
            for tree in model.trees
            if tree.statistics and max(tree.rule_numbers) not in model.settings.average_rules
        ]
        if n_small_rules := sum(int((support < _MIN_RULE_SUPPORT).sum()) for support in supports):
            yield (
                f"Fewer than {_MIN_RULE_SUPPORT} training rows stand behind {n_small_rules:,} of the "
                f"{format_plural(model.n_rules, 'rule')}. Figures from so few rows are uncertain."
            )
    for text in model.metadata.notes:
        yield f"Noted in training: {escape_unprintable(text)}"


def _iter_metric_warnings(metric_sets: list[MetricSet]) -> Iterator[str]:
    if not metric_sets or metric_sets[0].is_in_sample:
        yield "There is no score on held-out rows, so how well the model does on new cases is not known."
        return
    holdout = metric_sets[0].values
    training = metric_sets[-1].values
    has_accuracy = "accuracy" in holdout and "baseline" in holdout
    if has_accuracy and holdout["accuracy"] < holdout["baseline"] + _MIN_GAIN_OVER_BASELINE:
        yield (
            f"Its answers are little or no better than guessing the commonest class: "
            f"accuracy {holdout['accuracy']:.3f} against {holdout['baseline']:.3f}."
        )
    if "r2" in holdout and holdout["r2"] < _MIN_GAIN_OVER_BASELINE:
        yield f"Its answers are little or no better than guessing the mean: R² {holdout['r2']:.3f}."
    for name in ("accuracy", "r2"):
        is_comparable = metric_sets[-1].is_in_sample and name in holdout and name in training
        if is_comparable and training[name] - holdout[name] > _OVERFIT_THRESHOLD:
            yield (
                f"{METRIC_LABELS[name]} falls from {training[name]:.3f} on the training rows to {holdout[name]:.3f} "
                "on others, so part of what the model learned does not carry over."
            )
