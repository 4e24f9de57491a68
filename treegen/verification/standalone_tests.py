"""Standalone tests of generated code, which embed the probes and their expected outputs."""

import math
import sys
from typing import Any

import numpy as np

from treegen.codegen.backend import get_template_loader
from treegen.codegen.context import build_model_context
from treegen.codegen.file_header import format_file_header
from treegen.codegen.render import GeneratedArtifact
from treegen.codegen.sql import dbt
from treegen.codegen.sql.dialects import get_dialect
from treegen.codegen.sql.identifiers import build_sql_outputs
from treegen.codegen.sql.values import format_inline_table
from treegen.errors import OptionError
from treegen.model.ensemble import Ensemble
from treegen.model.output_transform import EXP_TOLERANCE
from treegen.utils.logging import log_warning
from treegen.verification.batches import TestBatch, build_probe_suite
from treegen.verification.invalid_rows import build_strict_batches, compute_unseen_mask
from treegen.verification.runners.sql import FixtureTable, compute_reason_columns, list_output_columns
from treegen.verification.sql_rewriting import replace_source_table

_MAX_QUERY_LENGTH = 1_000_000  # Characters. BigQuery accepts 1,024K, and Snowflake 1 MB.


def render_standalone_tests(model: Ensemble, artifact: GeneratedArtifact) -> str:
    loader = get_template_loader(artifact.options.templates)
    template = f"{artifact.backend_name}/tests.j2"
    if not loader.has_template(template):
        raise OptionError(f"--tests is for Python and SQL; got --to {artifact.backend_name}.")
    context = {"stamp": format_file_header(model, "tests", {"of": artifact.dialect or artifact.backend_name})}
    suite = build_probe_suite(model)
    if artifact.dialect is None:
        probes = suite.select(reads_text=True, unusual_text=True)
        if artifact.options.strict:
            probes = build_strict_batches(model, probes, reads_text=True).valid
        return loader.render_template(template, context | _build_program_context(model, artifact, probes))

    batch = probe_batch = suite.common[0]
    while True:
        source = loader.render_template(template, context | build_query_context(model, artifact, batch))
        if len(source) <= _MAX_QUERY_LENGTH:
            break
        max_rows = int(
            0.95 * len(batch) * (_MAX_QUERY_LENGTH - len(artifact.source)) / (len(source) - len(artifact.source))
        )
        if max_rows < 1:
            break
        batch = probe_batch.take(np.linspace(0, len(probe_batch) - 1, max_rows).astype(int))
    if len(batch) < len(probe_batch):
        log_warning(f"The query holds {len(batch):,} of the {len(probe_batch):,} probes, to fit every engine.")
    return source


def _build_program_context(model: Ensemble, artifact: GeneratedArtifact, batches: list[TestBatch]) -> dict[str, Any]:
    program = build_model_context(model, artifact.backend, artifact.options)

    def format_literal(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(format_literal, value))}]"
        if isinstance(value, dict):
            items = (f"{format_literal(key)}: {format_literal(item)}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return "None" if value is None else program.format_label(value)

    rows = []
    for batch in batches:
        if model.inner:
            expected = batch.expected.rule_numbers.tolist()
        elif not model.is_standalone:
            scores = batch.expected.scores
            expected = (scores[:, 0] if model.n_scores == 1 else scores).tolist()
        elif artifact.options.probabilities:
            expected = [
                dict(zip(model.schema.classes, row, strict=True)) for row in batch.expected.probabilities.tolist()
            ]
        else:
            expected = batch.expected.labels.tolist()
        rows += [list(map(format_literal, row)) for row in zip(*batch.columns.values(), expected, strict=True)]
    return {"model": program, "module": "predict", "cases": rows}


def build_query_context(model: Ensemble, artifact: GeneratedArtifact, batch: TestBatch) -> dict[str, Any]:
    """Return the context of sql/tests.j2: one query that returns the probes on which the generated SQL differs."""
    dialect = get_dialect(artifact.dialect)
    if artifact.options.dbt is not None:
        dialect = dbt.to_dbt_dialect(dialect)
    if artifact.options.strict:  # An unseen category raises an error, which would abort the whole query.
        batch = batch.take(np.flatnonzero(~compute_unseen_mask(model, batch)))
    if not dialect.has_subnormals:
        batch = _drop_subnormal_rows(batch)
    outputs = build_sql_outputs(model, get_dialect(artifact.dialect), artifact.options)
    expected = batch.expected
    columns = {outputs.prediction: expected.labels.tolist()}
    if outputs.rule:
        columns[outputs.rule] = expected.rule_numbers.tolist()
    columns |= {name: expected.scores[:, index].tolist() for index, name in enumerate(outputs.scores)}
    columns |= {name: expected.probabilities[:, index].tolist() for index, name in enumerate(outputs.probabilities)}
    reasons = compute_reason_columns(model, artifact, batch)
    if outputs.reason:
        reasons[outputs.reason] = expected.reason_texts.tolist()
    columns |= {name: [reason or "" for reason in column] for name, column in reasons.items()}

    output_names = list_output_columns(model, artifact)
    table = FixtureTable(model, artifact, dialect, batch)
    mismatches = []
    for name in output_names:
        expected_name = table.add_column("expected", columns[name], outputs.names)
        actual = f"scored.{dialect.quote_identifier(name)}"
        reference = f"scored.{dialect.quote_identifier(expected_name)}"
        depends_on_exp = name in outputs.probabilities or (name == outputs.prediction and model.schema.is_regression)
        if name in reasons:
            mismatches.append(f"COALESCE({actual}, '') <> {reference}")
        elif depends_on_exp and model.scorer.transform.uses_exp:
            tolerance = max(EXP_TOLERANCE, model.scorer.transform.absolute_tolerance)
            mismatches.append(f"{actual} IS NULL OR ABS({actual} - {reference}) > {tolerance} * (1 + ABS({reference}))")
        else:
            mismatches.append(f"{actual} IS NULL OR {actual} <> {reference}")

    rows = table.apply_casts(format_inline_table(dialect, table.columns, "t"))
    if artifact.options.dbt is None:
        query = replace_source_table(artifact, rows, dialect.quote_identifier(output_names[0])).rstrip()
        return {"ref": None, "query": query, "mismatches": mismatches}
    first_line = artifact.source.partition("\n")[0]
    ref = dbt.format_ref(artifact.options.dbt)
    return {"ref": ref, "first_line": first_line, "rows": rows, "mismatches": mismatches}


def _drop_subnormal_rows(batch: TestBatch) -> TestBatch:
    """Drop the rows with a subnormal double. An engine without them reads them as zero, so its tables have none."""
    is_normal = np.ones(len(batch), bool)
    for values in batch.expected.columns.values():
        is_normal &= ~((values != 0) & (np.abs(values) < sys.float_info.min))
    return batch.take(np.flatnonzero(is_normal))
