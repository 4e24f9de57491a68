"""Verification results, and their invalidation when a checked file changes."""

import hashlib
from pathlib import Path

import msgspec

from treegen.codegen.file_header import extract_code
from treegen.model.metadata import CheckResult


class VerificationResult(list[CheckResult]):
    """One check per artifact. It is true only if every artifact ran and matched the model."""

    @property
    def ok(self) -> bool:
        return all(check.status == "verified" for check in self)

    @property
    def failed(self) -> bool:
        return any(check.status == "failed" for check in self)

    def __bool__(self) -> bool:
        return self.ok


def invalidate_if_modified(check: CheckResult, directory: Path) -> CheckResult:
    """Return `check`, with the status "not run" if its file in `directory` has changed since it was verified."""
    file = directory / Path(check.name).name
    if check.status != "verified" or not file.is_file():
        return check
    if hashlib.sha256(extract_code(file.read_bytes().decode(errors="replace")).encode()).hexdigest() == check.sha256:
        return check
    return msgspec.structs.replace(check, status="not run", details=("The file has changed since it was checked.",))
