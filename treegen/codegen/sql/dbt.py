"""SQL as a dbt model, which dbt passes through Jinja before the engine sees it."""

import re
from dataclasses import replace

import jinja2.sandbox

from treegen.codegen.sql.dialects import SqlDialect
from treegen.errors import OptionError, UnsupportedModelError

# A brace that would open a tag, and a carriage return, which Jinja would turn into a line feed.
_JINJA_UNSAFE_PATTERN = re.compile(r"\{(?=[{%#])|\r")
_SOURCE_PATTERN = re.compile(r"""source\(\s*['"]?([\w.-]+)['"]?\s*,\s*['"]?([\w.-]+)['"]?\s*\)""")


def format_ref(name: str) -> str:
    if match := _SOURCE_PATTERN.fullmatch(name):
        return "{{ source('" + "', '".join(match.groups()) + "') }}"
    if not re.fullmatch(r"[\w.-]+", name):
        raise OptionError(f"--dbt takes the name of a dbt model or seed, or source(SOURCE,TABLE); got {name!r}.")
    return "{{ ref('" + name + "') }}"


def escape_jinja(sql: str) -> str:
    """Return a Jinja template that renders to exactly `sql`."""
    return _JINJA_UNSAFE_PATTERN.sub(lambda match: "{{ " + repr(match[0]) + " }}", sql)


def to_dbt_dialect(dialect: SqlDialect) -> SqlDialect:
    """Return `dialect` with Jinja escapes in identifiers, where SQL has none. Strings and comments contain no tags."""
    return replace(dialect, quote_identifier=lambda name: escape_jinja(dialect.quote_identifier(name)))


def compile_model(source_text: str) -> str:
    """Return the SQL that dbt would compile `source_text` to, with a placeholder name for the source table."""
    environment = jinja2.sandbox.SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    try:
        return environment.from_string(source_text).render(
            ref=lambda *_, **__: "scored_rows", source=lambda *_: "scored_rows", config=lambda *_, **__: ""
        )
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
        raise UnsupportedModelError(f"Only dbt can compile this model ({error}). Verify its output.") from None
