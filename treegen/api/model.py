"""The public Model class.

Methods import their dependencies lazily, so that a lightweight command never waits for pandas or numba.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Unpack

import msgspec
import numpy as np

from treegen import limits
from treegen.api.keywords import EmitKeywords, ReadKeywords, VerifyKeywords
from treegen.errors import OptionError, UnsupportedModelError
from treegen.inference import record_predictor
from treegen.inference.record_predictor import find_record_leaf, predict_record, score_record
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_cutoff
from treegen.model.metadata import CheckResult, ValidationScore
from treegen.model.schema import Label, get_raw_value
from treegen.model.structure import Array
from treegen.options import EmitOptions, ReadOptions, TrainOptions, parse_option_groups
from treegen.serialization import model_file
from treegen.utils import output

if TYPE_CHECKING:
    import pandas as pd

    from treegen.analysis.diff.result import ModelDiff
    from treegen.analysis.drift.report import DriftReport
    from treegen.analysis.evaluation import Evaluation
    from treegen.analysis.explain import Explanation
    from treegen.analysis.proofs.prover import ProofResult
    from treegen.analysis.rules import RuleReportList
    from treegen.analysis.scored_rows import ScoredRows
    from treegen.inference.predictor import Predictions
    from treegen.verification.results import VerificationResult

_MAX_NOTEBOOK_NODES = 63


class Model:
    """A tree, a rule list, a scorecard, an imported ensemble, or a policy around one of them.

    Wherever a method takes `data`, that is a path, a pandas, Polars or Arrow table, a 2-D array or a list of dicts.
    For a path, keyword arguments such as `encoding` say how to read it. A method that takes `cutoff` works on
    `with_cutoff(cutoff)`, and one that takes `db` and `table` counts the rows in that database.
    """

    def __init__(self, ensemble: Ensemble, directory: Path | None = None) -> None:
        self.ensemble = ensemble
        self._directory = directory

    @property
    def kind(self) -> str:
        """One of tree, rule list, scorecard, ensemble and policy."""
        return self.ensemble.kind

    @property
    def n_leaves(self) -> int:
        return self.ensemble.n_leaves

    @property
    def n_rules(self) -> int:
        return self.ensemble.n_rules

    @property
    def n_trees(self) -> int:
        return len(self.ensemble.trees)

    @property
    def depth(self) -> int:
        return max((tree.depth for tree in self.ensemble.trees), default=0)

    @property
    def target(self) -> str:
        """The column that `evaluate` and `refresh` read. A policy's is its inner model's."""
        return self.ensemble.scorer.schema.target

    @property
    def task(self) -> str:
        return "regression" if self.ensemble.scorer.schema.is_regression else "classification"

    @property
    def classes(self) -> list[Label]:
        """The class labels, in the order of `predict_proba`'s columns."""
        return list(self.ensemble.scorer.schema.classes)

    @property
    def decisions(self) -> list[Label]:
        """The labels that `predict` can give. They differ from `classes` only in a policy."""
        return list(self.ensemble.schema.classes)

    @property
    def inner(self) -> "Model | None":
        """The model whose score a policy tests."""
        return Model(self.ensemble.inner) if self.ensemble.inner else None

    @property
    def event(self) -> Label | None:
        """The positive class, which cutoffs and reasons refer to."""
        event = self.ensemble.scorer.schema.event
        return None if event is None else self.classes[event]

    @property
    def features(self) -> dict[str, str]:
        """The kind of each column that training considered."""
        return {feature.name: feature.kind for feature in self.ensemble.schema.features}

    @property
    def inputs(self) -> list[str]:
        """The columns that predicting needs."""
        return [feature.name for feature in self.ensemble.inputs]

    @property
    def notes(self) -> list[str]:
        return list(self.ensemble.metadata.notes)

    @property
    def score(self) -> ValidationScore | None:
        """The held-out score that `build` measured."""
        return self.ensemble.metadata.score

    @property
    def checks(self) -> list[CheckResult]:
        """The checks that `build` ran. One whose file, in the model's directory, has since changed is "not run"."""
        from treegen.verification.results import invalidate_if_modified

        checks = self.ensemble.metadata.checks
        return [invalidate_if_modified(check, self._directory) for check in checks] if self._directory else list(checks)

    @property
    def fingerprint(self) -> str:
        return self.ensemble.fingerprint

    @property
    def sizes(self) -> list[dict[str, Any]]:
        """The sizes that training chose among, with the score of each."""
        return [msgspec.structs.asdict(entry) for entry in self.ensemble.metadata.sizes]

    @property
    def monotone(self) -> dict[str, str]:
        """The inputs that the event's probability, or the predicted number, only goes "up" or "down" with."""
        from treegen.model.monotone import compute_directions

        directions = compute_directions(self.ensemble)
        return {name: direction for name, direction in directions.items() if direction in ("up", "down")}

    @property
    def importance(self) -> dict[str, float]:
        from treegen.analysis.evaluation import compute_importance

        return compute_importance(self.ensemble)

    def with_cutoff(self, cutoff: float | None) -> "Model":
        """Return a model that predicts the event where its probability is at least `cutoff`, without retraining."""
        validated = TrainOptions(cutoff=cutoff).cutoff
        return self if validated is None else Model(with_cutoff(self.ensemble, validated), self._directory)

    def predict(self, data: Any, *, cutoff: float | None = None, **reading: Unpack[ReadKeywords]) -> Any:
        """Return an array with one label per row or, for one record (a dict of raw values), the label itself.

        For a Spark DataFrame, the `predict` methods return that DataFrame with their columns added.
        """
        if cutoff is not None:
            return self.with_cutoff(cutoff).predict(data, **reading)
        model = self.ensemble
        if (record := _as_record(data, reading)) is not None:
            if model.is_standalone:
                return model.tree.predictions[find_record_leaf(model, record)]
            return predict_record(model, record)
        if _is_spark_frame(data):
            return self._predict_spark_frame(data)
        if not reading and (record := record_predictor.extract_single_row(data)) is not None:
            label = self.predict(record)
            return np.array([label], object if isinstance(label, str) else None)
        return self._predict_table(data, reading).labels

    def predict_proba(self, data: Any, **reading: Unpack[ReadKeywords]) -> Array:
        """Return the class probabilities of each row, in the order of `classes`."""
        model = self.ensemble.scorer
        if model.schema.is_regression:
            raise UnsupportedModelError("A regression model has no class probabilities.")
        if (record := _as_record(data, reading)) is not None:
            return model.transform.apply_link(score_record(model, record))[0]
        if _is_spark_frame(data):
            return self._predict_spark_frame(data, probabilities=True)
        if not reading and (record := record_predictor.extract_single_row(data)) is not None:
            return self.predict_proba(record)[None]
        return self._predict_table(data, reading, model).probabilities

    def predict_rule(self, data: Any, **reading: Unpack[ReadKeywords]) -> Any:
        """Return the number of the rule that each row matches. The model must not be a sum."""
        if not self.ensemble.is_standalone:
            raise UnsupportedModelError(f"predict_rule is for one tree or ordered rules; got kind={self.kind!r}.")
        tree = self.ensemble.tree
        if (record := _as_record(data, reading)) is not None:
            return tree.rule_numbers[find_record_leaf(self.ensemble, record)]
        if _is_spark_frame(data):
            return self._predict_spark_frame(data, rule_number=True)
        return self._predict_table(data, reading).rule_numbers

    def predict_score(self, data: Any, **reading: Unpack[ReadKeywords]) -> Any:
        """Return the sum of the trees or rules: one number per row, or one per class if each class has a score."""
        model = self.ensemble.scorer
        record = _as_record(data, reading)
        if _is_spark_frame(data):
            return self._predict_spark_frame(
                data, probabilities=self.ensemble.inner is None and model.is_standalone and bool(model.schema.classes)
            )
        scores = self._predict_table(data, reading, model).scores if record is None else score_record(model, record)
        scores = scores.astype(np.int64) if model.has_integer_scores else scores
        if model.n_scores == 1:
            return scores[:, 0] if record is None else scores.item()
        return scores if record is None else scores[0]

    def predict_reasons(self, data: Any, reasons: int = 3, **reading: Unpack[ReadKeywords]) -> Any:
        """Return, for each row, the bands or columns that contributed most toward the event, padded with None."""
        from treegen.inference.predictor import compute_reasons

        options = EmitOptions(reasons=reasons)
        if _is_spark_frame(data):
            return self._predict_spark_frame(data, reasons=options.reasons)
        if (record := _as_record(data, reading)) is not None:
            return self.predict_reasons([record], reasons)[0].tolist()
        return compute_reasons(self._predict_table(data, reading), options.reasons)

    def _predict_spark_frame(self, frame: Any, **outputs: int) -> Any:
        from treegen.database.spark_predictor import predict_spark_frame

        return predict_spark_frame(self.ensemble, frame, EmitOptions.from_kwargs(outputs))

    def _predict_table(self, data: Any, read_kwargs: Mapping[str, Any], model: Ensemble | None = None) -> "Predictions":
        from treegen.inference.table_predictor import predict_table, read_model_table

        model = model or self.ensemble
        return predict_table(model, read_model_table(model, data, ReadOptions.from_kwargs(read_kwargs)))

    def emit(
        self,
        to: str,
        *,
        dialect: str | None = None,
        tests: bool = False,
        cutoff: float | None = None,
        db: str | None = None,
        **options: Unpack[EmitKeywords],
    ) -> Any:
        """Return the source code for the backend `to`, as bytes for Excel. With `tests`, return a test of that code."""
        from treegen.codegen.render import render_artifact

        if cutoff is not None:
            return self.with_cutoff(cutoff).emit(to, dialect=dialect, tests=tests, db=db, **options)
        emit_options = EmitOptions.from_kwargs(options)
        if to == "policy":
            from treegen.policy.printer import emit_policy

            return emit_policy(self.ensemble, dialect=dialect, tests=tests, db=db, **emit_options.get_non_defaults())
        if db is not None:
            from treegen.database.relation import resolve_table_options

            dialect, emit_options = resolve_table_options(self.ensemble, db, dialect, emit_options)
        artifact = render_artifact(self.ensemble, to, dialect, emit_options)
        if not tests:
            return artifact.content
        from treegen.verification.standalone_tests import render_standalone_tests

        return render_standalone_tests(self.ensemble, artifact)

    def verify(
        self,
        *files: output.StrPath,
        data: Any = None,
        to: Sequence[str] = (),
        dialect: Sequence[str] = (),
        db: str | None = None,
        table: str | None = None,
        cutoff: float | None = None,
        **options: Unpack[VerifyKeywords],
    ) -> "VerificationResult":
        """Run `files`, or newly emitted code, on probe rows and on `data`, and compare the outputs with the model's."""
        from treegen.verification.verifier import ArtifactSelection, to_unique_list, verify_model

        read_options, emit_options = parse_option_groups(options, ReadOptions, EmitOptions)
        selection = ArtifactSelection(files, to_unique_list(to), to_unique_list(dialect), emit_options)
        return verify_model(self.with_cutoff(cutoff).ensemble, selection, data, read_options, db, table)

    def rules(
        self,
        data: Any = None,
        *,
        sort: str = "rule",
        predicting: Any = (),
        db: str | None = None,
        table: str | None = None,
        cutoff: float | None = None,
        **reading: Unpack[ReadKeywords],
    ) -> "RuleReportList":
        """Return each rule with its statistics, on `data` too if given. `predicting` filters the rules by class."""
        from treegen.analysis.rules import RuleReportList, build_rule_reports, filter_and_sort_rules

        labels = predicting if isinstance(predicting, list | tuple) else [predicting]
        classes = [self._resolve_class(label) for label in labels]
        model = self.with_cutoff(cutoff).ensemble
        if rows := self._load_scored_rows(data, reading, db, table):
            counts = [rows.compute_decision_counts()] if model.inner else rows.compute_node_counts()
            rules = build_rule_reports(model, counts, rows.data_label)
        else:
            rules = build_rule_reports(model)
        return RuleReportList(filter_and_sort_rules(rules, sort, classes), model, rows.data_label if rows else "")

    def bins(
        self, data: Any = None, *, db: str | None = None, table: str | None = None, **reading: Unpack[ReadKeywords]
    ) -> "pd.DataFrame":
        """Return each band of a scorecard with its rows, event rate, WoE, IV and points, in training or on `data`."""
        from treegen.analysis.band_counts import compute_bin_table

        return compute_bin_table(self.ensemble, data, db, table, ReadOptions.from_kwargs(reading)).to_frame()

    def explain(
        self, data: Any, *, row: int | None = None, toward: Any = None, **reading: Unpack[ReadKeywords]
    ) -> "Explanation":
        """Explain the prediction for a record, or for `row` (from 1) of a table. `toward` is the class to aim for."""
        from treegen.analysis.explain_rules import explain_model

        model = self.ensemble
        toward = None if toward is None else self._resolve_class(toward)
        if (record := _as_record(data, reading)) is None:
            from treegen.analysis.queries import read_row_inputs

            encoded, raw = read_row_inputs(model, data, row, ReadOptions.from_kwargs(reading))
        elif row is not None:
            raise OptionError(f"--row chooses a row of a table, so it does not apply to one record; got {row}.")
        else:
            encoded = model.encode_record(record)
            raw = {feature.name: get_raw_value(feature, record) for feature in model.inputs}
        return explain_model(model, encoded, raw, toward)

    def evaluate(
        self,
        data: Any = None,
        *,
        by: str | None = None,
        db: str | None = None,
        table: str | None = None,
        cutoff: float | None = None,
        **reading: Unpack[ReadKeywords],
    ) -> "Evaluation":
        """Return metrics on rows whose target is known and, with `by`, on each group of that column."""
        from treegen.analysis.queries import evaluate_model
        from treegen.analysis.scored_rows import open_source, read_labeled_rows

        model = self.with_cutoff(cutoff).ensemble
        with open_source(data, db, table) as source:
            return evaluate_model(model, read_labeled_rows(model, source, ReadOptions.from_kwargs(reading), by=by), by)

    def refresh(
        self,
        data: Any = None,
        *,
        db: str | None = None,
        table: str | None = None,
        cutoff: float | None = None,
        intercept_only: bool = False,
        **reading: Unpack[ReadKeywords],
    ) -> "Model":
        """Return a model with the same rules and rule numbers, and statistics and probabilities from these rows.

        With `intercept_only`, a scorecard keeps all its points but the starting ones.
        """
        from treegen.analysis.scored_rows import open_source
        from treegen.training.refresh import refresh_model

        model = self.with_cutoff(cutoff).ensemble
        with open_source(data, db, table) as source:
            return Model(refresh_model(model, source, ReadOptions.from_kwargs(reading), intercept_only=intercept_only))

    def monitor(
        self,
        data: Any = None,
        *,
        by: str | None = None,
        db: str | None = None,
        table: str | None = None,
        **reading: Unpack[ReadKeywords],
    ) -> "DriftReport":
        """Test whether these rows, which need no target, have drifted from training. See `.drifted` and `.alarms`.

        `by` names a column of periods, each of which gets an entry in `.periods`.
        """
        from treegen.analysis.drift.monitor import detect_drift
        from treegen.analysis.scored_rows import open_source

        with open_source(data, db, table) as source:
            return detect_drift(self.ensemble, source, ReadOptions.from_kwargs(reading), by)

    def prove(
        self, *claims: str, file: output.StrPath | None = None, timeout: float = limits.PROOF_TIMEOUT
    ) -> "ProofResult":
        """Prove or refute each claim, and each line of `file`, for every possible row. `timeout` is for each."""
        from treegen.analysis.proofs.prover import prove_claims
        from treegen.policy.claims import read_claims

        return prove_claims(self.ensemble, [*claims, *(read_claims(file) if file else ())], timeout)

    def plot(
        self, path: output.StrPath | None = None, *, depth: int | None = None, templates: str | None = None
    ) -> str:
        """Return the plot as SVG. With a `path` that ends in .svg or .png, write it there too."""
        from treegen.analysis.notebook import SvgText
        from treegen.analysis.plot.render import render_png, render_svg

        suffix = Path(path or "tree.svg").suffix.lower()
        if suffix not in (".svg", ".png"):
            raise OptionError(
                f"A plot is .svg or .png, not {suffix!r}. For other formats use `emit --to dot` or `--to mermaid`."
            )
        svg = render_svg(self.ensemble, depth, templates and str(templates))
        if path:
            output.write_files({path: render_png(svg) if suffix == ".png" else svg})
        return SvgText(svg)

    def report(
        self,
        path: output.StrPath | None = None,
        *,
        data: Any = None,
        by: str | None = None,
        cutoff: float | None = None,
        claims: output.StrPath | Sequence[str] = (),
        templates: str | None = None,
        **reading: Unpack[ReadKeywords],
    ) -> str:
        """Return the audit report as HTML. With a `path`, write it there too. `by` compares groups of `data`.

        `claims` is a list of claims or the path of a file of them. They are proved, and listed with their results.
        """
        from treegen.report import render_report

        if path:
            output.reject_binary_suffix(path, "HTML")
        cutoff_model = self.with_cutoff(cutoff)
        model = cutoff_model.ensemble.with_metadata(checks=tuple(cutoff_model.checks))
        options = ReadOptions.from_kwargs(reading)
        report_data = None
        if data is not None:
            from treegen.report.measurement import compute_report_data

            report_data = compute_report_data(model, data, options, by)
        elif by is not None:
            raise OptionError(f"--by {by} compares groups of rows, so it needs --data.")
        else:
            options.reject_file_options("a report without --data")
        proofs = None
        if claims:
            proofs = (
                cutoff_model.prove(file=claims)
                if isinstance(claims, str | os.PathLike)
                else cutoff_model.prove(*claims)
            )
        page = render_report(model, report_data, templates and str(templates), proofs)
        if path:
            output.check_writable(path, [data, claims])
            output.write_files({path: page})
        return page

    def diff(
        self,
        new: "Model | output.StrPath",
        data: Any = None,
        *,
        answers_only: bool = False,
        timeout: float = limits.DIFF_TIMEOUT,
        **reading: Unpack[ReadKeywords],
    ) -> "ModelDiff":
        """Return the regions where `new` has other predictions or probabilities and, with `data`, their row counts."""
        from treegen.analysis.diff.comparison import compare_models

        new = new if isinstance(new, Model) else load(new)
        options = ReadOptions.from_kwargs(reading)
        return compare_models(self.ensemble, new.ensemble, data, options, answers_only=answers_only, timeout=timeout)

    def save(self, path: output.StrPath | IO[Any]) -> None:
        """Write the model file to a path or to an open file."""
        content = model_file.dumps(self.ensemble)
        if isinstance(path, str | os.PathLike):
            output.write_files({path: content})
        else:
            path.write(content.decode() if hasattr(path, "encoding") else content)

    def to_dict(self) -> Any:
        """Return a single tree as nested dicts: {feature: {value: subtree or label}}."""
        from treegen.analysis.text import build_nested_dict
        from treegen.model.expansion import expand_rule_list

        rules = None if self.ensemble.inner else self.ensemble.rule_list
        if rules and (expanded := expand_rule_list(rules)):
            return build_nested_dict(expanded.tree)
        if not self.ensemble.is_tree:
            raise UnsupportedModelError(f"to_dict is for one tree; got a model of kind {self.kind}.")
        return build_nested_dict(self.ensemble.tree)

    def _resolve_class(self, label: Any) -> Label:
        return self.decisions[self.ensemble.schema.find_class_index(label)]

    def _load_scored_rows(
        self, data: Any, read_kwargs: Mapping[str, Any], db: str | None = None, table: str | None = None
    ) -> "ScoredRows | None":
        options = ReadOptions.from_kwargs(read_kwargs)
        if data is None and db is None and table is None:
            options.reject_file_options("rules without --data")
            return None
        from treegen.analysis.scored_rows import open_source, read_labeled_rows

        with open_source(data, db, table) as source:
            return read_labeled_rows(self.ensemble, source, options, require_target=False)

    def _repr_svg_(self) -> str:
        from treegen.analysis.plot.render import find_max_depth

        depth = find_max_depth(self.ensemble.tree, _MAX_NOTEBOOK_NODES) if self.ensemble.is_tree else None
        return self.plot(depth=depth)

    def __str__(self) -> str:
        from treegen.analysis.text import format_model_lines, list_footnotes

        return "\n".join([*format_model_lines(self.ensemble), *list_footnotes(self.ensemble)])

    def __repr__(self) -> str:
        size = f"{self.n_trees} trees" if self.kind == "ensemble" else f"{self.n_rules} rules"
        return f"<treegen {self.kind} for {self.ensemble.schema.target!r}: {size}, depth {self.depth}>"

    def __eq__(self, other: object) -> bool:
        """Compare the targets and fingerprints. Models that are equal give the same outputs."""
        return isinstance(other, Model) and (self.target, self.fingerprint) == (other.target, other.fingerprint)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model as its model file, so that later versions can load it."""
        return _from_bytes, (model_file.dumps(self.ensemble),)


def _as_record(data: Any, read_kwargs: Mapping[str, Any]) -> Mapping[Any, Any] | None:
    record = record_predictor.to_record(data)
    if read_kwargs and (record is not None or _is_spark_frame(data)):
        ReadOptions.from_kwargs(read_kwargs).reject_file_options("a record or a Spark DataFrame")
    return record


def _is_spark_frame(data: Any) -> bool:
    return hasattr(type(data), "sparkSession")


def _from_bytes(content: bytes) -> Model:
    """Load a model from the bytes of its file. Pickles hold this function's module and name, so neither may change."""
    return Model(model_file.loads(content, "The model"))


def load(path: output.StrPath | IO[Any]) -> Model:
    """Load a model from a path or from an open file."""
    if isinstance(path, str | os.PathLike):
        return Model(model_file.load(path), Path(path).absolute().parent)
    content = path.read()
    return _from_bytes(content.encode() if isinstance(content, str) else content)
