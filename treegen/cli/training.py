"""The commands that train a model on a table, or import one from another library."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import treegen
from treegen.cli.flags import AsJson, DataPath, OutputModelOption, TargetOption, with_options
from treegen.cli.terminal import print_json, print_lines
from treegen.errors import format_plural
from treegen.options import EmitOptions, ReadOptions, TrainOptions
from treegen.utils.output import check_writable

TrainDataArgument = Annotated[
    str | None,
    typer.Argument(metavar="DATA", help="A table, a pattern such as 'rows/*.parquet', or - for standard input."),
]
TrainDbOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Train on the --table of this database, in place of DATA.")
]
DialectsOption = Annotated[
    list[str] | None, typer.Option("--dialect", metavar="NAME", help="The SQL dialect, such as postgres. Repeatable.")
]
_GAINS_OPTION_NAMES = ("task", "weight", "class_weight", "features", "ignore", "kind", "keep_spellings")


@with_options(TrainOptions, EmitOptions)
def build_model(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The directory to write to.")],
    options: dict[str, Any],
    data: Annotated[
        str | None, typer.Argument(metavar="DATA", help="A table to train on, or a model file or a policy.")
    ] = None,
    target: Annotated[str | None, typer.Option("--target", "-t", metavar="COL", help="The column to predict.")] = None,
    rows: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="For a model or a policy, also verify these rows.")
    ] = None,
    db: TrainDbOption = None,
    dialect: DialectsOption = None,
    to: Annotated[
        list[str] | None, typer.Option(metavar="LANGUAGE", help="Also write this language, as `emit` does. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a model or take a saved one, write it as Python, SQL and JSON rules, and prove that each matches it.

    Example: treegen build penguins.csv --target species -o out/
    """
    from treegen.cli.summary import build_json_summary, format_check_summary, format_model_summary

    model, checks, files = treegen.build(
        data, target, output, db=db, dialect=dialect or (), to=to or (), rows=rows, **options
    )
    if as_json:
        print_json(build_json_summary(model) | {"files": files})
    else:
        print_lines([*format_model_summary(model), *format_check_summary(model, checks)])
        print_lines([f"Wrote       {', '.join(map(str, files))}"] if files else [])
    if checks.failed:
        print("Nothing was written, because generated code differs from the model.", file=sys.stderr)
        raise typer.Exit(1)


@with_options(TrainOptions)
def train_model(
    target: TargetOption,
    output: OutputModelOption,
    options: dict[str, Any],
    data: TrainDataArgument = None,
    db: TrainDbOption = None,
    table: Annotated[str | None, typer.Option(metavar="NAME", help="With --db, the table to train on.")] = None,
    as_json: AsJson = False,
) -> None:
    """Train a tree or a scorecard and save it.

    Example: treegen train penguins.csv --target species --max-leaves 4 -o model.json
    """
    from treegen.cli.summary import build_json_summary, format_model_summary

    check_writable(output, [data, *list_database_files(db)])
    model = treegen.train(data, target, db=db, table=table, **options)
    model.save(output)
    if as_json:
        print_json(build_json_summary(model) | {"files": [output]})
    else:
        print_lines([*format_model_summary(model), f"Wrote       {output}"])


def list_database_files(url: str | None) -> list[str]:
    """Return the file paths that the database `url` may name, which must not be overwritten either."""
    from treegen.database.url import DatabaseUrl

    return [str(path) for path in DatabaseUrl.parse(url).candidate_paths] if url else []


@with_options(TrainOptions, only=[*ReadOptions.__annotations__, *_GAINS_OPTION_NAMES])
def list_gains(
    data: DataPath,
    target: TargetOption,
    options: dict[str, Any],
    where: Annotated[
        list[str] | None, typer.Option(metavar="COL=VALUE", help="Only these rows. Also <=, >, !=.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a split on each feature would gain, to check a choice by hand.

    Example: treegen gains penguins.csv --target species --where island=Dream
    """
    from treegen.analysis.tables import format_text_table
    from treegen.model.formatting import format_value

    frame = treegen.gains(data, target, where or (), **options)
    records = [
        {key: None if value != value else value for key, value in row.items()}
        for row in frame.reset_index().to_dict("records")
    ]
    if as_json:
        print_json(frame.attrs | {"features": records})
        return
    totals = [f"{name} {value:,}" if name == "rows" else f"{name} {value:.4f}" for name, value in frame.attrs.items()]
    print_lines([", ".join(totals)])
    rows = [record | {"feature": format_value(record["feature"])} for record in records]
    cells = [[f"{value:.4f}" if isinstance(value, float) else value or "" for value in row.values()] for row in rows]
    print_lines(format_text_table(["feature", *frame.columns], cells))


@with_options(ReadOptions)
def import_model(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What the library's save_model wrote.")],
    output: OutputModelOption,
    options: dict[str, Any],
    target: Annotated[
        str | None, typer.Option("--target", "-t", metavar="COL", help="The name of the column that it predicts.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option(metavar="A,B", help="The labels of the classes 0, 1 and so on, in that order.")
    ] = None,
    event: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The positive class. Default: the rarer of two.")
    ] = None,
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Also check the import on the rows of this table.")
    ] = None,
) -> None:
    """Convert a LightGBM, XGBoost or CatBoost model, and check it against that library.

    Example: treegen import churn.txt --target churn --classes no,yes -o model.json
    """
    from treegen.api.model import Model
    from treegen.importers.importer import ImportRequest, import_file

    check_writable(output, [file, data])
    request = ImportRequest.from_arguments(target, classes.split(",") if classes else None, event, data, options)
    model = Model(import_file(file, request))
    model.save(output)
    size = f"{format_plural(model.n_trees, 'tree')} with {format_plural(model.n_leaves, 'leaf', 'leaves')}"
    print_lines([f"Imported {size}, over {format_plural(len(model.inputs), 'column')}."])
    for check in model.ensemble.metadata.checks:
        rows = f" and {format_plural(check.rows, 'row')}" if check.rows else ""
        print_lines([f"It agrees with {check.engine} on {format_plural(check.probes, 'probe')}{rows}."])
        print_lines(f"  {detail}" for detail in check.details)
    if model.event is not None:
        print_lines([f"The event is {model.event!r}. Reasons and cutoffs refer to it, and --event chooses another."])
    elif len(model.classes) == 2:
        hint = "The model does not record which class is the rarer. For reasons and cutoffs, import it with --event."
        print_lines([hint])
