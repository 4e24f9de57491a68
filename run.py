"""Run treegen from a clone, with only Python installed. The first run creates a virtual environment in .venv.

python run.py build examples/data/penguins.csv --target species -o out/    any treegen command
python run.py test [pytest arguments]                                      the tests
python run.py bench [names]                                                the benchmarks
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install_project(extra: str) -> None:
    """Install the project with `extra`, unless it was installed from the same pyproject.toml and directory."""
    marker_path = ROOT / ".venv" / f"installed-{extra or 'plain'}"
    expected_hash = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if marker_path.exists() and marker_path.read_text() == expected_hash:
        return
    print("Installing treegen and its libraries into .venv. This happens once.", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    pip_command = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.run([*pip_command, "-e", f".[{extra}]" if extra else "."], cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("The install failed: see pip's message above. If an older Python made .venv, delete that directory.")
    marker_path.write_text(expected_hash)


def main(arguments: list) -> int:
    if sys.version_info < (3, 14):  # noqa: UP036
        sys.exit("treegen needs Python 3.14 or later.")
    if arguments[:1] == ["test"]:
        install_project("ci" if os.environ.get("CI") else "test")
        return subprocess.run([PYTHON, "-m", "pytest", "-n", "2", *arguments[1:]], cwd=ROOT).returncode
    if arguments[:1] == ["bench"]:
        install_project("bench")
        return subprocess.run([PYTHON, "-m", "benchmarks", *arguments[1:]], cwd=ROOT).returncode
    install_project("")
    return subprocess.run([PYTHON, "-m", "treegen", *arguments]).returncode


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
