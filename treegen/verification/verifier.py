"""Selection of the artifacts to verify, the rows to run them on, and the database to use."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import msgspec

from treegen.codegen.backend import get_template_loader
from treegen.codegen.render import GeneratedArtifact, find_inapplicable_options, render_artifact
from treegen.codegen.sql.identifiers import quote_table
from treegen.data.encoding import DriftCounter
from treegen.database.engines.factory import connect_engine, parse_dialect_name
from treegen.database.relation import resolve_table_name
from treegen.errors import OptionError, TreegenError, format_names
from treegen.inference.table_predictor import predict_table, read_model_table
from treegen.model.ensemble import Ensemble
from treegen.options import EmitOptions, ReadOptions
from treegen.utils.output import StrPath
from treegen.verification import batches
from treegen.verification.checks import VerificationDatabase, check_artifacts
from treegen.verification.deployed import generate_edit_probes, is_same_code, read_artifact
from treegen.verification.policy_check import check_policy, is_policy_file
from treegen.verification.results import VerificationResult

DEFAULT_BACKENDS = ["python", "sql", "json"]
_EDITED_FILE_DETAIL = (
    "Edited: this file is not what this treegen emits for the model. It is checked only on the rows that were run, so "
    "a change such as a LIMIT can go unnoticed."
)


class ArtifactSelection(NamedTuple):
    """The artifacts to verify: existing `files`, and newly generated code for `backends` and `dialects`."""

    files: Sequence[StrPath]
    backends: list[str]
    dialects: list[str]
    options: EmitOptions


def to_unique_list(names: Sequence[str] | str | None) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))


def verify_model(
    model: Ensemble,
    selection: ArtifactSelection,
    data: Any,
    read_options: ReadOptions,
    db: str | None,
    table: str | None,
) -> VerificationResult:
    if table and not db:
        raise OptionError(f"--table {table} names a table to sample, so it needs --db.")
    if data is None:
        read_options.reject_file_options("a check without --data")
    files, backends, dialects, options = selection
    if db and not dialects:
        dialects = [parse_dialect_name(db)]
    policies = [file for file in files if is_policy_file(file)]
    code_files = [file for file in files if file not in policies]
    deployed = [read_artifact(model, file, dialects[0] if dialects else None, options) for file in code_files]
    if not (files or backends or dialects):
        backends = DEFAULT_BACKENDS
    elif dialects and not files:
        backends = to_unique_list(["sql", *backends])
    artifacts = deployed + render_artifacts(model, backends, dialects or ["sqlite", "duckdb"], options)
    if db and parse_dialect_name(db) not in {artifact.dialect for artifact in artifacts}:
        raise OptionError(f"--db names a {parse_dialect_name(db)} database, but no SQL to verify is in that dialect.")

    suite = batches.build_probe_suite(model)
    checks = VerificationResult()
    if data is not None and (rows := read_model_table(model, data, read_options)).n_rows:
        expected = predict_table(model, rows, drift := DriftCounter())
        drift.log_warnings()
        suite |= batches.build_data_suite(model, rows, expected)
        checks += filter(None, [batches.check_unseen_aliases(model, rows, dict(expected.columns))])
    checks += [check_policy(model, file, suite) for file in policies]
    originals = [_render_original(model, artifact) for artifact in deployed]
    deployed_suites = [suite | _build_edit_suite(model, *pair) for pair in zip(deployed, originals, strict=True)]
    suites = deployed_suites + [suite] * (len(artifacts) - len(deployed))
    with connect_engine(db) if db else nullcontext() as engine:
        database = None
        if engine:
            quoted_table = table and quote_table(engine.dialect, resolve_table_name(engine, table))
            database = VerificationDatabase(engine, quoted_table)
        results = check_artifacts(model, list(zip(artifacts, suites, strict=True)), database)
    for index, (artifact, original) in enumerate(zip(deployed, originals, strict=True)):
        if not is_same_code(artifact, original):
            details = (*results[index].details, _EDITED_FILE_DETAIL)
            results[index] = msgspec.structs.replace(results[index], details=details)
    checks += results
    return checks


def render_artifacts(
    model: Ensemble, backends: list[str], dialects: list[str], options: EmitOptions
) -> list[GeneratedArtifact]:
    """Render each of `backends` with the `options` that apply to it. An option that applies to none is an error."""
    loader = get_template_loader(options.templates)
    non_defaults = options.get_non_defaults()
    unused = set(non_defaults)
    artifacts = []
    for name in backends:
        inapplicable = find_inapplicable_options(loader, name, options)
        if name == "sql" and len(backends) > 1:  # The function's name is then for the other backends.
            inapplicable.append("function")
        unused &= set(inapplicable)
        backend_options = EmitOptions.from_kwargs(non_defaults | dict.fromkeys(inapplicable))
        backend_dialects = dialects if loader.load_backend(name).view == "sql" else [None]
        artifacts += [render_artifact(model, name, dialect, backend_options) for dialect in backend_dialects]
    if backends and unused:
        raise OptionError(f"--{min(unused).replace('_', '-')} applies to none of {format_names(backends)}.")
    return artifacts


def _render_original(model: Ensemble, artifact: GeneratedArtifact) -> str:
    """Return what treegen emits with the options of the deployed `artifact`, or "" if it rejects those options."""
    options = artifact.options
    inapplicable = find_inapplicable_options(get_template_loader(options.templates), artifact.backend_name, options)
    overrides = {"strings": "script"} if artifact.file_name.lower().endswith((".html", ".htm")) else {}
    try:
        options = EmitOptions.from_kwargs(options.get_non_defaults() | dict.fromkeys(inapplicable))
        return render_artifact(model, artifact.backend_name, artifact.dialect, options, **overrides).source
    except TreegenError:
        return ""


def _build_edit_suite(model: Ensemble, artifact: GeneratedArtifact, original: str) -> batches.BatchSuite:
    rows = [] if artifact.source == original else generate_edit_probes(model, artifact.source, original)
    return batches.BatchSuite([batches.build_probe_batch(model, rows)] if rows else [], [], [], [])
