"""The backends that run on a toolchain, and helpers that verify them."""

import tomllib

import pytest

from tests.support import ROOT, assert_verified, require_installed, slow

FAST_BACKENDS = ["javascript", "typescript", "c", "jsonlogic"]
SLOW_BACKENDS = ["java", "go", "rust", "csharp", "pandas"]

# For suites of many cases. Outside CI, only test_languages.py covers the slow toolchains.
BACKENDS = [*FAST_BACKENDS, *(pytest.param(backend, marks=slow) for backend in SLOW_BACKENDS)]


def verify_backend(model, backend, **options):
    checks = model.verify(to=backend, **options)
    require_installed(checks[0].status != "not run", f"The toolchain for {backend} ({' '.join(checks[0].details)})")
    assert_verified(checks)
    return checks[0]


def select_supported_options(backend, **options):
    config = tomllib.loads((ROOT / "templates" / backend / "target.toml").read_text("utf-8"))
    return {name: value for name, value in options.items() if name not in config.get("unused_options", ())}


def write_backend_config(directory, backend, config_text):
    """Make `directory` a template directory that overrides only the target.toml keys in `config_text`."""
    (directory / backend).mkdir()
    (directory / backend / "target.toml").write_text(config_text)
    return directory
