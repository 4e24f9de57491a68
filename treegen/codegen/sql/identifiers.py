"""Parsing, case folding and quoting of table and column names."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from treegen.codegen.outputs import OutputColumns, build_output_columns, build_reason_names
from treegen.codegen.sql.dialects import SQLITE, SqlDialect
from treegen.codegen.sql.inputs import COLUMN_TYPES, SourceColumn, quote_name
from treegen.errors import OptionError, UnsupportedModelError, build_not_found_error, format_names
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Feature
from treegen.options import EmitOptions

_UNQUOTED_NAME_PATTERN = re.compile("[A-Za-z_][A-Za-z0-9_$]*")  # Needs no quotes, so an engine would fold its case.


class IdentifierPart(NamedTuple):
    """A database, a schema or a table, within a dotted name."""

    text: str
    is_quoted: bool


def tokenize_sql(sql: str, dialect: SqlDialect) -> list[Any]:
    import sqlglot  # It is slow to import, and most commands do not need it.

    try:
        return sqlglot.tokenize(sql, read=dialect.sqlglot_name or dialect.name)
    except sqlglot.TokenError:
        raise OptionError(f"A quote or a comment is never closed in {sql[:80]!r}.") from None


def split_qualified_name(name: str) -> list[IdentifierPart]:
    """Split `name` at each dot that is not inside double quotes, backticks or brackets."""
    quoted_tokens = {}
    if any(quote in name for quote in '"`['):  # SQLite's tokenizer accepts all three.
        tokens = tokenize_sql(name, SQLITE)
        quoted_tokens = {token.start: token for token in tokens if token.token_type.name == "IDENTIFIER"}
    parts = []
    start = 0
    while start <= len(name):
        token = quoted_tokens.get(start)
        if token and name[token.end + 1 : token.end + 2] in ("", "."):
            parts.append(IdentifierPart(token.text, True))
            start = token.end + 2
        else:
            parts.append(IdentifierPart(name[start:].partition(".")[0], False))
            start += len(parts[-1].text) + 1
    if not all(part.text for part in parts):
        raise OptionError(f"{name!r} is not the name of a table. Put double quotes around a name that holds a dot.")
    return parts


def fold_identifier(dialect: SqlDialect, name: str) -> str:
    """Return the name that the engine resolves `name` to when it is unquoted."""
    return dialect.fold_case(name) if dialect.fold_case and _UNQUOTED_NAME_PATTERN.fullmatch(name) else name


def quote_table(dialect: SqlDialect, name: str, *, fold: bool = False) -> str:
    texts = [
        fold_identifier(dialect, part.text) if fold and not part.is_quoted else part.text
        for part in split_qualified_name(name)
    ]
    return ".".join(quote_name(dialect, text) for text in texts)


def quote_user_table(dialect: SqlDialect, name: str, options: EmitOptions) -> str:
    """Quote `name`, folding single-case parts. A mixed-case part was probably created quoted, so it is preserved."""
    if name.lstrip().startswith("{{"):
        raise OptionError(f"{name!r} is not the name of a table. For a dbt model over ref('NAME'), use --dbt NAME.")
    texts = []
    for text, is_quoted in split_qualified_name(name):
        should_fold = not is_quoted and (options.fold_names or text.isupper() or text.islower())
        texts.append(fold_identifier(dialect, text) if should_fold else text)
    return ".".join(quote_name(dialect, text) for text in texts)


def resolve_source_columns(model: Ensemble, dialect: SqlDialect, options: EmitOptions) -> dict[str, SourceColumn]:
    """Return the source column of each input, by feature name."""
    column_map = options.column_map or {}
    types = options.column_types or {}
    feature_names = [feature.name for feature in model.schema.features]
    for name in (*column_map, *types):
        if name not in feature_names:
            raise build_not_found_error("column of the model", name, feature_names)
    for column_type in types.values():
        if column_type not in COLUMN_TYPES:
            raise build_not_found_error("column type", column_type, COLUMN_TYPES)

    should_fold = _should_fold_columns(dialect, options)
    default_types = _list_default_types(model, dialect, options)
    sources = {}
    for feature in model.inputs:
        name = feature.name
        column_type = types.get(name, default_types.get(name, "any"))
        if options.typed and column_type == "any" and feature.value_type in ("number", "boolean"):
            column_type = feature.value_type
        if name in column_map:
            sources[name] = SourceColumn(str(column_map[name]), column_type)
        elif should_fold:
            sources[name] = SourceColumn(fold_identifier(dialect, name), column_type)
        elif dialect.supports_column_fallback and not options.expression:
            sources[name] = SourceColumn(name, column_type, _find_fallback_name(dialect, name, feature_names))
        else:
            sources[name] = SourceColumn(name, column_type)
    _reject_shared_columns(dialect, sources)
    return sources


def _list_default_types(model: Ensemble, dialect: SqlDialect, options: EmitOptions) -> dict[str, str]:
    """Return the types of a function's parameters, or those that training saw and that `dialect` can enforce."""
    if options.function and dialect.function_syntax and dialect.function_syntax.has_types:
        return {feature.name: get_parameter_type(dialect, feature) for feature in model.inputs}
    if options.guards:
        return {}
    types = model.scorer.metadata.column_types | model.metadata.column_types
    return {name: item for name, item in types.items() if item == "number" or item in dialect.type_checks}


