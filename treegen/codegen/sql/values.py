"""SQL literals and inline tables."""

import math
from typing import Any

from treegen.codegen.sql.dialects import SqlDialect
from treegen.codegen.sql.inputs import quote_name, quote_text


def format_literal(dialect: SqlDialect, value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, bool):
        return dialect.booleans[value]
    if isinstance(value, float):
        if math.isfinite(value):
            return dialect.format_double(value)
        return dialect.nan if math.isnan(value) else dialect.infinity if value > 0 else "-" + dialect.infinity
    return quote_text(dialect, value) if isinstance(value, str) else str(value)


def format_inline_table(dialect: SqlDialect, columns: dict[str, list[Any]], alias: str) -> str:
    """Format `columns` as an inline table named `alias`. Each column holds values of one type, or None."""
    names = [quote_name(dialect, name) for name in columns]
    literals = []
    for column in columns.values():
        value_type = next((type(value) for value in column if value is not None), str)
        type_index = {bool: 3, int: 2, float: 1}.get(value_type, 0)
        null = f"CAST(NULL AS {dialect.type_names[type_index]})"
        literals.append([null if (text := format_literal(dialect, value)) == "NULL" else text for value in column])
    rows = [", ".join(row) for row in zip(*literals, strict=True)]
    if not dialect.values_table:
        rows[0] = ", ".join(f"{column[0]} AS {name}" for column, name in zip(literals, names, strict=True))
        return "(\n  SELECT " + "\n  UNION ALL SELECT ".join(rows) + f"\n) AS {alias}"
    aliased_columns = ", ".join(f"c{number} AS {name}" for number, name in enumerate(names, 1))
    rows_sql = ",".join(f"\n  ({row})" for row in rows) + "\n"
    return dialect.values_table.format(rows=rows_sql, alias=alias, names=", ".join(names), columns=aliased_columns)
