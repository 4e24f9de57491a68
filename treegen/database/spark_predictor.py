"""Prediction on a Spark DataFrame with native column expressions, without collecting it."""

from dataclasses import replace
from typing import Any

from treegen.codegen.outputs import build_output_columns
from treegen.codegen.render import render_artifact
from treegen.codegen.sql.dialects import SPARK
from treegen.codegen.sql.query import build_rule_index_sql, build_score_stages, collect_rule_outputs
from treegen.codegen.sql.scores import build_prediction_sql, build_probabilities_sql
from treegen.codegen.sql.values import format_literal
from treegen.errors import DataError, UnsupportedModelError
from treegen.model.ensemble import Ensemble
from treegen.options import EmitOptions


def predict_spark_frame(model: Ensemble, frame: Any, options: EmitOptions) -> Any:
    from pyspark.sql.functions import expr

    column_names = {name.casefold() for name in frame.columns}
    if missing := [feature.name for feature in model.inputs if feature.name.casefold() not in column_names]:
        raise DataError(f"The table has no column {missing[0]!r}, which the model needs.")
    outputs = build_output_columns(model, frame.columns, options)
    final_stage = {}
    stages = build_score_stages(model.scorer, SPARK, outputs.scores) if outputs.scores else []
    scores = [SPARK.quote_identifier(name) for name in outputs.scores]
    if options.reasons:
        raise UnsupportedModelError("For reasons in Spark, run the query from emit('sql', dialect='spark', reasons=N).")
    if model.is_standalone:
        sql_options = replace(options, expression=True, probabilities=False, rule_number=outputs.rule is not None)
        stages.append({outputs.rule or outputs.prediction: render_artifact(model, "sql", "spark", sql_options).source})
        if outputs.rule:
            rule_numbers = [rule.number for rule in model.tree.rules]
            index = build_rule_index_sql(rule_numbers, outputs.rule)
            for name, values in collect_rule_outputs(model, outputs).items():
                items = ", ".join(format_literal(SPARK, value) for value in values)
                final_stage[name] = SPARK.array_lookup.format(items=items, index=index)
    else:
        final_stage[outputs.prediction] = build_prediction_sql(model, SPARK, scores)
    if outputs.probabilities and scores:
        probabilities = build_probabilities_sql(model.scorer, SPARK, scores)
        final_stage |= dict(zip(outputs.probabilities, probabilities, strict=True))
    for stage in filter(None, (*stages, final_stage)):
        frame = frame.withColumns({name: expr(sql) for name, sql in stage.items()})
    return frame
