"""The check that stops `build` from overwriting a generated file that has been edited."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from treegen.codegen.file_header import extract_code
from treegen.codegen.render import render_artifact
from treegen.errors import FileError, TreegenError
from treegen.model.ensemble import Ensemble
from treegen.options import EmitOptions
from treegen.report.page import is_edited_report
from treegen.serialization import model_file
from treegen.utils.logging import collect_warnings
from treegen.verification.deployed import is_same_code, read_artifact


def reject_edited_files(directory: Path, new_texts: Mapping[str, str | bytes]) -> None:
    """Raise an error unless each existing file named in `new_texts` is as treegen wrote it, and so is model.json."""
    model_path = directory / "model.json"
    previous_model = None
    if model_path.is_file() and model_path.stat().st_size:
        with collect_warnings(propagate=False) as warnings:
            try:
                previous_model = model_file.load(model_path)
            except TreegenError:
                raise _build_overwrite_error(model_path) from None
        if warnings:  # The only warning from loading is that the file was modified after it was saved.
            raise _build_overwrite_error(model_path)
    for name, new_text in new_texts.items():
        path = directory / name
        text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
        if name == "report.html" and not is_edited_report(text):
            continue
        if text and text != new_text and not (previous_model and _is_unedited(previous_model, path, text)):
            raise _build_overwrite_error(path)


def _is_unedited(model: Ensemble, path: Path, text: str) -> bool:
    """Return whether the file is what `build` verified for `model`, or what `emit` writes for it."""
    if path.suffix == ".html":
        return False
    is_binary = path.suffix == ".xlsx"
    sha256 = hashlib.sha256(path.read_bytes() if is_binary else extract_code(text).encode()).hexdigest()
    if any(check.sha256 == sha256 for check in model.metadata.checks):
        return True
    try:
        with collect_warnings(propagate=False):
            artifact = read_artifact(model, path, None, EmitOptions())
            original = render_artifact(model, artifact.backend_name, artifact.dialect, artifact.options)
            return artifact.binary == original.binary and is_same_code(artifact, original.source)
    except TreegenError:
        return False


def _build_overwrite_error(path: Path) -> FileError:
    return FileError(
        f"{path} differs from what treegen wrote for the model in that directory, so it may hold edits that would be "
        "lost. Move it or delete it, or choose another output directory."
    )
