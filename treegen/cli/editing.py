"""The commands that change a model without training it again."""

from pathlib import Path
from typing import Annotated, Any

import typer

import treegen
from treegen.cli.flags import (
    FLAG_METAVAR,
    AsJson,
    DbOption,
    DbTableOption,
    ModelPath,
    OptionalData,
    OutputModelOption,
    with_options,
)
from treegen.cli.terminal import print_json, print_lines
from treegen.cli.training import list_database_files
from treegen.errors import OptionError
from treegen.options import ReadOptions, TrainOptions
from treegen.utils.logging import collect_warnings
from treegen.utils.output import check_writable


@with_options(ReadOptions)
def compile_policy(
    policy: Annotated[
        Path,
        typer.Argument(
            metavar="POLICY", help="Rules as text, or a decision table in CSV or Excel.", show_default=False
        ),
    ],
    output: OutputModelOption,
    options: dict[str, Any],
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="A table to check the columns and count the rows by.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a model from a policy: rules that you wrote, or edited after `emit --to policy`.

    Example: treegen compile credit.policy --data loans.csv -o model.json
    """
    from treegen.cli.summary import build_json_summary, format_model_summary

    check_writable(output, [policy, data])
    model = treegen.compile(policy, data, **options)
    if model.kind == "policy":
        from treegen.policy.loader import load_policy

        with collect_warnings(propagate=False):
            check_writable(output, [load_policy(policy, ReadOptions.from_kwargs({} if data else options)).inner_source])
    model.save(output)
    if as_json:
        print_json(build_json_summary(model) | {"files": [output]})
    else:
        print_lines([*format_model_summary(model), f"Wrote       {output}"])


@with_options(TrainOptions, only=[*ReadOptions.__annotations__, "cutoff"])
def refresh_model(
    model: ModelPath,
    output: OutputModelOption,
    options: dict[str, Any],
    data: OptionalData = None,
    db: DbOption = None,
    table: DbTableOption = None,
    intercept_only: Annotated[
        bool, typer.Option("--intercept-only", metavar=FLAG_METAVAR, help="Fit only a scorecard's starting points.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Keep a model's rules, and estimate their probabilities or points again from new data.

    Example: treegen refresh model.json this_year.csv -o refreshed.json
    """
    from treegen.analysis.rule_changes import compute_rule_changes, format_rule_changes
    from treegen.cli.summary import build_json_summary

    check_writable(output, [model, data, *list_database_files(db)])
    loaded = treegen.load(model)
    new = loaded.refresh(data, db=db, table=table, intercept_only=intercept_only, **options)
    new.save(output)
    if as_json:
        changes = [change._asdict() for change in compute_rule_changes(loaded.ensemble, new.ensemble)]
        print_json(build_json_summary(new) | {"changes": changes, "files": [output]})
    else:
        print_lines([*format_rule_changes(loaded.ensemble, new.ensemble), f"Wrote       {output}"])


def set_cutoff(
    model: ModelPath,
    output: OutputModelOption,
    probability: Annotated[float | None, typer.Argument(metavar="P", help="The cutoff, such as 0.3.")] = None,
    as_option: Annotated[float | None, typer.Option("--cutoff", metavar="P", help="The same, as an option.")] = None,
) -> None:
    """Save a model that predicts the event where its probability is at least P. Nothing is retrained.

    Example: treegen cutoff model.json 0.3 -o cautious.json
    """
    if (probability is None) == (as_option is None):
        raise OptionError("Give exactly one of P and --cutoff, such as 0.3. `evaluate` compares cutoffs.")
    check_writable(output, [model])
    new = treegen.load(model).with_cutoff(as_option if probability is None else probability)
    new.save(output)
    print_lines([str(new), f"Wrote       {output}"])
