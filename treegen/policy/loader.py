"""Reads a policy from a text file or a decision table, and the inner model that it names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from treegen import limits
from treegen.errors import CorruptModelError, FileError, TreegenError
from treegen.model.ensemble import Ensemble
from treegen.options import ReadOptions
from treegen.policy.ast import Policy, PolicyError
from treegen.policy.decision_table import parse_decision_table
from treegen.policy.lexer import decode_text
from treegen.policy.parser import parse_policy
from treegen.serialization import model_file
from treegen.utils.paths import StrPath

MAX_POLICY_BYTES = 100_000_000
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")


@contextmanager
def wrap_policy_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        raise CorruptModelError(f"{path}, {error}") from None


def is_decision_table(path: StrPath) -> bool:
    return Path(path).suffix.lower() in _TABLE_SUFFIXES


def load_policy(path: StrPath, table_options: ReadOptions | None = None) -> Policy:
    """Parse the file at `path`. `table_options` says how to read a decision table."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_POLICY_BYTES + 1)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    limits.check_limit(len(content), MAX_POLICY_BYTES, f"Bytes in {path}", "Is it a policy?")
    with wrap_policy_errors(path):
        if is_decision_table(path):
            from treegen.data.io.grid import read_grid  # Loads pyarrow.

            policy = parse_decision_table(read_grid(str(path), table_options or ReadOptions()))
        else:
            policy = parse_policy(decode_text(content))
    if isinstance(policy.inner_source, Path):
        policy.inner_source = Path(path).parent / policy.inner_source
    return policy


def load_inner_model(policy: Policy, compile_inner: Callable[[Policy], Ensemble]) -> Ensemble | None:
    """Return the model of the line 'use model'. `compile_inner` compiles one that is itself written as a policy."""
    source = policy.inner_source
    if source is None:
        return None
    if isinstance(source, Policy):
        return _compile_inner_policy(source, compile_inner)
    line = policy.setting_lines["use model"]
    try:
        if isinstance(source, bytes):
            inner = model_file.loads(source, "The indented model")
        elif "\0" in str(source):
            raise FileError("A path cannot hold the NUL character.")
        elif source.suffix.lower() == ".policy":
            with wrap_policy_errors(source):
                inner = _compile_inner_policy(load_policy(source), compile_inner)
        else:
            inner = model_file.load(source)
    except TreegenError as error:
        raise PolicyError(line, str(error)) from None
    if inner.inner:
        raise PolicyError(line, "That model is a policy around another model. Put all the rules in one policy.")
    return inner


def _compile_inner_policy(policy: Policy, compile_inner: Callable[[Policy], Ensemble]) -> Ensemble:
    if line := policy.setting_lines.get("use model"):
        raise PolicyError(line, "The inner model of a policy cannot have an inner model of its own.")
    return compile_inner(policy)
