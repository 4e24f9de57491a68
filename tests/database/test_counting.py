"""Evaluation, rule and drift statistics are the same in a SQL engine as in memory."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from tests.analysis.test_drift import make_loans, train_loan_model
from treegen.codegen.sql.dialects import get_dialect
from treegen.codegen.sql.values import format_inline_table


def load_table(database, rows):
    columns = {name: [None if pd.isna(value) else value for value in rows[name].tolist()] for name in rows}
    engine = " ENGINE = MergeTree ORDER BY tuple()" if database.dialect == "clickhouse" else ""
    table = format_inline_table(get_dialect(database.dialect), columns, "t")
    using = " USING parquet" if database.dialect == "spark" else ""
    database.run(f"CREATE TABLE birds{engine}{using} AS SELECT * FROM {table}")


def flatten_values(value):
    """Return the scalars in nested dicts, lists and tuples."""
    if isinstance(value, dict):
        return [scalar for item in value.values() for scalar in flatten_values(item)]
    return [scalar for item in value for scalar in flatten_values(item)] if isinstance(value, list | tuple) else [value]


def test_engine_aggregates_match_in_memory_aggregates(database):
    rows = make_loans(300, 5)
    rows["opened"] = rows.opened.dt.strftime("%Y-%m-%d")
    rows.loc[::4, "region"] = "SOUTH"
    rows.loc[::9, ["default", "loss"]] = np.nan
    load_table(database, rows)
    for target in ("default", "loss"):
        model = train_loan_model(target, max_leaves=12)
        source = {"db": database.url, "table": "birds"}
        pairs = [(model.evaluate(rows, by="region"), model.evaluate(by="region", **source))]
        pairs += zip(model.rules(rows), model.rules(**source), strict=True)
        if target == "default":
            pairs.append((model.monitor(rows), model.monitor(**source)))
        for in_memory, in_engine in pairs:
            expected, actual = (asdict(result) | {"basis": "", "text": ""} for result in (in_memory, in_engine))
            for record in (*expected.get("inputs", ()), *actual.get("inputs", ())):
                record["new_values"] = len(record["new_values"])
            assert flatten_values(actual) == [
                pytest.approx(v, rel=1e-9) if isinstance(v, float) else v for v in flatten_values(expected)
            ]
