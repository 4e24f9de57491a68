"""The settings that determine a model's outputs or how it is refitted. Model files and policies store them all."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_SETTING_VALUE = 1e100

DevianceName = Literal["poisson", "gamma"]
PositiveFloat = Annotated[float, Meta(gt=0, le=MAX_SETTING_VALUE)]


class BankScale(Struct, frozen=True, forbid_unknown_fields=True):
    """score = `base_score` + `pdo` × log₂(odds against the event ÷ `base_odds`), so a higher score is safer."""

    base_score: Annotated[float, Meta(ge=-1e9, le=1e9)] = 600.0
    base_odds: Annotated[float, Meta(ge=1e-9, le=1e9)] = 50.0
    pdo: Annotated[float, Meta(ge=1, le=1e6)] = 20.0

    @property
    def points_per_log_odds(self) -> float:
        return self.pdo / math.log(2)

    @property
    def even_odds_score(self) -> float:
        # Rounding makes it the same with every C library's logarithm.
        return round(self.base_score - self.pdo * math.log2(self.base_odds), 9)


class ModelSettings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The event is in the schema. A scorecard's scale and score threshold are in its output transform."""

    # The event probability at or above which the model predicts the event.
    cutoff: Annotated[float, Meta(gt=0, le=1)] | None = None
    # The direction of the event probability, or of the predicted number, by feature name.
    monotone: dict[str, Literal["up", "down"]] = {}
    # The numbers of the rules whose outputs no cutoff, training or refresh changes.
    locked_rules: tuple[int, ...] = ()
    # The numbers of a scorecard's rules that give average points where a value is missing that never was in training.
    average_rules: tuple[int, ...] = ()
    bank_scale: BankScale | None = None
    # A scorecard's reason text for a feature, by its name.
    feature_reasons: dict[str, str] = {}
    # A tree's reasons by rule number, as ranked feature names. Other rules' reasons are computed from node values.
    reasons: dict[int, tuple[str, ...]] = {}

    # The text after `because`, by rule number.
    reason_texts: dict[int, str] = {}
    # Whether a person wrote every rule's prediction. No cutoff then changes one, but the probabilities are estimated.
    has_written_predictions: bool = False

    deviance: DevianceName | None = None  # The loss of a regression, unless it is the squared error.
    exposure_column: str | None = None  # If set, the model predicts the target for one unit of this column.
    weight_column: str | None = None
    # None means "counts" if all weights are integers, and otherwise "relative".
    weight_type: Literal["counts", "relative"] | None = None
    # "balanced", or one weight for each class of the schema.
    class_weights: Literal["balanced"] | tuple[PositiveFloat, ...] | None = None

    # The number of pseudo-rows that shrink each tree node's probabilities toward its parent's.
    smoothing: Annotated[float, Meta(ge=0, le=MAX_SETTING_VALUE)] = 0.0
    # Whether a row with a missing value counts fractionally in every branch of a split, as in C4.5.
    fractional_rows: bool = False
    # Whether outliers in a numeric target are clipped before the outputs are estimated.
    clip_outliers: bool = False
    # The bounds that the last fit clipped the target to. A refresh uses them if it has too few rows to find its own.
    clip_bounds: tuple[float, float] | None = None
    # A scorecard's fitted points are multiples of this.
    point_step: Annotated[float, Meta(ge=1, le=1e15, multiple_of=1)] = 1.0
    # The mean number of duplicates of a training row. A scorecard's ridge penalty counts them as one observation.
    duplicates_per_row: PositiveFloat = 1.0
