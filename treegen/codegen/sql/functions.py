"""The statement that makes a model's expression a SQL function, with one parameter for each input."""

from treegen.codegen.outputs import get_label_kind
from treegen.codegen.sql import identifiers
from treegen.codegen.sql.dialects import DIALECTS, FunctionSyntax, SqlDialect
from treegen.codegen.sql.inputs import quote_name
from treegen.errors import LimitError, OptionError, format_names
from treegen.model.ensemble import Ensemble
from treegen.options import EmitOptions


def get_function_syntax(dialect: SqlDialect) -> FunctionSyntax:
    if dialect.function_syntax is None:
        names = format_names(name for name, other in DIALECTS.items() if other.function_syntax)
        raise OptionError(f"--function writes a SQL function for {names}. For {dialect.name}, use --expression.")
    return dialect.function_syntax


def format_function_opening(model: Ensemble, dialect: SqlDialect, options: EmitOptions) -> str:
    """Return the statements before the function's body. The parameters are in the order of `model.inputs`."""
    assert options.function is not None
    syntax = get_function_syntax(dialect)
    if syntax.max_parameters and len(model.inputs) > syntax.max_parameters:
        raise LimitError(
            f"A {dialect.name} function takes at most {syntax.max_parameters} parameters; got {len(model.inputs)}."
        )
    text, double, integer, boolean = dialect.type_names
    types = {"text": syntax.text_type or text, "number": double, "integer": syntax.integer_type or integer}
    types |= {"boolean": "BOOLEAN" if syntax.integer_type else boolean, "timestamp": "timestamp", "any": types["text"]}
    sources = identifiers.resolve_source_columns(model, dialect, options).values()
    parameters = [
        quote_name(dialect, source.column) + (f" {types[source.type]}" if syntax.has_types else "")
        for source in sources
    ]
    name = identifiers.quote_user_table(dialect, options.function, options)
    parameter_list = ",".join(f"\n  {parameter}" for parameter in parameters) + ("\n" if parameters else "")
    result_type = types[_get_result_kind(model, options)]
    opening = syntax.opening.format(name=name, parameters=parameter_list, type=result_type)
    return f"DROP FUNCTION IF EXISTS {name};\n{opening}" if options.replace else opening


def _get_result_kind(model: Ensemble, options: EmitOptions) -> str:
    if options.score:
        return "integer" if model.scorer.has_integer_scores else "number"
    if options.probabilities:
        return "number"
    return "integer" if options.rule_number else get_label_kind(model)
