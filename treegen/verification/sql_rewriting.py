"""Replacement of the source table in generated SQL, which may have been edited since."""

from functools import lru_cache
from typing import Any

from treegen.codegen.render import GeneratedArtifact
from treegen.codegen.sql import dbt
from treegen.codegen.sql.dialects import get_dialect
from treegen.codegen.sql.functions import get_function_syntax
from treegen.codegen.sql.identifiers import tokenize_sql
from treegen.errors import TreegenError
from treegen.verification.batches import ArtifactRunError


def replace_source_table(artifact: GeneratedArtifact, rows: str, output: str) -> str:
    """Return the query of `artifact` with `rows` as its table. `output` is the column alias for a bare expression."""
    try:
        source = artifact.source if artifact.options.dbt is None else dbt.compile_model(artifact.source)
        if artifact.options.function:
            source = _extract_function_body(source, str(artifact.dialect))
        fragments = _split_at_source_table(source, str(artifact.dialect), artifact.options.expression)
    except TreegenError as error:
        raise ArtifactRunError(str(error)) from None
    if len(fragments) == 1:
        return f"SELECT t.*,\n{fragments[0]}\nAS {output} FROM {rows}"
    return rows.join(fragments)


@lru_cache(maxsize=1)
def _extract_function_body(source: str, dialect: str) -> str:
    """Return the expression of a CREATE FUNCTION. The connection is read-only, so the function is never created."""
    keyword = get_function_syntax(get_dialect(dialect)).body_keyword
    for token in tokenize_sql(source, get_dialect(dialect)):
        if source[token.start : token.end + 1].upper() == keyword:
            return source[token.end + 1 :]
    raise ArtifactRunError(f"The function has no {keyword}, so its body cannot be found.")


@lru_cache(maxsize=1)  # One artifact runs on many batches.
def _split_at_source_table(source: str, dialect: str, is_expression: bool) -> tuple[str, ...]:
    """Return the text between the occurrences of `<table> AS t`. A bare expression has no table, so is one fragment."""
    tokens = tokenize_sql(source, get_dialect(dialect))
    token_types = [token.token_type.name for token in tokens]
    first = 0
    last = len(tokens)
    while last and token_types[last - 1] == "SEMICOLON":
        last -= 1
    if last and token_types[0] == "DROP" and "SEMICOLON" in token_types[:last]:
        first = token_types.index("SEMICOLON") + 1
    if last and token_types[first] == "CREATE" and "ALIAS" in token_types[first : last - 1]:  # ALIAS is the keyword AS.
        first = token_types.index("ALIAS", first) + 1
    start = tokens[first - 1].end + 1 if first else 0
    end = tokens[last].start if last < len(tokens) else len(source)
    opening = token_types[first:last][:2]
    if is_expression or opening[:1] == ["CASE"] or (opening[:1] == ["L_PAREN"] and "SELECT" not in opening):
        return (source[start:end],)
    spans = []
    for index in range(first, last):
        if token_types[index] == "FROM" and (alias := _find_table_alias(tokens, index + 1, last)):
            spans.append((tokens[index].end + 1, alias.end + 1))
    if not spans:
        raise ArtifactRunError("The query no longer reads `FROM <table> AS t`, so its table cannot be replaced.")
    fragments = []
    for span_start, span_end in spans:
        if source[span_start:span_end].split() == source[slice(*spans[-1])].split():
            fragments.append(source[start:span_start] + " ")
            start = span_end
    return (*fragments, source[start:end])


def _find_table_alias(tokens: list[Any], index: int, last: int) -> Any:
    """Return the alias token `t` if a table name with that alias starts at `tokens[index]`, or else None."""
    if index < last and tokens[index].token_type.name == "L_PAREN":
        return None
    index += 1
    while index < last and tokens[index].token_type.name == "DOT":
        index += 2
    if index < last and tokens[index].token_type.name == "ALIAS":
        index += 1
    if index < last and tokens[index].token_type.name == "VAR" and tokens[index].text.lower() == "t":
        return tokens[index]
    return None
