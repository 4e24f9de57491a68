"""Execution of artifacts on test batches, with one CheckResult per artifact."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Event
from typing import NamedTuple

import numpy as np

from treegen.codegen.render import GeneratedArtifact
from treegen.database.engines.base import Engine, EngineError
from treegen.database.engines.factory import DependencyUnavailableError, create_local_engine
from treegen.errors import format_names, format_plural
from treegen.jit.threads import get_thread_count
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import CheckResult
from treegen.utils.logging import report_progress
from treegen.verification.batches import ArtifactOutputs, ArtifactRunError, BatchSuite, RowFailure, TestBatch
from treegen.verification.comparison import count_reached_leaves, find_mismatches
from treegen.verification.invalid_rows import StrictBatches, build_strict_batches
from treegen.verification.probes import describe_sampling
from treegen.verification.runners.json_rules import has_strict_flag, run_json_rules
from treegen.verification.runners.sql import MAX_SAMPLE_ROWS, run_on_table, run_query
from treegen.verification.runners.toolchain import find_toolchain, run_program

MAX_REPORTED_MISMATCHES = 10
_MAX_CONCURRENT_PROGRAMS = 4  # A compiler can take a gigabyte of memory for a large model.


class VerificationDatabase(NamedTuple):
    """The user's database engine and, if a sample is to be scored, the quoted name of the table."""

    engine: Engine
    table: str | None = None


class _CheckState:
    """The partial results of a check. They outlive an exception, so that a failure can report the engine."""

    def __init__(self, cancelled: Event | None) -> None:
        self.cancelled = cancelled
        self.engine_version = ""
        self.results: list[tuple[TestBatch, ArtifactOutputs]] = []
        self.invalid_results: list[tuple[TestBatch, ArtifactOutputs]] = []  # Rows on which strict code must raise.
        self.n_sampled_rows = 0
        self.details: list[str] = []  # The limits of this kind of check.


def check_artifacts(
    model: Ensemble, artifacts: list[tuple[GeneratedArtifact, BatchSuite]], database: VerificationDatabase | None
) -> list[CheckResult]:
    """Check each artifact. Programs run concurrently in subprocesses while this thread runs the other artifacts."""
    checks: dict[int, CheckResult] = {}
    cancelled = Event()
    with ThreadPoolExecutor(min(get_thread_count(), _MAX_CONCURRENT_PROGRAMS)) as pool:
        try:
            futures = {
                index: pool.submit(check_artifact, model, artifact, suite, None, cancelled)
                for index, (artifact, suite) in enumerate(artifacts)
                if artifact.backend.view == "program"
            }
            for index, (artifact, suite) in enumerate(artifacts):
                if index not in futures:
                    report_progress("Verifying", len(checks), len(artifacts))
                    checks[index] = check_artifact(model, artifact, suite, database)
            for index, future in futures.items():
                report_progress("Verifying", len(checks), len(artifacts))
                checks[index] = future.result()
        finally:  # Stop every subprocess after an error or Ctrl-C.
            cancelled.set()
            pool.shutdown(cancel_futures=True)
    return [checks[index] for index in range(len(artifacts))]


def check_artifact(
    model: Ensemble,
    artifact: GeneratedArtifact,
    suite: BatchSuite,
    database: VerificationDatabase | None = None,
    cancelled: Event | None = None,
) -> CheckResult:
    """Run `artifact` on `suite`. SQL in the dialect of `database` runs there, and other SQL on a local engine."""
    state = _CheckState(cancelled)
    sha256 = hashlib.sha256(artifact.binary or artifact.source.encode()).hexdigest()
    if database and database.engine.dialect.name != artifact.dialect:
        database = None
    try:
        _RUNNERS[artifact.backend.view](model, artifact, suite, database, state)
    except DependencyUnavailableError as error:
        return CheckResult(artifact.file_name, "not run", details=(str(error),), sha256=sha256)
    except (ArtifactRunError, EngineError) as error:
        if isinstance(error, EngineError) and not state.engine_version:  # The engine never started.
            return CheckResult(artifact.file_name, "not run", details=(str(error),), sha256=sha256)
        return CheckResult(artifact.file_name, "failed", state.engine_version, details=(str(error),), sha256=sha256)

    mismatches = [
        (batch, row, text) for batch, outputs in state.results for row, text in find_mismatches(model, batch, outputs)
    ]
    for batch, outputs in state.invalid_results:
        for row, actual in enumerate(outputs.predictions or ()):
            if not isinstance(actual, RowFailure):
                mismatches.append((batch, row, f"strict code must raise an error, but this says {actual!r}"))
    mismatches.sort(key=lambda mismatch: mismatch[0].table is None)  # User-supplied rows sort before probes.
    valid_results = [(batch, outputs) for batch, outputs in state.results if not batch.may_raise]
    counted_batches = [batch for batch, _ in valid_results + state.invalid_results if not batch.may_raise]
    n_rows = state.n_sampled_rows + sum(len(batch) for batch in counted_batches if batch.table)
    details = [
        f"{batch.format_location(row)}: {format_input_row(batch, row)}: {text}"
        for batch, row, text in mismatches[:MAX_REPORTED_MISMATCHES]
    ]
    details += [*describe_sampling(model), *state.details]
    if renamed := list(dict.fromkeys(name for batch in counted_batches for name in batch.renamed_columns)):
        details.append(f"Normalized first: the header spells {format_names(renamed)} otherwise than this code needs.")
    if state.n_sampled_rows == MAX_SAMPLE_ROWS:
        details.append(f"Sampled: no row was run but the first {MAX_SAMPLE_ROWS:,} of the database's table.")
    if n_normalized := sum(len(batch) for batch in counted_batches if batch.is_normalized):
        row_count = format_plural(n_normalized, "row")
        details.append(f"Tidied first: {row_count}. This code is not shown to take them as they are written.")
    return CheckResult(
        artifact.file_name,
        "failed" if mismatches else "verified",
        state.engine_version,
        rows=n_rows,
        probes=sum(map(len, counted_batches)) - n_rows,
        leaves_reached=count_reached_leaves(model, valid_results),
        differing=len(mismatches),
        details=tuple(details),
        sha256=sha256,
    )


