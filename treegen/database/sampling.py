"""Sampling of a table that is too large to fetch."""

from dataclasses import fields, replace

from treegen.data.table import Table
from treegen.database.relation import Relation
from treegen.database.sql_functions import SQL_FUNCTIONS
from treegen.errors import OptionError
from treegen.options import ReadOptions, TrainOptions

MAX_SAMPLE_ROWS = 500_000

_PRIME = 2**31 - 1
_STRIDE = 1_327_217_885  # _PRIME / golden ratio. Its multiples are evenly spread, even over periodic rows.


def fetch_sample(relation: Relation, options: TrainOptions) -> Table:
    """Fetch a uniform sample of the rows of `relation`.

    If the engine has a row hash, the sample depends only on the rows and `options.seed`. Duplicate rows have the same
    hash, so they are also numbered: otherwise a sample would include all copies of a row or none.
    """
    read_options = {option.name for option in fields(ReadOptions)}
    if relation.csv_pattern and (unsupported := options.get_non_defaults().keys() & read_options):
        flag = "--" + min(unsupported).replace("_", "-")
        raise OptionError(f"{flag} cannot be used when the engine samples the files. Pass --pushdown never.")
    engine = relation.engine
    sample_size = max(1, min(MAX_SAMPLE_ROWS, engine.max_fetch_cells // len(relation.columns)))
    aliases = ", ".join(f"treegen_{index}" for index in range(len(relation.columns)))
    columns = ", ".join(f"{sql} AS treegen_{index}" for index, sql in enumerate(relation.columns.values()))
    if engine.dialect.name in SQL_FUNCTIONS:
        row_hash = SQL_FUNCTIONS[engine.dialect.name].row_hash.format(columns=aliases, seed=options.seed)
        row_key = f"{row_hash} % {_PRIME} + ROW_NUMBER() OVER (PARTITION BY {row_hash} ORDER BY {row_hash})"
    else:
        row_key = f"{options.seed % _PRIME} + ROW_NUMBER() OVER ()"
    subquery = f"SELECT {aliases}, {row_key} AS treegen_row FROM (SELECT {columns} FROM {relation.sql}) AS stored_rows"
    predicate = f"treegen_row % {_PRIME} * {_STRIDE} % {_PRIME} < {_PRIME * sample_size // relation.n_rows}"
    table = engine.fetch_table(f"SELECT {aliases} FROM ({subquery}) AS numbered WHERE {predicate}")
    return replace(table, names=tuple(relation.columns), raw_names=tuple(relation.columns))
