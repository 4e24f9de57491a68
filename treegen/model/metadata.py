"""Training metadata, which the model file stores and the summary and report display."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct


class PruningPathEntry(Struct, frozen=True, omit_defaults=True):
    """One row of the pruning table: the subtree that is selected at a given cost per leaf."""

    leaves: int
    complexity: float
    training_score: float
    validation_score: float | None = None
    standard_error: float | None = None
    chosen: bool = False


class PrecisionEntry(Struct, frozen=True):
    """The held-out rows that a rule of a list hits, and the precision and recall of the list down to that rule."""

    rule: int
    hits: int
    precision: float
    recall: float


class ValidationScore(Struct, frozen=True):
    """An estimate from rows that were used neither to grow the tree nor to select its size."""

    metric: Literal["accuracy", "r2"]
    value: float
    method: str
    baseline: float | None = None  # The accuracy of always predicting the majority class.
    auc: float | None = None


class CheckResult(Struct, frozen=True, omit_defaults=True):
    """The result of running one generated artifact against the model."""

    name: str
    status: Literal["verified", "failed", "not run"]
    engine: str = ""
    rows: int = 0
    probes: int = 0
    leaves_reached: int = 0  # Leaves with identical outputs in this artifact count as one.
    differing: int = 0
    details: tuple[str, ...] = ()
    sha256: str = ""  # The hash of the source text that was run.


class Histogram(Struct, frozen=True, omit_defaults=True):
    """The row counts of one input in the bins that model/histograms.py defines."""

    counts: tuple[float, ...]
    edges: tuple[float, ...] = ()  # For a number or a time. The first and the last enclose the training range.
    codes: tuple[int, ...] = ()  # The categories that have their own bin.
    is_whole: bool = False  # Whether every number was an integer.


class DriftBaseline(Struct, frozen=True, omit_defaults=True):
    """The training distribution that `monitor` compares with. It holds only counts and rounded edges, no rows."""

    inputs: dict[str, Histogram]
    rules: dict[int, float] = {}  # Rows by rule number (total under 0), if the rules' support is weighted differently.
    count_column: str | None = None  # The column that holds the number of observations that each row represents.
    # Of a scorecard or an ensemble: the rows at each of the scores in `edges`, and those with each predicted class.
    scores: Histogram | None = None
    classes: tuple[float, ...] = ()
    mean_output: float | None = None  # The mean event probability or prediction, weighted as in training.


class ModelMetadata(Struct, frozen=True, omit_defaults=True):
    table: str = "data"  # The default table name in generated SQL.
    rows: int = 0
    columns: tuple[str, ...] = ()  # All columns of the training table, so that output names can avoid collisions.
    # The inputs that training read from typed columns. Generated SQL then need not parse text.
    column_types: dict[str, Literal["number", "boolean", "timestamp"]] = {}
    sketch: Annotated[str, Meta(pattern="^([0-9a-f]{8})*$")] = ""  # Identifies the training rows: data/row_hashes.py.
    method: str = ""
    options: dict[str, Any] = {}
    notes: tuple[str, ...] = ()
    sizes: tuple[PruningPathEntry, ...] = ()
    measure: str = ""  # The metric of the scores in `sizes`.
    precision: tuple[PrecisionEntry, ...] = ()  # Of a list that was trained with `min_precision`.
    score: ValidationScore | None = None
    checks: tuple[CheckResult, ...] = ()
    population: DriftBaseline | None = None
    # For each band of each input of a scorecard: its rows, its events, and its mean points from shared rules.
    bins: dict[str, tuple[tuple[float, float, float], ...]] = {}
    edited: bool = False  # Whether the rules were written or changed manually.
