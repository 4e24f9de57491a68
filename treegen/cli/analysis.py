"""The commands that describe, evaluate and compare saved models."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import treegen
from treegen import limits
from treegen.cli import flags
from treegen.cli.flags import FLAG_METAVAR, AsJson, DbOption, DbTableOption, ModelPath, OptionalData, with_options
from treegen.cli.terminal import format_json, print_json, print_lines, write_output
from treegen.errors import OptionError, UnsupportedModelError, build_not_found_error
from treegen.options import EmitOptions, ReadOptions, TrainOptions
from treegen.utils.output import check_writable

HoldoutDataOption = Annotated[
    str | None, typer.Option("--data", metavar="DATA", help="Rows that the model was not trained on.")
]
TimeoutOption = Annotated[float, typer.Option(metavar="SECONDS", help="How long the solver may search.")]
OutputFileOption = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
_with_read_options_and_cutoff = with_options(TrainOptions, only=[*ReadOptions.__annotations__, "cutoff"])


@_with_read_options_and_cutoff
def list_rules(
    model: ModelPath,
    options: dict[str, Any],
    data: HoldoutDataOption = None,
    db: DbOption = None,
    table: DbTableOption = None,
    layout: Annotated[
        str | None,
        typer.Option("--format", metavar="WORD", help="text, tree, markdown or csv. Default: by the suffix of -o."),
    ] = None,
    sort: Annotated[str, typer.Option(metavar="WORD", help="rule, support, confidence, lift or rate.")] = "rule",
    predicting: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="CLASS", help="List only the rules that predict this class. Repeatable."),
    ] = None,
    output: flags.OutputOption = None,
    as_json: AsJson = False,
) -> None:
    """List the rules, each with its support, confidence and lift.

    Example: treegen rules model.json --class Gentoo --sort support --data held_out.csv
    """
    layout = _resolve_layout(layout, output, as_json=as_json)
    reports = treegen.load(model).rules(data, sort=sort, predicting=predicting or (), db=db, table=table, **options)
    text = (
        format_json(list(map(_to_json_dict, reports + reports.averages))) if layout is None else reports.format(layout)
    )
    write_output(text, output, [model, data])


def _to_json_dict(record: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(record).items() if name not in ("text", "answer")}


@with_options(ReadOptions)
def list_bins(
    model: ModelPath,
    options: dict[str, Any],
    data: HoldoutDataOption = None,
    db: DbOption = None,
    table: DbTableOption = None,
    layout: Annotated[
        str | None, typer.Option("--format", metavar="WORD", help="text or csv. Default: by the suffix of -o.")
    ] = None,
    output: flags.OutputOption = None,
    as_json: AsJson = False,
) -> None:
    """List each band of a scorecard, with its rows, event rate, WoE, IV and points.

    Example: treegen bins card.json --data held_out.csv -o bins.csv
    """
    from treegen.analysis.band_counts import compute_bin_table

    layout = _resolve_layout(layout, output, as_json=as_json)
    bins = compute_bin_table(treegen.load(model).ensemble, data, db, table, ReadOptions.from_kwargs(options))
    records = [{name: None if cell != cell else cell for name, cell in asdict(item).items()} for item in bins]
    write_output(format_json(records) if layout is None else bins.format(layout), output, [model, data])


def _resolve_layout(layout: str | None, output: Path | None, *, as_json: bool) -> str | None:
    """Return `layout`, or else the one that the suffix of `output` implies. None means JSON."""
    if as_json and layout:
        raise OptionError(f"--json and --format {layout} ask for two formats. Give one.")
    suffix = output.suffix.lower() if output else ""
    if as_json or (layout is None and suffix == ".json"):
        return None
    return layout or {".csv": "csv", ".md": "markdown"}.get(suffix, "text")


def list_sizes(model: ModelPath, as_json: AsJson = False) -> None:
    """Show the score at each number of rules, to pick one for --max-leaves.

    Example: treegen sizes model.json
    """
    from treegen.analysis.tables import format_text_table
    from treegen.analysis.text import build_pruning_table

    loaded = treegen.load(model)
    if not loaded.ensemble.metadata.sizes:
        raise UnsupportedModelError("This model has no table of sizes. Train it with --prune cv or --complexity.")
    if as_json:
        print_json(loaded.sizes)
    else:
        print_lines(format_text_table(*build_pruning_table(loaded.ensemble.metadata)))


@_with_read_options_and_cutoff
def explain_row(
    model: ModelPath,
    options: dict[str, Any],
    values: Annotated[
        list[str] | None, typer.Argument(metavar="COL=VALUE|DATA", help="Nothing after = means missing.")
    ] = None,
    data: Annotated[str | None, typer.Option("--data", metavar="DATA", help="A table that holds the row.")] = None,
    row: Annotated[int | None, typer.Option(metavar="N", help="The row of the table, from 1.")] = None,
    toward: Annotated[str | None, typer.Option(metavar="CLASS", help="The other class to aim for.")] = None,
    as_json: AsJson = False,
) -> None:
    """Explain one row's prediction, and what would change it.

    Example: treegen explain model.json island=Dream bill_length_mm=47 flipper_length_mm=195
    """
    loaded = treegen.load(model).with_cutoff(options.pop("cutoff", None))
    values = values or []
    if data is None and len(values) == 1 and ("=" not in values[0] or os.path.isfile(values[0])):
        data = values.pop()
    if data and values:
        raise OptionError(f"Give either a table or COL=VALUE pairs, not both; got {data!r} and {values[0]!r}.")
    columns = [*loaded.features, *loaded.ensemble.metadata.columns]
    source = data or dict(_parse_column_value(text, columns) for text in values)
    explanation = loaded.explain(source, row=row, toward=toward, **options)
    if as_json:
        print_json(_to_json_dict(explanation))
    else:
        print_lines([str(explanation)])


def _parse_column_value(text: str, columns: list[str]) -> tuple[str, str]:
    """Split `text` into a column and a value. A name in `columns` may itself contain "="."""
    for name in sorted(columns, key=len, reverse=True):
        if text.startswith(name + "="):
            return name, text[len(name) + 1 :]
    raise build_not_found_error("column", text.partition("=")[0], columns)


@_with_read_options_and_cutoff
def evaluate_model(
    model: ModelPath,
    options: dict[str, Any],
    data: OptionalData = None,
    db: DbOption = None,
    table: DbTableOption = None,
    by: Annotated[str | None, typer.Option(metavar="COL", help="Also score each group of this column.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on rows whose target is known.

    Example: treegen evaluate model.json held_out.csv --by sex
    """
    evaluation = treegen.load(model).evaluate(data, by=by, db=db, table=table, **options)
    if as_json:
        print_json(asdict(evaluation))
    else:
        print_lines([str(evaluation)])


