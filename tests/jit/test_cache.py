"""The disk cache is invalidated by any change to a kernel's dependencies, and loads without the compiler."""

import os
import subprocess
import sys

from tests.support import ROOT

HELPERS = """
from treegen.jit.decorators import jit_inline

STEP = 1

@jit_inline
def add_step(x):
    return x + STEP
"""
MAIN = """
from helpers import add_step
from treegen.jit.decorators import jit_kernel

@jit_kernel
def add_two_steps(x):
    return add_step(add_step(x))

print(add_two_steps(10), "loaded" if add_two_steps.stats.cache_hits else "compiled")
"""

SCRIPT = """
import sys
from treegen.jit.decorators import jit_kernel

@jit_kernel
def double_value(x):
    return 2 * x

print(double_value(4), "numba.np.linalg" in sys.modules)
"""


def test_cache_is_invalidated_by_subroutine_or_constant_in_another_file(tmp_path):
    (tmp_path / "main.py").write_text(MAIN)

    def run_script(helpers):
        (tmp_path / "helpers.py").write_text(helpers)
        return subprocess.check_output([sys.executable, "-B", "main.py"], cwd=tmp_path, text=True).strip()

    assert run_script(HELPERS) == "12 compiled"
    assert run_script(HELPERS) == "12 loaded"
    assert run_script(HELPERS.replace("x + STEP", "x - STEP")) == "8 compiled"
    assert run_script(HELPERS.replace("STEP = 1", "STEP = 3")) == "16 compiled"


def test_unwritable_cache_warning_names_environment_variable(tmp_path):
    (tmp_path / "__pycache__").write_text("")  # Root can write anywhere, so a file blocks each cache directory.
    (tmp_path / "loops.py").write_text(
        "from treegen.jit.decorators import jit_kernel\n"
        "__name__ = 'treegen.loops'\n@jit_kernel\ndef get_one():\n    return 1\nget_one()\n"
    )
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "loops.py" / "cache"), "PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, tmp_path / "loops.py"], env=environment, capture_output=True, text=True)
    assert "NUMBA_CACHE_DIR" in result.stderr and "once" not in result.stderr


def test_cached_kernel_loads_without_initializing_compiler(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    runs = [subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path, text=True).strip() for _ in range(2)]
    assert runs == ["8 True", "8 False"]
