"""Generated code equals the reviewed files in tests/golden. Set TREEGEN_UPDATE_GOLDEN=1 to rewrite them."""

import os

import pytest

import treegen
from tests.codegen.backends import FAST_BACKENDS, SLOW_BACKENDS
from tests.support import ROOT
from treegen.codegen.render import render_artifact
from treegen.codegen.sql.dialects import DIALECTS
from treegen.options import EmitOptions

SOURCES = {"tree": "model.json", "scorecard": "model.json", "policy": "decision.policy"}


@pytest.mark.parametrize("kind", SOURCES)
def test_generated_code_equals_golden_files(kind):
    directory = ROOT / "tests" / "golden" / kind
    model = (treegen.compile if kind == "policy" else treegen.load)(directory / SOURCES[kind]).ensemble
    artifacts = [render_artifact(model, "sql", dialect, EmitOptions(table="birds")) for dialect in DIALECTS]
    for backend in ("python", "json", *FAST_BACKENDS, *SLOW_BACKENDS):
        has_reasons = kind == "policy" and not backend.startswith("json")
        artifacts.append(render_artifact(model, backend, None, EmitOptions(reasons=2 * has_reasons)))
    for artifact in artifacts if os.environ.get("TREEGEN_UPDATE_GOLDEN") else ():
        (directory / artifact.file_name).write_bytes(artifact.source.encode())
    actual = {artifact.file_name: artifact.source for artifact in artifacts}
    assert actual == {path.name: path.read_text("utf-8") for path in directory.glob("[pPr]*")}
