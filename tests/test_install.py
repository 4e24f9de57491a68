"""The installed package, run outside the repository."""

import os
import subprocess
import sys

import pytest

from tests.support import PENGUINS, ROOT, read_csv, run_cli


def install_package(source, directory):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", directory, source]
    subprocess.run(command, check=True)


@pytest.mark.skipif(not os.environ.get("CI"), reason="it builds a wheel and recompiles the kernels; CI runs it")
def test_read_only_install_builds_from_another_directory_and_compiles_once(tmp_path):
    import lightgbm

    site_directory = tmp_path / "site"
    install_package(ROOT, site_directory)
    # Root ignores permissions, so block each cache directory with a regular file of the same name.
    for package in list((site_directory / "treegen").rglob("__init__.py")):
        (package.parent / "__pycache__").write_text("")
    environment = os.environ | {"PYTHONPATH": str(site_directory), "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def build(*options):
        result = run_cli("build", PENGUINS, "-o", "out", *options, cwd=tmp_path, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stderr

    assert "compiling" in build("--target", "species")
    assert "compiling" not in build("--target", "species")
    build("--target", "sex", "--algorithm", "scorecard")
    policy = ROOT / "tests" / "golden" / "policy" / "decision.policy"
    assert run_cli("build", policy, "-o", "decision", cwd=tmp_path, env=environment).returncode == 0
    numeric_columns = read_csv(PENGUINS).select_dtypes("number")
    lightgbm.train({"verbose": -1}, lightgbm.Dataset(numeric_columns, numeric_columns.pop("year")), 5).save_model(
        tmp_path / "lgb.txt"
    )
    assert run_cli("import", "lgb.txt", "-o", "imported.json", cwd=tmp_path, env=environment).returncode == 0
    assert (site_directory / "treegen" / "py.typed").exists()
    assert list((tmp_path / "cache").rglob("*.nbi"))
