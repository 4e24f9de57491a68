"""Every option, defined once. The command line builds its flags from these fields."""

import math
import numbers
import re
import typing
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, Self

from treegen.errors import OptionError, build_not_found_error
from treegen.model.settings import DevianceName
from treegen.model.values import is_numeric_marker

Algorithm = Literal["auto", "rules", "scorecard", "id3", "c45", "cart"]
Criterion = Literal["entropy", "gain-ratio", "gini", "squared-error", "poisson", "gamma"]
REGRESSION_CRITERIA = ("squared-error", "poisson", "gamma")
PruningMethod = Literal["auto", "none", "cv", "pessimistic"]
TaskType = Literal["classification", "regression"]
MAX_SPECIAL_VALUES = 10  # In one column.


def _define_option(
    default: Any, panel: str, help: str, *, metavar: str | None = None, minimum: float | None = None
) -> Any:
    return field(default=default, metadata={"panel": panel, "help": help, "metavar": metavar, "minimum": minimum})


@dataclass(frozen=True)
class _OptionGroup:
    @classmethod
    def from_kwargs(cls, kwargs: Mapping[str, Any]) -> Self:
        """Build the options from keyword arguments, where None means the default."""
        names = [option.name for option in fields(cls)]
        for name in kwargs:
            if name not in names:
                raise build_not_found_error("option", name, names)
        return cls(**{name: value for name, value in kwargs.items() if value is not None})

    @classmethod
    def from_mixed_kwargs(cls, kwargs: Mapping[str, Any]) -> Self:
        """Like `from_kwargs`, but ignore the keywords of other option groups."""
        return cls.from_kwargs({option.name: kwargs.get(option.name) for option in fields(cls)})

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is not option.default:
                value = _validate_option(option.name, value, option.type, option.metadata)
                object.__setattr__(self, option.name, value)

    def get_non_defaults(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


@dataclass(frozen=True)
class ReadOptions(_OptionGroup):
    """Options for file properties that cannot always be detected."""

    encoding: str | None = _define_option(None, "Reading", "The file's text encoding, such as cp1251.", metavar="NAME")
    delimiter: str | None = _define_option(
        None, "Reading", "The character between cells, or the word tab or space.", metavar="CHAR"
    )
    decimal: Literal["point", "comma"] | None = _define_option(None, "Reading", "The decimal mark in numbers.")
    date_order: Literal["dmy", "mdy"] | None = _define_option(None, "Reading", "How to read a date like 01/02/2024.")
    missing: Sequence[str] = _define_option(
        (), "Reading", "Another word that marks a missing value. Repeatable.", metavar="TEXT"
    )
    sheet: str | None = _define_option(None, "Reading", "Which sheet of a workbook to read.", metavar="NAME")
    skip_rows: int | None = _define_option(None, "Reading", "The number of lines above the header.", minimum=0)
    header: bool = _define_option(True, "Reading", "The file has no header. Its columns are called x0, x1 and so on.")
    names: Sequence[str] = _define_option(
        (), "Reading", "The names of the columns, for a file with no header.", metavar="A,B,C"
    )
    fractions: bool = _define_option(False, "Reading", "Treat 0.12 and 12% as equal.")

    def reject_file_options(self, source: str) -> None:
        """Raise an error if any option for reading files is set. `source` describes what is read instead."""
        for option in fields(ReadOptions):
            if getattr(self, option.name) != option.default:
                raise OptionError(f"{format_flag(option)} says how to read a file, so it does not apply to {source}.")


@dataclass(frozen=True)
class TrainOptions(ReadOptions):
    algorithm: Algorithm = _define_option(
        "auto",
        "Learning",
        "auto, the default, grows a small tree. rules learns ordered rules, and scorecard rules that add up points. "
        "The rest are classic trees.",
    )
    criterion: Criterion | None = _define_option(
        None,
        "Learning",
        "How splits are scored. poisson suits counts and gamma positive amounts, for rules and scorecards too. "
        "Default: the algorithm's own.",
    )
    exposure: str | None = _define_option(
        None,
        "Learning",
        "The column that the target is proportional to, such as years insured. The model predicts the rate for one "
        "unit of it, by default with --criterion poisson.",
        metavar="COL",
    )
    task: TaskType | None = _define_option(
        None, "Learning", "Whether to predict a class or a number. Default: inferred from the target."
    )
    metric: Literal["auto", "accuracy"] = _define_option(
        "auto",
        "Learning",
        "What the tree's size is chosen for: the best probabilities (auto), or accuracy, which needs fewer rules.",
    )
    event: str | None = _define_option(
        None, "Learning", "The class that you are looking for. Default: the rarer of two.", metavar="CLASS"
    )
    group: str | None = _define_option(
        None,
        "Learning",
        "Rows that share a value in this column, such as a customer, stay in one fold of cross-validation.",
        metavar="COL",
    )
    seed: int = _define_option(
        0, "Learning", "The random seed for the folds of cross-validation. Default: 0.", minimum=0
    )

    prune: PruningMethod = _define_option(
        "auto", "Size", "How to prune the tree. auto, the default, is the algorithm's own way."
    )
    max_depth: int | None = _define_option(
        None, "Size", "The maximum number of conditions on the path to a leaf, or in a rule.", minimum=0
    )
    max_leaves: int | None = _define_option(None, "Size", "The maximum number of leaves (rules) in a tree.", minimum=1)
    max_rules: int | None = _define_option(
        None, "Size", "The maximum rules in a scorecard (default: 20) or a rule list (default: 40).", minimum=1
    )
    min_leaf: int | str | None = _define_option(
        None, "Size", "The minimum rows in a leaf: a number, or a percentage such as 5%.", minimum=1
    )
    min_split: int | None = _define_option(None, "Size", "The minimum rows in a node that is split.", minimum=2)
    min_gain: float | None = _define_option(None, "Size", "The minimum impurity decrease of a split.", minimum=0)
    complexity: float | None = _define_option(
        None,
        "Size",
        "Keep a split only if it lowers the error by this fraction of the root's error, as with rpart's cp.",
        minimum=0,
    )
    confidence: float | None = _define_option(
        None, "Size", "C4.5's confidence factor, for pessimistic pruning. A lower one prunes more. Default: 0.25."
    )

    monotone: Mapping[str, str] | None = _define_option(
        None,
        "Constraints",
        "Make the event's probability, or the predicted number, go only this way as the column rises. Repeatable.",
        metavar="COL=up|down",
    )
    start: str | None = _define_option(
        None, "Constraints", "Keep the rules of this policy file, and learn the rest.", metavar="POLICY"
    )
    cutoff: float | None = _define_option(
        None,
        "Constraints",
        "Predict the event where its probability is at least this or, on a bank's scale, below this many points.",
        metavar="P",
        minimum=0,
    )
    min_precision: float | None = _define_option(
        None,
        "Constraints",
        "With --algorithm rules, learn only rules for the event, with at least this precision on new rows.",
        metavar="P",
    )

    base_score: float | None = _define_option(
        None, "Scale", "Put a scorecard on a bank's scale, with this score at the base odds. Default: 600."
    )
    base_odds: float | None = _define_option(
        None, "Scale", "The odds against the event at the base score. Default: 50."
    )
    pdo: float | None = _define_option(None, "Scale", "The points that double the odds. Default: 20.")

    weight: str | None = _define_option(None, "Weights", "The column that holds each row's weight.", metavar="COL")
    weights_are: Literal["counts", "relative"] | None = _define_option(
        None,
        "Weights",
        "counts takes a weight of 3 as three rows. relative only weighs rows against each other. "
        "Default: counts if all are whole numbers.",
    )
    class_weight: str | Mapping[Any, float] | None = _define_option(
        None,
        "Weights",
        "A weight for one class, or the word balanced to weigh all classes equally. Repeatable.",
        metavar="CLASS=W",
    )
    costs: Mapping[Any, float] | None = _define_option(
        None,
        "Weights",
        "The cost of one kind of misclassification, such as yes:no=5. The others cost 1. Repeatable.",
        metavar="TRUE:PREDICTED=COST",
    )

    features: Sequence[str] = _define_option((), "Columns", "Learn from only these columns. Repeatable.", metavar="COL")
    ignore: Sequence[str] = _define_option((), "Columns", "Leave this column out. Repeatable.", metavar="COL")
    kind: Mapping[str, str] | None = _define_option(
        None,
        "Columns",
        "Read a column as a number, category, boolean, date, month or time. Repeatable.",
        metavar="COL=KIND",
    )
    order: Mapping[str, Any] | None = _define_option(
        None,
        "Columns",
        "The categories of a column from low to high. Splits keep that order. Repeatable.",
        metavar="COL=A,B,C",
    )
    special: Mapping[str, Any] | None = _define_option(
        None,
        "Columns",
        "Codes in a numeric column that are outside its order, such as 999 for unknown. Repeatable.",
        metavar="COL=-7,999",
    )
    keep_spellings: bool = _define_option(False, "Columns", "Keep apart categories that differ only in case or spaces.")

    pushdown: Literal["auto", "always", "never"] = _define_option(
        "auto",
        "Database",
        "Whether to train inside the database instead of fetching the rows. auto does so for a large table.",
    )
    bins: int | None = _define_option(
        None,
        "Database",
        "Inside a database, a numeric column with more values than this is cut into this many bins. Default: 255.",
        minimum=2,
    )

    @property
    def deviance(self) -> DevianceName | None:
        criterion = self.criterion or (None if self.exposure is None else "poisson")
        return criterion if criterion == "poisson" or criterion == "gamma" else None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.confidence is not None and not 0 < self.confidence <= 0.5:
            raise OptionError(f"confidence must be above 0 and at most 0.5, not {self.confidence}.")
        if self.min_precision is not None and not 0 < self.min_precision <= 1:
            raise OptionError(
                f"--min-precision must be above 0 and at most 1, such as 0.8, not {self.min_precision:g}."
            )
        for column, direction in (self.monotone or {}).items():
            if direction not in ("up", "down"):
                raise OptionError(f"The monotone direction of {column!r} must be up or down, not {direction!r}.")

    def to_json_dict(self) -> dict[str, Any]:
        """Return the non-default options as JSON-serializable values."""

        def convert_value(value: Any) -> Any:
            if not isinstance(value, Mapping):
                return list(value) if isinstance(value, tuple) else value
            keys = (":".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in value)
            return {key: convert_item(item) for key, item in zip(keys, value.values(), strict=True)}

        def convert_item(item: Any) -> Any:
            if isinstance(item, tuple):
                return [category if isinstance(category, float) else str(category) for category in item]
            return item if isinstance(item, str) else float(item)

        return {name: convert_value(value) for name, value in self.get_non_defaults().items()}


@dataclass(frozen=True)
class EmitOptions(_OptionGroup):
    table: str | None = _define_option(
        None, "SQL", "The table to score. Default: the training file's name.", metavar="NAME"
    )
    view: str | None = _define_option(None, "SQL", "Write a CREATE VIEW with this name.", metavar="NAME")
    replace: bool = _define_option(False, "SQL", "With --view or --function, drop it first if it exists.")
    expression: bool = _define_option(False, "SQL", "Write only the expression, for a query of your own.")
    score: bool = _define_option(False, "SQL", "With --expression or --function, give the score.")
    column: str | None = _define_option(None, "SQL", "The output column. Default: prediction.", metavar="NAME")
    dbt: str | None = _define_option(
        None, "SQL", "Write a dbt model that scores ref('NAME'), or source(SOURCE,TABLE).", metavar="NAME"
    )
    fold_names: bool = _define_option(
        False, "SQL", "Write names in the case that the engine gives to names created without quotes."
    )
    column_map: Mapping[str, str] | None = _define_option(
        None, "SQL", "The table's name for one of the model's columns. Repeatable.", metavar="COL=NAME"
    )
    typed: bool = _define_option(
        False, "SQL", "The table has numeric and boolean column types, so leave out the checks for text."
    )
    guards: bool = _define_option(False, "SQL", "Read a column of any type, whatever types training saw.")
    column_types: Mapping[str, str] | None = _define_option(
        None,
        "SQL",
        "A column's type: number, integer, boolean, text or timestamp. Repeatable.",
        metavar="COL=TYPE",
    )

    probabilities: bool = _define_option(False, "Outputs", "Also give class probabilities and the rule number.")
    rule_number: bool = _define_option(False, "Outputs", "Also give the rule number.")
    reasons: int = _define_option(
        0, "Outputs", "Also give the N reasons that counted most toward the event.", minimum=0
    )
    strict: bool = _define_option(
        False, "Code", "Check every input first, and fail on a category that training never saw."
    )
    function: str | None = _define_option(
        None,
        "Code",
        "The function's name. Default: predict. For SQL, write a function and not a query.",
        metavar="NAME",
    )
    class_name: str = _define_option("Predict", "Code", "The name of the generated Java or C# class.", metavar="NAME")
    package: str | None = _define_option(
        None, "Code", "The package or namespace of the generated code.", metavar="NAME"
    )
    templates: str | None = _define_option(
        None, "Code", "A directory of your own templates, which override the built-in ones.", metavar="DIR"
    )

    @property
    def has_rule_output(self) -> bool:
        """Whether the generated tree returns a rule number, from which the other outputs are looked up."""
        return self.probabilities or self.rule_number

    def get_sql_options(self) -> dict[str, Any]:
        """Return the non-default options that only the SQL backend accepts."""
        sql_names = {option.name for option in fields(self) if option.metadata["panel"] == "SQL"}
        return {name: value for name, value in self.get_non_defaults().items() if name in sql_names}

    def drop_sql_options(self) -> EmitOptions:
        return EmitOptions.from_kwargs(self.get_non_defaults() | dict.fromkeys(self.get_sql_options()))


def parse_option_groups[First: _OptionGroup, Second: _OptionGroup](
    kwargs: Mapping[str, Any], first: type[First], second: type[Second]
) -> tuple[First, Second]:
    names = [option.name for group in (first, second) for option in fields(group)]
    for name in kwargs:
        if name not in names:
            raise build_not_found_error("option", name, names)
    return first.from_mixed_kwargs(kwargs), second.from_mixed_kwargs(kwargs)


def format_flag(option: Field[Any]) -> str:
    return ("--no-" if option.default is True else "--") + option.name.replace("_", "-")


def get_choices(annotation: Any) -> tuple[str, ...]:
    """Return the values of a `Literal` annotation, or () for any other annotation."""
    literals = [part for part in (annotation, *typing.get_args(annotation)) if typing.get_origin(part) is Literal]
    return typing.get_args(literals[0]) if literals else ()


def _validate_option(name: str, value: Any, annotation: Any, metadata: Mapping[str, Any]) -> Any:
    parts = (annotation, *typing.get_args(annotation))
    if choices := get_choices(annotation):
        choice = str(value).lower().replace("_", "-").replace(".", "")  # Accept "C4.5" and "gain_ratio".
        if choice not in choices:
            raise build_not_found_error(name, value, choices)
        return choice
    if name == "min_leaf" and not isinstance(value, numbers.Integral):
        percent = re.fullmatch(r"\s*(\d+[.]?\d*|[.]\d+)\s*%\s*", str(value))
        if not (percent and 0 < float(percent[1]) <= 50):
            raise OptionError(f"min_leaf must be an integer, or a percentage up to 50% such as '5%', not {value!r}.")
        return f"{percent[1]}%"
    if int in parts or float in parts:
        expected: Any = numbers.Integral if int in parts else numbers.Real
        noun = "an integer" if int in parts else "a number"
        minimum = metadata["minimum"]
        if not isinstance(value, expected) or not math.isfinite(value) or (minimum is not None and value < minimum):
            bound = "" if minimum is None else f", {minimum} or more"
            raise OptionError(f"{name} must be {noun}{bound}, not {value!r}.")
        return int(value) if int in parts else float(value)
    if typing.get_origin(annotation) is Sequence:
        items = (str(value),) if isinstance(value, str | int) else tuple(str(item) for item in value)
        if name == "names" and len(items) == 1:
            items = tuple(part.strip() for part in items[0].split(","))
        if name == "missing":
            _check_missing_markers(items)
        return items
    if any(typing.get_origin(part) is Mapping for part in parts):
        if not isinstance(value, Mapping) and (name, value) != ("class_weight", "balanced"):
            raise OptionError(f"{name} must be a dict, not {value!r}.")
        if name == "special":
            return {column: _parse_special_values(column, codes) for column, codes in value.items()}
        if name == "order":
            return {column: _parse_category_order(column, categories) for column, categories in value.items()}
        return value
    return bool(value) if annotation is bool else str(value)


def _check_missing_markers(markers: Sequence[str]) -> None:
    for marker in markers:
        if is_numeric_marker(marker):
            raise OptionError(f"--missing takes a word; got {marker!r}, which generated code would read as a number.")
        if re.fullmatch(r"[^=]*\w\s*=.+", marker):
            raise OptionError(
                f"--missing takes a word that applies to every column, not COL=VALUE; got {marker!r}. "
                "Empty those cells before reading the table."
            )


def _parse_category_order(column: str, order: Any) -> tuple[Any, ...]:
    """Return the categories in `order`, which is a list or comma-separated text."""
    if isinstance(order, str):
        order = [category.strip() for category in order.split(",")]
    if not isinstance(order, Iterable) or isinstance(order, Set):
        raise OptionError(f"The order of {column!r} must be a list of its categories, not {order!r}.")
    categories = tuple(order)
    if len(categories) < 2 or any(category is None or category == "" for category in categories):
        raise OptionError(f"The order of {column!r} must name 2 or more nonempty categories; got {order!r}.")
    return categories


def _parse_special_values(column: str, codes: Any) -> tuple[float, ...]:
    """Return the sorted numbers in `codes`, which is one number, a list or comma-separated text."""
    items = codes.split(",") if isinstance(codes, str) else codes if isinstance(codes, Iterable) else [codes]
    try:
        values = sorted({float(item) + 0.0 for item in items})
    except TypeError, ValueError:
        values = []
    if not (0 < len(values) <= MAX_SPECIAL_VALUES and all(abs(value) < 1e300 for value in values)):
        raise OptionError(f"The special values of {column!r} must be 1 to {MAX_SPECIAL_VALUES} numbers; got {codes!r}.")
    return tuple(values)
