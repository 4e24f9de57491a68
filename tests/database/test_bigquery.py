"""BigQuery's dialect on ZetaSQL, the open-source evaluator of its language."""

import datetime as dt

import pytest

from tests import conformance
from tests.database import test_value_types
from tests.database.test_engines import train_class_per_value
from tests.ensembles import make_random_ensemble
from tests.support import require_package
from treegen.codegen.sql.dialects import BIGQUERY


@pytest.fixture(scope="module")
def run_query():
    """Return a function that runs a query and returns its rows."""
    require_package("zetasql")
    from zetasql.api import CatalogBuilder, PreparedQuery
    from zetasql.types import AnalyzerOptions, LanguageOptions, ProductMode, ZetaSQLBuiltinFunctionOptions

    language = LanguageOptions.maximum_features()
    language.product_mode = ProductMode.PRODUCT_EXTERNAL  # The types that BigQuery has.
    functions = ZetaSQLBuiltinFunctionOptions(language_options=language)
    catalog = CatalogBuilder("scratch").with_builtin_functions(functions).build()

    def run_query(sql):
        # COLLATE(text, '') is specific to BigQuery. No text here has a collation, so it would be a no-op.
        sql = sql.replace("COLLATE(", "CONCAT(")
        builder = PreparedQuery.builder().set_sql(sql).set_catalog(catalog)
        with builder.set_analyzer_options(AnalyzerOptions(language_options=language)).prepare() as query:
            content = query.execute().content
        return [row.cell for row in content.table_data.row] if content and content.table_data else []

    return run_query


def build_scoring_queries(model, column_type, texts):
    cells = [f"CAST({'NULL' if text is None else BIGQUERY.quote_string(text)} AS {column_type})" for text in texts]
    table = " UNION ALL ".join(f"SELECT {index} AS id, {cell} AS x" for index, cell in enumerate(cells))
    select = model.emit("sql", dialect="bigquery", table="birds")
    expression = model.emit("sql", dialect="bigquery", expression=True)
    return [
        f"WITH birds AS ({table}) SELECT prediction FROM ({select}) ORDER BY id",
        f"WITH birds AS ({table}) SELECT {expression} FROM birds ORDER BY id",
    ]


def assert_predictions(run_query, model, column_type, texts, parsed_values=None):
    expected = [model.predict({"x": value}) for value in parsed_values or texts]
    for query in build_scoring_queries(model, column_type, texts):
        assert [row[0].string_value for row in run_query(query)] == expected


def assert_rejected(run_query, model, column_type, texts):
    for text in texts:
        for query in build_scoring_queries(model, column_type, [text]):
            with pytest.raises(Exception, match="x is not"):
                run_query(query)


@pytest.mark.parametrize("name", conformance.TABLES)
def test_conformance(run_query, name):
    model, _ = conformance.train_on_table(name)
    assert run_query(model.emit("sql", dialect="bigquery", tests=True)) == []


def test_staged_scores_reasons_and_typed_inputs_match_model(run_query, monkeypatch):
    monkeypatch.setattr("treegen.codegen.sql.scores._MAX_TREES_PER_STAGE", 4)
    for model in (make_random_ensemble("scorecard number", 1, leaves=4), conformance.train_on_table("boundary")[0]):
        assert run_query(model.emit("sql", dialect="bigquery", tests=True, reasons=2, typed=True, strict=True)) == []


def test_dates_are_parsed_or_rejected(run_query):
    model = train_class_per_value(
        [dt.datetime(2021, 5, 1), dt.datetime(2021, 5, 1, 9, 59, 59), dt.datetime(2021, 5, 1, 10), None]
    )
    texts = ["2021-05-01", "2021-05-01 10:00", " 2021-05-01T09:59:59.9999999 ", "2021-05-01 15:29:59+0530", "", None]
    assert_predictions(run_query, model, "STRING", [*texts, "2021-05-01T05:00-05", "2021-05-01T10:00Z"])
    assert_predictions(run_query, model, "DATE", ["2021-05-01", "2021-05-02", None])
    assert_predictions(run_query, model, "DATETIME", ["2021-05-01 09:59:59.5", "2021-05-01 10:00:00"])
    assert_predictions(run_query, model, "TIMESTAMP", ["2021-05-01 04:59:59-05", "2021-05-01 10:00:00+00"])
    assert_rejected(run_query, model, "STRING", ["2021-5-1", "2021-02-30", "2021-05-01 10:00:00 UTC"])


def test_numbers_are_parsed_or_rejected(run_query):
    model = train_class_per_value([0, 0.3, 0.30000000000000004, 1, 2.0**53, 2.0**53 + 2, None])
    assert_predictions(run_query, model, "BOOL", ["true", "false", None], [True, False, None])
    assert_predictions(run_query, model, "FLOAT64", ["0.3", "0.30000000000000004", "nan", "inf", "-inf", "5e-324"])
    assert_predictions(run_query, model, "INT64", [str(2**53 + 1), str(2**53 + 2)])
    assert_predictions(run_query, model, "NUMERIC", ["0.3", "1"])
    assert_predictions(run_query, model, "STRING", [" 1 ", ".3", "+4.", "1E300", "", "NaN", "-Infinity"])
    assert_rejected(run_query, model, "STRING", ["true", "0x10", "12,5"])


def test_months_and_times_are_parsed_or_rejected(run_query):
    months = train_class_per_value(test_value_types.MONTHS)
    clocks = train_class_per_value(test_value_types.CLOCKS)
    assert_predictions(run_query, months, "STRING", test_value_types.MONTH_TEXTS)
    assert_predictions(run_query, months, "DATE", ["2020-12-31", "2021-01-01"])
    assert_rejected(run_query, months, "STRING", test_value_types.INVALID_MONTHS)
    assert_predictions(run_query, clocks, "STRING", test_value_types.CLOCK_TEXTS)
    assert_predictions(run_query, clocks, "TIME", ["00:00:59.999999", "18:00:00"])
    assert_rejected(run_query, clocks, "STRING", test_value_types.INVALID_CLOCKS)
    assert_rejected(run_query, clocks, "INTERVAL", ["0-0 1 2:0:0"])


def test_grouped_numbers_and_booleans_for_yes_no_are_rejected(run_query):
    numbers = test_value_types.with_decimal_comma(train_class_per_value([1.5, 9.5, 9500.5]))
    assert_rejected(run_query, numbers, "STRING", test_value_types.GROUPED_NUMBERS)
    assert_predictions(run_query, numbers, "STRING", test_value_types.UNGROUPED_NUMBERS)
    assert_predictions(run_query, numbers, "NUMERIC", ["9.125"], [9.125])
    assert_rejected(run_query, train_class_per_value(["no", "yes"]), "BOOL", ["true", "false"])
