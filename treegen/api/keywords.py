"""The options as keyword arguments, for editors and type checkers. options.py defines and checks them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from treegen.options import Algorithm, Criterion, PruningMethod, TaskType
from treegen.utils.output import StrPath


class ReadKeywords(TypedDict, total=False):
    encoding: str | None
    delimiter: str | None
    decimal: Literal["point", "comma"] | None
    date_order: Literal["dmy", "mdy"] | None
    missing: Sequence[str] | None
    sheet: str | None
    skip_rows: int | None
    header: bool | None
    names: Sequence[str] | None
    fractions: bool | None


class TrainKeywords(ReadKeywords, total=False):
    algorithm: Algorithm | None
    criterion: Criterion | None
    exposure: str | None
    task: TaskType | None
    metric: Literal["auto", "accuracy"] | None
    event: str | float | None
    group: str | None
    seed: int | None
    prune: PruningMethod | None
    max_depth: int | None
    max_leaves: int | None
    max_rules: int | None
    min_leaf: int | str | None
    min_split: int | None
    min_gain: float | None
    complexity: float | None
    confidence: float | None
    monotone: Mapping[str, Literal["up", "down"]] | None
    start: StrPath | None
    cutoff: float | None
    min_precision: float | None
    base_score: float | None
    base_odds: float | None
    pdo: float | None
    weight: Any  # A column's name, or a number for each row.
    weights_are: Literal["counts", "relative"] | None
    class_weight: Literal["balanced"] | Mapping[Any, float] | None
    costs: Mapping[Any, float] | None
    features: Sequence[str | int] | None
    ignore: Sequence[str | int] | None
    kind: Mapping[Any, str] | None
    order: Mapping[str, Sequence[Any]] | None
    special: Mapping[str, Sequence[float]] | None
    keep_spellings: bool | None
    pushdown: Literal["auto", "always", "never"] | None
    bins: int | None


class ArtifactKeywords(TypedDict, total=False):
    """All emit options except `table`, which names a database table in some functions."""

    view: str | None
    replace: bool | None
    expression: bool | None
    score: bool | None
    column: str | None
    dbt: str | None
    fold_names: bool | None
    column_map: Mapping[str, str] | None
    typed: bool | None
    guards: bool | None
    column_types: Mapping[str, str] | None
    probabilities: bool | None
    rule_number: bool | None
    reasons: int | None
    strict: bool | None
    function: str | None
    class_name: str | None
    package: str | None
    templates: StrPath | None


class EmitKeywords(ArtifactKeywords, total=False):
    table: str | None


class VerifyKeywords(ReadKeywords, ArtifactKeywords, total=False):
    pass


class BuildKeywords(TrainKeywords, EmitKeywords, total=False):
    pass
