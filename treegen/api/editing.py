"""The public function that compiles a policy."""

from typing import Any, Unpack

from treegen.api.keywords import ReadKeywords
from treegen.api.model import Model
from treegen.errors import OptionError
from treegen.options import ReadOptions
from treegen.policy.compiler import compile_policy
from treegen.policy.loader import is_decision_table, load_policy, wrap_policy_errors
from treegen.utils.paths import StrPath


def compile(path: StrPath, data: Any = None, **reading: Unpack[ReadKeywords]) -> Model:
    """Return the model that the policy file or decision table at `path` describes.

    With `data`, a path or a table, the columns are checked against it, and the model gets its statistics. Keyword
    arguments such as `encoding` say how to read it or, without `data`, how to read a decision table.
    """
    options = ReadOptions.from_kwargs(reading)
    policy = load_policy(path, options if data is None else None)
    with wrap_policy_errors(path):
        if data is not None:
            from treegen.training.policy_data import compile_policy_with_data  # Loads pandas and numba.

            model = compile_policy_with_data(policy, data, options)
        elif not is_decision_table(path) and (non_defaults := options.get_non_defaults()):
            raise OptionError(f"The option {next(iter(non_defaults))} says how to read --data, so it needs --data.")
        else:
            model = compile_policy(policy)
    return Model(model)