def _run_program(
    model: Ensemble,
    artifact: GeneratedArtifact,
    suite: BatchSuite,
    database: VerificationDatabase | None,
    state: _CheckState,
) -> None:
    harness, state.engine_version = find_toolchain(artifact)
    batches = suite.select(reads_text=harness.reads_text, unusual_text=harness.unusual_text)
    valid, invalid = _partition_batches(model, batches, strict=artifact.options.strict, reads_text=harness.reads_text)
    outputs = run_program(model, artifact, harness, valid + invalid, state.cancelled)
    results = list(zip(valid + invalid, outputs, strict=True))
    state.results = results[: len(valid)]
    state.invalid_results = results[len(valid) :]


def _run_json_rules(
    model: Ensemble,
    artifact: GeneratedArtifact,
    suite: BatchSuite,
    database: VerificationDatabase | None,
    state: _CheckState,
) -> None:
    state.engine_version = "the rule evaluator"
    strict = artifact.options.strict or has_strict_flag(artifact.source)
    valid, invalid = _partition_batches(model, suite.select(reads_text=True, unusual_text=True), strict=strict)
    state.results = [(batch, run_json_rules(artifact.source, batch)) for batch in valid]
    state.invalid_results = [(batch, run_json_rules(artifact.source, batch)) for batch in invalid]


def _run_sql(
    model: Ensemble,
    artifact: GeneratedArtifact,
    suite: BatchSuite,
    database: VerificationDatabase | None,
    state: _CheckState,
) -> None:
    table = database.table if database else None
    if artifact.options.function:
        state.details.append("Body only: the function's body ran as an expression. Its CREATE statement did not run.")
    with nullcontext(database.engine) if database else create_local_engine(str(artifact.dialect)) as engine:
        state.engine_version = engine.version
        batches = suite.select(reads_text=True, unusual_text=True)
        valid, invalid = _partition_batches(model, batches, strict=artifact.options.strict, reads_text=False)
        for batch in valid:
            if table and batch.table:  # The database table replaces the user-supplied rows.
                continue
            try:
                state.results.append((batch, run_query(engine, model, artifact, batch)))
            except EngineError:
                if not batch.may_raise:
                    raise
        if table:
            state.results.append(run_on_table(engine, model, artifact, table))
            state.n_sampled_rows = len(state.results[-1][0])
        for batch in invalid:
            first_row = batch.take(np.array([0]))  # An error aborts the query, so it is evidence for only one row.
            try:
                outputs = run_query(engine, model, artifact, first_row)
            except EngineError as error:
                outputs = ArtifactOutputs([RowFailure(error)])
            outputs = outputs._replace(predictions=outputs.predictions or ["a probability"])
            state.invalid_results.append((first_row, outputs))


def _run_workbook(
    model: Ensemble,
    artifact: GeneratedArtifact,
    suite: BatchSuite,
    database: VerificationDatabase | None,
    state: _CheckState,
) -> None:
    from treegen.verification.runners import workbook

    assert artifact.binary is not None
    state.engine_version = workbook.find_libreoffice()
    state.details.append(workbook.DETAIL)
    batches = [workbook.select_rows(model, batch) for batch in suite.select(reads_text=False, unusual_text=False)]
    batches = [batch for batch in batches if len(batch)]
    outputs = workbook.run_workbook(model, artifact.binary, batches, state.cancelled or Event())
    state.results = list(zip(batches, outputs, strict=True))


def _partition_batches(
    model: Ensemble, batches: list[TestBatch], *, strict: bool, reads_text: bool = True
) -> StrictBatches:
    return build_strict_batches(model, batches, reads_text=reads_text) if strict else StrictBatches(batches, [])


_RUNNERS = {"program": _run_program, "rules": _run_json_rules, "sql": _run_sql, "workbook": _run_workbook}


def format_input_row(batch: TestBatch, row: int) -> str:
    return "{" + ", ".join(f"{name!r}: {values[row]!r}" for name, values in batch.columns.items()) + "}"
