"""The `build` function: train, emit, verify, and only then write."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from treegen.api.editing import compile as compile_policy
from treegen.api.keywords import BuildKeywords
from treegen.api.model import Model, load
from treegen.codegen.backend import get_template_loader
from treegen.codegen.file_header import find_fingerprint
from treegen.codegen.render import format_file_name
from treegen.codegen.sql.dialects import get_dialect
from treegen.codegen.sql.identifiers import quote_table
from treegen.data.dataset import Dataset
from treegen.data.io.reader import is_path
from treegen.data.table import Table
from treegen.database.engines.factory import connect_engine
from treegen.database.relation import resolve_table_name
from treegen.errors import FileError, OptionError
from treegen.inference.predictor import Predictions
from treegen.inference.table_predictor import predict_table, read_model_table
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import ValidationScore
from treegen.options import EmitOptions, ReadOptions, TrainOptions
from treegen.policy.loader import is_decision_table
from treegen.report import render_scoring_script
from treegen.serialization import model_file
from treegen.training.cross_validation import cross_validate
from treegen.training.scorecard.fit import suggest_scorecard
from treegen.training.trainer import TrainRequest, fit_model, load_start_rules, open_training_source, train_model
from treegen.utils import output
from treegen.utils.logging import log_warning
from treegen.verification.batches import BatchSuite, build_data_suite, build_probe_suite
from treegen.verification.checks import VerificationDatabase, check_artifacts
from treegen.verification.overwrite_guard import reject_edited_files
from treegen.verification.policy_check import is_policy_file
from treegen.verification.results import VerificationResult
from treegen.verification.verifier import DEFAULT_BACKENDS, render_artifacts, to_unique_list

MAX_VERIFIED_ROWS = 100_000  # Evenly spaced. The probes reach every leaf anyway, and `verify --data` runs them all.


class BuildResult(NamedTuple):
    model: Model
    checks: VerificationResult
    files: list[Path]  # Empty if any check failed, because nothing is then written.


def build(
    data: Any = None,
    target: Any = None,
    out: output.StrPath = "out",
    *,
    db: str | None = None,
    dialect: Sequence[str] = (),
    to: Sequence[str] = (),
    rows: Any = None,
    **options: Unpack[BuildKeywords],
) -> BuildResult:
    """Write the model, its report, its Python, SQL and JSON code, and any backends in `to`, to the directory `out`.

    `data` is a table to train on, or a `Model`, or the path of a model file or a policy. The code of such a model is
    also verified on `rows`. With `db`, the option `table` is both what to train on and what the SQL scores.
    """
    emit_names = {option.name for option in fields(EmitOptions)}
    train_keywords = {name: value for name, value in options.items() if name not in emit_names}
    emit_options = EmitOptions.from_mixed_kwargs({**options, "table": None} if db else options)
    dialects = [get_dialect(name).name for name in to_unique_list(dialect)]
    plan = _BuildPlan(
        Path(out), to_unique_list([*DEFAULT_BACKENDS, *to_unique_list(to)]), dialects, emit_options, [data, rows]
    )
    if _is_model(data, target):
        if target is not None:
            raise OptionError(f"This model is already trained, so it takes no --target; got {target!r}.")
        return _build_saved_model(data, plan, rows, db, options.get("table"), train_keywords)
    if rows is not None:
        raise OptionError("--data is for building a saved model. The training rows are verified anyway.")
    request = TrainRequest.from_keywords(target, train_keywords)
    plan.check_destinations()

    with open_training_source(data, db, options.get("table") if db else None, request.options) as relation:
        model, train_options, dataset, table = train_model(data, relation, request)
        # Fetched CSV files were normalized for training, so the engine would parse different values from them.
        database = None
        if relation and not (relation.csv_pattern and table):
            database = VerificationDatabase(relation.engine, relation.sql)
        suite = build_probe_suite(model)
        score = _compute_holdout_score(dataset, train_options) if dataset else model.metadata.score
        if table and dataset:
            suite |= _build_training_suite(model, table, dataset)
        result = plan.verify_and_write(model.with_metadata(score=score), suite, database)
    if dataset and score and result.files:
        suggest_scorecard(dataset, train_options, score)
    return result


class _BuildPlan(NamedTuple):
    directory: Path
    backends: list[str]
    dialects: list[str]
    options: EmitOptions
    inputs: list[Any]  # What the user gave. No file among them may be overwritten.

    def check_destinations(self) -> None:
        loader = get_template_loader(self.options.templates)
        dialect = (self.dialects or ["sqlite"])[0]
        names = [format_file_name(loader.load_backend(name), dialect, self.options) for name in self.backends]
        _reject_non_generated_files(
            [self.directory / name for name in (*self.model_names, "report.html", *names)], self.inputs
        )

    @property
    def model_names(self) -> list[str]:
        """The model file to write. There is none if that file is what is being built."""
        path = self.directory / "model.json"
        is_input = (
            path.is_file()
            and is_path(self.inputs[0])
            and Path(self.inputs[0]).is_file()
            and path.samefile(self.inputs[0])
        )
        return [] if is_input else [path.name]

    def verify_and_write(
        self, model: Ensemble, suite: BatchSuite, database: VerificationDatabase | None
    ) -> BuildResult:
        dialects = to_unique_list([database.engine.dialect.name, *self.dialects]) if database else self.dialects
        artifacts = render_artifacts(model, self.backends, dialects or ["sqlite"], self.options)
        jobs = [(artifact, suite) for artifact in (*artifacts, render_scoring_script(model, self.options.templates))]
        checks = VerificationResult(check_artifacts(model, jobs, database))
        import_checks = [check for check in model.metadata.checks if not check.sha256]
        result_model = Model(model.with_metadata(checks=(*import_checks, *checks)))
        if checks.failed:
            return BuildResult(result_model, checks, [])

        contents = {artifact.file_name: artifact.content for artifact in artifacts}
        contents["report.html"] = result_model.report(templates=self.options.templates)
        model_contents = dict.fromkeys(self.model_names, model_file.dumps(result_model.ensemble))
        files: dict[Any, str | bytes] = {
            self.directory / name: item for name, item in (model_contents | contents).items()
        }
        _reject_non_generated_files(files, self.inputs)
        reject_edited_files(self.directory, contents)
        output.write_files(files)
        _warn_about_stale_files(model, self.directory, set(files))
        return BuildResult(result_model, checks, list(files))


def _is_model(data: Any, target: Any) -> bool:
    """Return whether `data` is a model. Without a `target`, a file is a model file or a policy if it looks like one."""
    if not is_path(data) or not Path(data).is_file():
        return isinstance(data, Model)
    with Path(data).open("rb") as file:
        is_model_file = f'"{model_file.FORMAT_NAME}"'.encode() in file.read(200)
    return is_model_file or (target is None and is_policy_file(data) and not is_decision_table(data))


def _build_saved_model(
    source: Any, plan: _BuildPlan, rows: Any, db: str | None, table: str | None, keywords: dict[str, Any]
) -> BuildResult:
    cutoff = keywords.pop("cutoff", None)
    read_names = {option.name for option in fields(ReadOptions)}
    if unused := sorted(name for name, value in keywords.items() if name not in read_names and value is not None):
        raise OptionError(f"This model is already trained, so it takes no --{unused[0].replace('_', '-')}.")
    read_options = ReadOptions.from_kwargs(keywords)
    plan.check_destinations()
    if not isinstance(source, Model):
        source = compile_policy(source) if is_policy_file(source) else load(source)
    model = source.with_cutoff(cutoff).ensemble
    if not plan.model_names and model.fingerprint != source.fingerprint:
        raise OptionError("--cutoff changes the model, so it needs another output directory than the model's own.")
    suite = build_probe_suite(model)
    if rows is None:
        read_options.reject_file_options("a build without --data")
    elif (data := read_model_table(model, rows, read_options)).n_rows:
        suite |= build_data_suite(model, data, predict_table(model, data))
    if db is None:
        return plan.verify_and_write(model, suite, None)
    with connect_engine(db) as engine:
        quoted_table = table and quote_table(engine.dialect, resolve_table_name(engine, table))
        plan = plan._replace(options=replace(plan.options, table=table))
        return plan.verify_and_write(model, suite, VerificationDatabase(engine, quoted_table))


def _compute_holdout_score(dataset: Dataset, options: TrainOptions) -> ValidationScore | None:
    start = load_start_rules(options, dataset)
    return cross_validate(dataset, options, lambda fold: fit_model(fold, options, start))


def _build_training_suite(model: Ensemble, table: Table, dataset: Dataset) -> BatchSuite:
    """Return a sample of `table`, with expected outputs from `dataset`, so that parsing it again is checked too."""
    rows = np.linspace(0, table.n_rows - 1, min(table.n_rows, MAX_VERIFIED_ROWS)).round().astype(np.int64)
    expected = Predictions(model, {index: dataset.columns[index][rows] for index in model.input_indices}, len(rows))
    return build_data_suite(model, table.take(rows), expected)


def _reject_non_generated_files(paths: Iterable[Path], inputs: list[Any]) -> None:
    """Raise if one of `paths` holds a file that treegen did not write. The user chose only the directory."""
    for path in paths:
        output.check_writable(path, inputs)
        text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
        if text and find_fingerprint(text) is None and f'"{model_file.FORMAT_NAME}"' not in text[:200]:
            raise FileError(
                f"{path} was not written by treegen, which will not replace it. Move it, or choose another directory."
            )


def _warn_about_stale_files(model: Ensemble, directory: Path, written_paths: set[Path]) -> None:
    for path in sorted(set(directory.glob("[pP]redict.*")) - written_paths):
        if path.is_file():
            with path.open(errors="replace") as file:
                if find_fingerprint(file.read(500)) not in (None, model.fingerprint):
                    log_warning(f"{path} is left from another model. Emit it again, or delete it.")
