"""The commands that emit code, verify it, and score tables."""

import os
import stat
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import treegen
from treegen.cli.flags import FLAG_METAVAR, AsJson, DataPath, ModelPath, OutputOption, with_options
from treegen.cli.terminal import close_progress_bar, print_json, print_lines, write_output
from treegen.cli.training import DialectsOption
from treegen.errors import OptionError
from treegen.options import EmitOptions, ReadOptions, TrainOptions
from treegen.utils.output import check_writable, open_atomic

_OUTPUT_OPTION_NAMES = ("probabilities", "rule_number", "column", "reasons")


@with_options(EmitOptions, TrainOptions, only=[*EmitOptions.__annotations__, "cutoff"])
def emit_code(
    model: ModelPath,
    to: Annotated[
        str,
        typer.Option(
            metavar="LANGUAGE",
            help="python, pandas, sql, json, policy, javascript, typescript, java, csharp, go, rust, c, jsonlogic, "
            "excel, dot, mermaid, or one of your own.",
        ),
    ],
    options: dict[str, Any],
    dialect: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="sqlite, duckdb, postgres, mysql, spark, clickhouse, trino, snowflake, bigquery or sqlserver.",
        ),
    ] = None,
    db: Annotated[
        str | None, typer.Option(metavar="URL", help="Fit the SQL to the names and types of --table in this database.")
    ] = None,
    tests: Annotated[
        bool, typer.Option("--tests", metavar=FLAG_METAVAR, help="Write a standalone test of the code instead.")
    ] = False,
    output: OutputOption = None,
) -> None:
    """Write a model as source code.

    Example: treegen emit model.json --to sql --dialect postgres --table zoo.birds
    """
    if to == "excel" and (output is None or output.suffix.lower() != ".xlsx"):
        raise OptionError("--to excel writes a workbook, so it needs -o FILE.xlsx.")
    write_output(treegen.load(model).emit(to, dialect=dialect, tests=tests, db=db, **options), output, [model])


@with_options(
    TrainOptions,
    EmitOptions,
    only=[*ReadOptions.__annotations__, *EmitOptions.__annotations__, "cutoff"],
    exclude=["table", "view", "replace"],
)
def verify_code(
    model: ModelPath,
    options: dict[str, Any],
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE", help="Generated files. Default: freshly emitted Python, SQL and JSON."),
    ] = None,
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Also run the code on the rows of this table.")
    ] = None,
    to: Annotated[
        list[str] | None,
        typer.Option(metavar="LANGUAGE", help="Emit fresh code in this language, and run it. Repeatable."),
    ] = None,
    dialect: DialectsOption = None,
    db: Annotated[str | None, typer.Option(metavar="URL", help="Run the SQL on this database, read-only.")] = None,
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --db, also score a sample of this table.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run generated code, and compare its outputs with the model's.

    Exits 1 if any row differs, and 2 if something could not be run.

    Example: treegen verify model.json app/predict.py --data new.csv
    """
    import msgspec

    from treegen.cli.summary import format_check_summary

    loaded = treegen.load(model)
    checks = loaded.verify(*files or (), data=data, to=to or (), dialect=dialect or (), db=db, table=table, **options)
    if as_json:
        print_json([msgspec.structs.asdict(check) for check in checks])
    else:
        print_lines(format_check_summary(loaded, checks))
    raise typer.Exit(0 if checks.ok else 1 if checks.failed else 2)


@with_options(TrainOptions, EmitOptions, only=[*ReadOptions.__annotations__, *_OUTPUT_OPTION_NAMES, "cutoff"])
def predict_rows(model: ModelPath, data: DataPath, options: dict[str, Any], output: OutputOption = None) -> None:
    """Add a prediction to each row of a table.

    The result is CSV, unless the name after -o ends in .tsv, .parquet or .jsonl.

    Example: treegen predict model.json new.csv -o scored.csv
    """
    from treegen.data.io.writer import infer_output_format, write_batches
    from treegen.inference.table_predictor import iter_scored_batches

    output = None if str(output) == "-" else output
    if output:
        check_writable(output, [model, data])
    emit_options = EmitOptions.from_kwargs(
        {name: options.pop(name) for name in _OUTPUT_OPTION_NAMES if name in options}
    )
    loaded = treegen.load(model).with_cutoff(options.pop("cutoff", None))
    file_format = infer_output_format(output)
    read_options = ReadOptions.from_kwargs(options)
    is_delimited = file_format in ("csv", "tsv")
    batches = iter_scored_batches(loaded.ensemble, data, read_options, emit_options, escape_formulas=is_delimited)
    if output is None and sys.stderr.isatty() and not stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
        close_progress_bar()  # Standard output may be the terminal, or a pipe that leads to it.
    with open_atomic(output) if output else nullcontext(sys.stdout.buffer) as stream:
        write_batches(batches, stream, file_format)
