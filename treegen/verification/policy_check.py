"""Verification of a policy file: it is compiled, and the result is compared with the model."""

import hashlib
from pathlib import Path

import numpy as np

from treegen.codegen.file_header import extract_code
from treegen.errors import TreegenError, format_names
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import CheckResult
from treegen.model.reasons import has_reasons
from treegen.policy.compiler import compile_policy
from treegen.policy.loader import is_decision_table, load_policy, wrap_policy_errors
from treegen.utils.paths import StrPath
from treegen.verification.batches import ArtifactOutputs, BatchSuite, TestBatch, build_probe_suite, predict_columns
from treegen.verification.checks import MAX_REPORTED_MISMATCHES, format_input_row
from treegen.verification.comparison import find_mismatches
from treegen.verification.reference_reasons import compute_expected_reasons

_ENGINE_NAME = "the policy compiler"


def is_policy_file(path: StrPath) -> bool:
    """Return whether `path` has the suffix of a policy or a decision table, or the header that `emit` writes."""
    if Path(path).suffix.lower() == ".xlsx" and _is_generated_workbook(path):
        return False
    if Path(path).suffix.lower() == ".policy" or is_decision_table(path):
        return True
    try:
        with open(path, "rb") as file:
            return b"# A treegen policy" in file.read(30)
    except OSError:
        return False


def _is_generated_workbook(path: StrPath) -> bool:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        return CalamineWorkbook.from_path(str(path)).sheet_names[:2] == ["Score", "Rules"]
    except CalamineError, OSError:
        return False


def check_policy(model: Ensemble, path: StrPath, suite: BatchSuite) -> CheckResult:
    """Compare the policy at `path` with `model` on the probes of both, which cover conditions added to the policy."""
    policy = load_policy(path)
    with wrap_policy_errors(path):
        compiled = compile_policy(policy)
    sha256 = hashlib.sha256(extract_code(Path(path).read_bytes().decode(errors="replace")).encode()).hexdigest()
    if mismatch := _describe_schema_mismatch(model, compiled):
        return CheckResult(str(path), "failed", _ENGINE_NAME, details=(mismatch,), sha256=sha256)

    batches = [batch for batch in suite.select(reads_text=True, unusual_text=True) if not batch.may_raise]
    try:
        for probes in build_probe_suite(compiled).common:
            columns = {feature.name: [None] * len(probes) for feature in model.inputs} | probes.columns
            batches.append(TestBatch(columns, predict_columns(model, columns, len(probes))))
        mismatches = [
            f"{batch.format_location(row)}: {format_input_row(batch, row)}: {text}"
            for batch in batches
            for row, text in find_mismatches(model, batch, _compute_policy_outputs(compiled, batch))
        ]
        stores_reasons = compiled.scorer.settings.reasons or compiled.scorer.settings.reason_texts
        if stores_reasons and has_reasons(model.scorer):
            mismatches += [message for batch in batches for message in _find_reason_mismatches(compiled, batch)]
    except TreegenError as error:  # The policy and the model parse some column differently.
        return CheckResult(str(path), "failed", _ENGINE_NAME, details=(str(error),), sha256=sha256)
    n_rows = sum(len(batch) for batch in batches if batch.table)
    return CheckResult(
        str(path),
        "failed" if mismatches else "verified",
        _ENGINE_NAME,
        rows=n_rows,
        probes=sum(map(len, batches)) - n_rows,
        differing=len(mismatches),
        details=tuple(mismatches[:MAX_REPORTED_MISMATCHES]),
        sha256=sha256,
    )


def _describe_schema_mismatch(model: Ensemble, compiled: Ensemble) -> str:
    kinds = {
        (m.is_standalone, m.schema.classes, m.inner and (m.inner.kind, m.inner.schema.classes))
        for m in (model, compiled)
    }
    if len(kinds) > 1:
        return "The policy is another kind of model, or has other classes."
    if extra_inputs := {feature.name for feature in compiled.inputs} - {feature.name for feature in model.inputs}:
        return f"The policy tests {format_names(sorted(extra_inputs))}, which the model does not."
    return ""


def _find_reason_mismatches(compiled: Ensemble, batch: TestBatch) -> list[str]:
    reason_count = max(len(compiled.input_indices), 1)
    expected = compute_expected_reasons(batch.expected, reason_count)
    predictions = predict_columns(compiled, batch.columns, len(batch))
    actual = compute_expected_reasons(predictions, reason_count)
    # A row that takes another rule is already reported.
    has_same_rule = not compiled.is_standalone or predictions.rule_numbers == batch.expected.rule_numbers
    rows = np.flatnonzero((expected != actual).any(axis=1) & has_same_rule)
    return [
        f"{batch.format_location(row)}: {format_input_row(batch, row)}: the policy lists other reasons"
        for row in rows.tolist()
    ]


def _compute_policy_outputs(compiled: Ensemble, batch: TestBatch) -> ArtifactOutputs:
    predictions = predict_columns(compiled, batch.columns, len(batch))
    return ArtifactOutputs(
        predictions.labels.tolist(),
        rules=predictions.rule_numbers.tolist() if compiled.is_standalone else None,
        scores=None if compiled.is_standalone and not compiled.inner else predictions.scores.tolist(),
        probabilities=predictions.probabilities.tolist() if compiled.scorer.schema.classes else None,
        reason_texts=predictions.reason_texts.tolist() if compiled.is_standalone else None,
    )