def get_parameter_type(dialect: SqlDialect, feature: Feature) -> str:
    """Return the type of a function's parameter for `feature`. "any" means text, which the function parses."""
    column_type = {"number": "number", "boolean": "boolean", "date": "timestamp"}.get(feature.value_type, "any")
    return column_type if column_type == "number" or column_type in dialect.type_checks else "any"


def _should_fold_columns(dialect: SqlDialect, options: EmitOptions) -> bool:
    """Return whether to fold column names. Without a fallback, an unquoted table implies unquoted columns."""
    if options.fold_names:
        return True
    if dialect.supports_column_fallback:
        return False
    if options.table:
        return quote_user_table(dialect, options.table, options) != quote_table(dialect, options.table)
    return options.dbt is not None


def _find_fallback_name(dialect: SqlDialect, name: str, feature_names: list[str]) -> str | None:
    """Return the case-folded `name`, or None if it is unchanged or another of `feature_names` folds to it."""
    folded = fold_identifier(dialect, name)
    if folded == name or any(fold_identifier(dialect, other) == folded for other in feature_names if other != name):
        return None
    return folded


def _reject_shared_columns(dialect: SqlDialect, sources: dict[str, SourceColumn]) -> None:
    if dialect.case_insensitive_names and len({name.lower() for name in sources}) < len(sources):
        names = format_names(name for name in sources if sum(name.lower() == other.lower() for other in sources) > 1)
        raise UnsupportedModelError(f"{dialect.name} cannot tell apart {names}, which differ only in case. Rename one.")
    input_by_column: dict[str, str] = {}
    for name, source in sources.items():
        column = source.column.lower() if dialect.case_insensitive_names else source.column
        other_name = input_by_column.setdefault(column, name)
        if other_name != name:
            raise OptionError(f"The inputs {other_name!r} and {name!r} would both read the column {source.column!r}.")


def _list_input_columns(model: Ensemble, options: EmitOptions) -> list[str]:
    column_map = options.column_map or {}
    return [str(column_map.get(feature.name, feature.name)) for feature in model.inputs]


def sanitize_column_name(dialect: SqlDialect, name: str) -> str:
    """Return `name` with an underscore for each character that the dialect does not allow in a column's name."""
    return re.sub(dialect.invalid_column_characters, "_", name) if dialect.invalid_column_characters else name


def build_sql_outputs(model: Ensemble, dialect: SqlDialect, options: EmitOptions) -> OutputColumns:
    if options.column and sanitize_column_name(dialect, options.column) != options.column:
        raise OptionError(f"--column {options.column!r} is not a valid column name in {dialect.name}.")
    inputs = _list_input_columns(model, options)
    if options.column and options.column.casefold() in map(str.casefold, inputs):
        raise OptionError(f"--column {options.column!r} is already the name of one of the inputs.")
    existing_names = [*model.metadata.columns, *inputs]
    return build_output_columns(model, existing_names, options, partial(sanitize_column_name, dialect))


def build_reason_columns(model: Ensemble, dialect: SqlDialect, options: EmitOptions) -> list[str]:
    inputs = _list_input_columns(model, options)
    outputs = build_sql_outputs(model, dialect, options)
    return build_reason_names(options.reasons, [*model.metadata.columns, *inputs, *outputs.names])


def encode_source_settings(model: Ensemble, dialect: SqlDialect, options: EmitOptions) -> dict[str, str]:
    """Return header settings for the source columns, by 1-based input index, so that `verify` can supply them."""
    sources = resolve_source_columns(model, dialect, options)
    settings = {}
    if any(source.type != "any" for source in sources.values()):
        settings["types"] = ".".join(source.type for source in sources.values())
    for number, (name, source) in enumerate(sources.items(), 1):
        if source.column != name:
            settings[f"input{number}"] = source.column
    return settings


def decode_source_settings(model: Ensemble, settings: Mapping[str, str]) -> dict[str, Any]:
    """Return the emit options that `encode_source_settings` encoded as `settings`."""
    names = [feature.name for feature in model.inputs]
    column_map = {name: settings[f"input{i}"] for i, name in enumerate(names, 1) if f"input{i}" in settings}
    types = dict(zip(names, settings["types"].split("."), strict=False)) if "types" in settings else {}
    options = {"column_map": column_map, "column_types": types, "guards": True}  # The header lists every type.
    return {option: value for option, value in options.items() if value}
