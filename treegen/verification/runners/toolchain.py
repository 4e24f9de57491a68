"""Execution of generated source on its real toolchain, in a temporary directory and a subprocess."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from itertools import islice
from pathlib import Path
from threading import Event
from typing import Any

from treegen.codegen.backend import HarnessConfig, get_template_loader
from treegen.codegen.context import build_model_context
from treegen.codegen.render import GeneratedArtifact, format_file_name
from treegen.database.engines.factory import DependencyUnavailableError
from treegen.model.ensemble import Ensemble
from treegen.verification.batches import ArtifactOutputs, ArtifactRunError, RowFailure, TestBatch
from treegen.verification.reference_reasons import compute_expected_reasons

TIMEOUT_SECONDS = 900  # Per command.
_POLL_INTERVAL_SECONDS = 0.005


def find_toolchain(artifact: GeneratedArtifact) -> tuple[HarnessConfig, str]:
    """Return the harness configuration of `artifact`, and the version of the toolchain that runs it."""
    if artifact.backend.run is None:
        raise DependencyUnavailableError(f"The {artifact.backend_name} backend has no run configuration.")
    return artifact.backend.run, read_toolchain_version(artifact.backend.run)


def read_toolchain_version(harness: HarnessConfig) -> str:
    return _run_version_command(tuple(_resolve_command(harness.version, "", "")), os.environ.get("PATH"))


def run_program(
    model: Ensemble,
    artifact: GeneratedArtifact,
    harness: HarnessConfig,
    batches: list[TestBatch],
    cancelled: Event | None = None,
) -> list[ArtifactOutputs]:
    """Return the outputs of `artifact` for each batch. Another thread may set `cancelled` to stop the program."""
    file_name = format_file_name(artifact.backend, None, artifact.options)
    context = {"model": build_model_context(model, artifact.backend, artifact.options), "file": file_name}
    loader = get_template_loader(artifact.options.templates)
    harness_source = loader.render_template(f"{artifact.backend_name}/harness.j2", context)
    harness_input = "".join(batch.harness_input for batch in batches)
    files = {file_name: artifact.source, harness.harness: harness_source, "rows.txt": harness_input}
    contents = {name: text.encode() for name, text in files.items()}
    lines = run_commands(harness, contents, file_name, cancelled or Event()).decode(errors="replace").splitlines()
    n_rows = sum(map(len, batches))
    if len(lines) != n_rows:
        raise ArtifactRunError(f"The program printed {len(lines):,} predictions for {n_rows:,} rows.")
    parsed = {line: [_parse_output_cell(cell) for cell in line.split("\t")] for line in set(lines)}
    remaining = iter(lines)
    outputs = []
    for batch in batches:
        rows = [parsed[line] for line in islice(remaining, len(batch))]
        if artifact.options.reasons:
            rows = _check_and_strip_reasons(rows, batch, artifact)
        outputs.append(_collect_outputs(rows, model, artifact))
    return outputs


def _check_and_strip_reasons(rows: list[list[Any]], batch: TestBatch, artifact: GeneratedArtifact) -> list[list[Any]]:
    """Check the last cell of each row, which holds one reason per line, and return `rows` without that cell."""
    all_reasons = compute_expected_reasons(batch.expected, artifact.options.reasons)
    for index, (row, reasons) in enumerate(zip(rows, all_reasons, strict=True)):
        expected = "\n".join(filter(None, reasons))
        if len(row) > 1 and row[-1] != expected:
            raise ArtifactRunError(
                f"{batch.format_location(index)}: the model's reasons are {expected!r}, but this says {row[-1]!r}"
            )
    return [row[:-1] or row for row in rows]


def _collect_outputs(rows: list[list[Any]], model: Ensemble, artifact: GeneratedArtifact) -> ArtifactOutputs:
    """Split each row into its prediction, a tree's rule number or an ensemble's scores, and its probabilities."""
    predictions = [row[0] for row in rows]
    if model.inner:  # The prediction, the rule number, the inner model's outputs, and the reason text.
        inner = _collect_scores([row[1:-1] for row in rows], model.inner, artifact)
        numbers = [row[1] if len(row) > 1 else None for row in rows]
        return inner._replace(predictions=predictions, rules=numbers, reason_texts=[row[-1] for row in rows])
    if not model.is_standalone:
        return _collect_scores(rows, model, artifact)._replace(predictions=predictions)
    rules = [row[1] if len(row) > 1 else None for row in rows] if artifact.options.has_rule_output else None
    probabilities = [row[2:] for row in rows] if artifact.options.probabilities else None
    return ArtifactOutputs(predictions, rules, probabilities=probabilities)


def _collect_scores(rows: list[list[Any]], model: Ensemble, artifact: GeneratedArtifact) -> ArtifactOutputs:
    """Return the scores and probabilities, which follow the first cell of each row."""
    end = 1 + model.n_scores
    probabilities = [row[end:] for row in rows] if model.schema.classes and artifact.backend.has_exp else None
    return ArtifactOutputs(None, scores=[row[1:end] for row in rows], probabilities=probabilities)


def _resolve_command(words: list[str], file: str, directory: str) -> list[str]:
    fields = {"python": sys.executable, "file": file, "cwd": os.getcwd()}
    fields["directory_uri"] = Path(directory).absolute().as_uri()
    program, *arguments = (re.sub(r"\{(\w+)\}", lambda match: fields.get(match[1], match[0]), word) for word in words)
    # Windows resolves a relative program path against this process's working directory, not the subprocess's.
    path = os.path.join(directory, program) if program.startswith("./") else shutil.which(program)
    if path is None:
        raise DependencyUnavailableError(f"{program} is not on the PATH.")
    return [path, *arguments]


@cache
def _run_version_command(command: tuple[str, ...], search_path: str | None) -> str:
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, stdin=subprocess.DEVNULL)
    first_line = (process.stdout or process.stderr or "?").strip().splitlines()[0]
    if process.returncode:
        raise DependencyUnavailableError(first_line)
    if first_line.startswith("Version "):  # tsc does not print its own name.
        return Path(command[0]).stem + first_line.removeprefix("Version")
    return first_line


def run_commands(
    harness: HarnessConfig, files: dict[str, bytes], file_name: str, cancelled: Event, output_file: str | None = None
) -> bytes:
    """Run the commands of `harness` in a directory that holds `files`. Return `output_file`, or the last output."""
    with tempfile.TemporaryDirectory(prefix="treegen-") as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        for command in [_resolve_command(template, file_name, directory) for template in harness.commands]:
            output = _run_command(command, directory, cancelled)
        if output_file and not Path(directory, output_file).is_file():
            raise ArtifactRunError(f"{harness.commands[-1][0]} did not write {output_file}.")
        return Path(directory, output_file).read_bytes() if output_file else output


def _run_command(command: list[str], directory: str, cancelled: Event) -> bytes:
    # Unlike pipes, files never block the program while this process is busy with other artifacts.
    with tempfile.TemporaryFile(dir=directory) as stdout, tempfile.TemporaryFile(dir=directory) as stderr:
        with subprocess.Popen(
            command, cwd=directory, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        ) as process:
            try:
                _wait_for_exit(process, cancelled)
            finally:
                process.kill()
        stdout.seek(0)
        stderr.seek(0)
        if not process.returncode:
            return stdout.read()
        lines = (stderr.read() or stdout.read()).decode(errors="replace").replace(directory, ".").strip().splitlines()
    error_lines = (line for line in lines if "error" in line.lower() and ":" in line)
    raise ArtifactRunError(next(error_lines, " ".join(lines[-3:])))


def _wait_for_exit(process: subprocess.Popen[bytes], cancelled: Event) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None:
        if cancelled.wait(_POLL_INTERVAL_SECONDS):
            raise ArtifactRunError("The program was cancelled.")
        if time.monotonic() > deadline:
            raise ArtifactRunError(f"The program timed out after {TIMEOUT_SECONDS} seconds.")


def _parse_output_cell(cell: str) -> Any:
    tag = cell[:1]
    text = cell[1:]
    try:
        if tag in ("s", "e"):
            return (str if tag == "s" else RowFailure)(bytes.fromhex(text).decode(errors="replace"))
        if tag == "n":
            return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        return RowFailure(f"unparsable output {text}")
    return text == "1" if tag == "b" else None