@with_options(ReadOptions)
def monitor_drift(
    model: ModelPath,
    options: dict[str, Any],
    data: OptionalData = None,
    db: DbOption = None,
    table: DbTableOption = None,
    by: Annotated[
        str | None, typer.Option(metavar="COL", help="Also give a row for each period in this column.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", metavar=FLAG_METAVAR, help="List every rule, however many.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check that new rows are still like the training rows. They need no target. Exits 1 on drift.

    Example: treegen monitor model.json this_month.csv
    """
    drift = treegen.load(model).monitor(data, by=by, db=db, table=table, **options)
    if as_json:
        print_json({"drifted": drift.drifted} | asdict(drift))
    else:
        print_lines(drift.lines(everything=everything))
    raise typer.Exit(1 if drift.drifted else 0)


@with_options(EmitOptions, only=["templates"])
def plot_model(
    model: ModelPath,
    output: OutputFileOption,
    options: dict[str, Any],
    depth: Annotated[
        int | None, typer.Option("--depth", "--max-depth", metavar="N", help="Stop at this depth.")
    ] = None,
) -> None:
    """Draw the tree, or a scorecard's points, as .svg or .png.

    Example: treegen plot model.json -o tree.svg --depth 3
    """
    check_writable(output, [model])
    treegen.load(model).plot(output, depth=depth, **options)


@with_options(TrainOptions, EmitOptions, only=[*ReadOptions.__annotations__, "cutoff", "templates"])
def write_report(
    model: ModelPath,
    output: OutputFileOption,
    options: dict[str, Any],
    data: HoldoutDataOption = None,
    by: Annotated[str | None, typer.Option(metavar="COL", help="Compare the groups of this column of --data.")] = None,
    claims: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Prove the claims in this file, and list them.")
    ] = None,
) -> None:
    """Write one offline HTML page for an auditor.

    Example: treegen report model.json --data held_out.csv -o report.html
    """
    check_writable(output, [model, data])
    treegen.load(model).report(output, data=data, by=by, claims=claims or (), **options)


@with_options(ReadOptions)
def diff_models(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A model file.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The model file to compare it with.")],
    options: dict[str, Any],
    data: Annotated[str | None, typer.Option("--data", metavar="DATA", help="Count the rows that change.")] = None,
    answers_only: Annotated[
        bool, typer.Option("--answers-only", metavar=FLAG_METAVAR, help="Ignore changes in the probabilities.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", metavar=FLAG_METAVAR, help="List every difference, however many.")
    ] = False,
    timeout: TimeoutOption = limits.DIFF_TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Show where two models give different predictions or probabilities. Exits 1 if they do anywhere.

    Example: treegen diff last_quarter.json model.json --data customers.csv
    """
    difference = treegen.load(old).diff(treegen.load(new), data, answers_only=answers_only, timeout=timeout, **options)
    if as_json:
        print_json(asdict(difference))
    else:
        print_lines(difference.lines(None) if everything else difference.lines())
    raise typer.Exit(1 if difference else 0)


def prove_claims(
    model: ModelPath,
    claims: Annotated[list[str] | None, typer.Argument(metavar="CLAIM", help="A claim, in quotes.")] = None,
    file: Annotated[Path | None, typer.Option("--file", metavar="FILE", help="A file with one claim a line.")] = None,
    timeout: TimeoutOption = limits.PROOF_TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Prove claims for every possible row. Exits 1 if one is refuted, and 2 if one stays unknown.

    Example: treegen prove model.json "if age is below 18 then decline" "sex has no effect"
    """
    results = treegen.load(model).prove(*claims or (), file=file, timeout=timeout)
    if as_json:
        print_json({"ok": results.ok, "fingerprint": results.fingerprint, "claims": list(map(asdict, results))})
    else:
        print_lines(results.iter_lines())
    raise typer.Exit(0 if results.ok else 1 if any(result.status == "refuted" for result in results) else 2)
