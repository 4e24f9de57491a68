"""Normalization of a file's numbers and dates to the syntax that every backend parses.

A value such as 9.500 or 01/02/2024 is ambiguous. Only three things may resolve it: the user's option, the column's
format in training, and the column's other values. Otherwise it is an error.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treegen.data.arrow_arrays import match_regex, to_numpy
from treegen.data.parsing import dates, numbers
from treegen.data.parsing.markers import DEFAULT_MARKERS
from treegen.model.schema import ColumnFormat
from treegen.model.structure import Array
from treegen.options import ReadOptions
from treegen.utils.logging import log_warning

_ASCII_TRANSLATION = numbers.FULL_WIDTH_TO_ASCII | {ord(a): ord(b) for a, b in zip("‘’“”–", "''\"\"-", strict=True)}
_SAMPLE_SIZE = 200


def normalize_category(text: str) -> str:
    """Return a comparison key for `text` that ignores case, extra spaces, curly quotes and a final period."""
    plain = " ".join(unicodedata.normalize("NFC", text).translate(_ASCII_TRANSLATION).casefold().split())
    return plain[:-1] if plain.endswith(".") and plain[-2:-1].isalpha() else plain


class AmbiguousValueError(Exception):
    """The value at `index` has two interpretations, and nothing selects one."""

    def __init__(self, index: int, reason: str) -> None:
        self.index = index
        self.reason = reason


class ConventionMatches(NamedTuple):
    """Bool (n_values,) masks of the values that are valid under two conventions."""

    exclusive: dict[str, Array]  # For each convention, the values that are valid under it alone.
    ambiguous: Array  # The values that are valid under both, with different meanings.


class ConventionMessages(NamedTuple):
    ambiguous: str
    conflicts: dict[str, str]  # By convention: the error for a value that contradicts it.


_MARK_MESSAGES = ConventionMessages(
    "may hold decimals or thousands. Pass --decimal point or comma",
    {mark: f"is not a number with a decimal {mark}" for mark in ("point", "comma")},
)
_ORDER_MESSAGES = ConventionMessages(
    "may have the day or the month first. Pass --date-order dmy or mdy",
    {"dmy": "cannot have the day first", "mdy": "cannot have the month first"},
)


@dataclass
class _ColumnState:
    """What has been inferred about one column so far."""

    convention: str | None = None  # Its decimal mark, or its order of day and month.
    column_format: ColumnFormat = field(default_factory=ColumnFormat)
    has_percentages: bool = False
    has_plain_numbers: bool = False


class ValueNormalizer:
    """Normalizes the columns of one file. `trained` is a column's format in the model, or None during training."""

    def __init__(self, options: ReadOptions, delimiter: str | None = None, sample: Callable[[], Any] | None = None):
        self._options = options
        self._delimiter = delimiter
        self._sample_cells = sample
        self._column_states: defaultdict[str, _ColumnState] = defaultdict(_ColumnState)
        self.rewritten_columns: set[str] = set()  # Columns whose raw text generated code cannot parse.
        self.user_markers = frozenset(marker.strip() for marker in options.missing)
        self.missing_markers = DEFAULT_MARKERS | {marker.lower() for marker in self.user_markers}
        # For a file that is read in batches: the distinct values of a column in each batch, from the first.
        self.iter_column_batches: Callable[[str], Iterator[Any]] | None = None
        self.get_guessed_encoding: Callable[[], str | None] = lambda: None

    def get_column_format(self, name: str) -> ColumnFormat:
        return self._column_states[name].column_format

    def reset_columns(self) -> None:
        """Discard the inferred conventions, so that the file can be read for another model."""
        self._column_states.clear()

    @cached_property
    def may_use_decimal_comma(self) -> bool:
        """Whether the file has signs of a decimal comma. That is a reason to reject 1.234, never to read it as 1234."""
        return self._delimiter == ";" or self._sampled_decimal_mark == "comma"

    @cached_property
    def _sampled_decimal_mark(self) -> str | None:
        """The decimal mark inferred from the file's first cells, across all columns."""
        if self._sample_cells is None:
            return None
        cells = pc.utf8_trim_whitespace(self._sample_cells())
        cells = cells.filter(match_regex(cells, "[0-9][.,][0-9]"))
        return _infer_convention(_match_number_conventions(numbers.strip_units(cells, numbers.detect_unit(cells))))

    def can_parse_as_plain(self, name: str, text: Any, trained: ColumnFormat | None) -> bool:
        """Return whether `text`, which parses as plain numbers, is correct without `normalize_numbers`."""
        state = self._column_states[name]
        if state.has_percentages or (trained and trained.percent):
            return False
        if "comma" in (self._options.decimal, state.convention, trained and trained.decimal):
            return False
        needs_convention = self.may_use_decimal_comma or self.iter_column_batches is not None
        if needs_convention and state.convention is None and pc.any(pc.match_substring(text, ".")).as_py():
            if self.may_use_decimal_comma:
                if not _match_number_conventions(text.slice(0, _SAMPLE_SIZE)).exclusive["point"].any():
                    return False
                state.column_format = replace(state.column_format, decimal="point")
            state.convention = "point"
        return True

    def check_percent_scale(self, values: Array, trained: ColumnFormat) -> None:
        """Reject magnitudes above 1 if training saw percentages. A workbook or a Parquet file stores 12% as 0.12."""
        if trained.percent and not self._options.fractions and (is_over_1 := np.abs(values) > 1).any():
            raise AmbiguousValueError(int(is_over_1.argmax()), _MISSING_PERCENT_MESSAGE)

    def match_numbers(self, name: str, values: Any) -> Array:
        state = self._column_states[name]
        state.column_format = replace(state.column_format, unit=numbers.detect_unit(values))
        expand_suffixes = len(values) > numbers.MAX_LOW_CARDINALITY
        stripped = numbers.strip_units(values, state.column_format.unit, expand_suffixes=expand_suffixes)
        by_mark = numbers.match_decimal_marks(stripped)
        return by_mark["point"] | by_mark["comma"] | numbers.is_plain_number(values)

    def normalize_numbers(self, name: str, values: Any, trained: ColumnFormat | None) -> Any:
        """Return the trimmed `values` with their numbers in plain syntax."""
        state = self._column_states[name]
        unit = (trained and trained.unit) or state.column_format.unit
        if unit is None and numbers.is_currency(symbol := numbers.detect_unit(values)):
            unit = symbol
        stripped = numbers.strip_units(values, unit, expand_suffixes=True)
        if trained is None and unit and not numbers.is_currency(unit):
            lacks_unit = numbers.is_plain_number(values) & match_regex(values, "[1-9]")
            if lacks_unit.any():
                raise AmbiguousValueError(int(lacks_unit.argmax()), f"has no unit, but other values end in {unit!r}")

        def match_values(text: Any) -> ConventionMatches:
            return _match_number_conventions(numbers.strip_units(text, unit, expand_suffixes=True))

        matches = _match_number_conventions(stripped)
        ambiguous = stripped.filter(matches.ambiguous)
        default = self._choose_default_mark(ambiguous, is_currency=numbers.is_currency(unit))
        option = self._options.decimal
        trained_mark = trained.decimal if trained else None
        if trained_mark and not option and self._is_trained_mark_ambiguous(trained_mark, ambiguous):
            trained_mark = default = None
        mark: Any = self._resolve_convention(name, _MARK_MESSAGES, matches, match_values, option, trained_mark, default)
        mark = mark or "point"
        is_number = numbers.match_decimal_marks(stripped)[mark]
        self._check_percentages(state, stripped, is_number, trained)
        needs_mark = self.may_use_decimal_comma or match_regex(stripped.filter(is_number), ",").any()
        decimal = option or (state.convention and mark if needs_mark else None)
        state.column_format = ColumnFormat(decimal or None, state.has_percentages, unit)

        plain = pc.if_else(is_number, numbers.to_plain_numbers(stripped, mark), values)
        changed = np.flatnonzero(to_numpy(pc.not_equal(plain, values)))
        if len(changed) and name not in self.rewritten_columns:
            before = values[changed[-1]].as_py()
            after = float(plain[changed[-1]].as_py())
            text = f"Column {name!r}: rewrote its numbers in the plain form that generated code takes."
            log_warning(text, example=f"{before!r} is {after:.15g}")
            self.rewritten_columns.add(name)
        return plain

    def _is_trained_mark_ambiguous(self, trained: str, ambiguous: Any) -> bool:
        """Return whether the `trained` mark would read possible thousands as fractions, or 12.5% as 12500%."""
        as_fractions = match_regex(ambiguous, "[.]" if trained == "point" else ",")
        if (match_regex(ambiguous, "%$") & ~as_fractions).any():
            return True
        return bool(as_fractions.any()) and self._sampled_decimal_mark not in (None, trained)

    def _choose_default_mark(self, ambiguous: Any, *, is_currency: bool) -> str | None:
        """Return the mark to assume without evidence: a point for 1.234, and for 1,234 in a comma-delimited file."""
        if self.may_use_decimal_comma or (is_currency and match_regex(ambiguous, "[.]").any()):
            return None
        return None if self._delimiter != "," and match_regex(ambiguous, ",").any() else "point"

    def _check_percentages(
        self, state: _ColumnState, text: Any, is_number: Array, trained: ColumnFormat | None
    ) -> None:
        is_percent = is_number & match_regex(text, "%$")
        is_plain = is_number & ~is_percent & match_regex(text, "[1-9]")  # Zero is the same either way.
        state.has_percentages |= bool(is_percent.any())
        state.has_plain_numbers |= bool(is_plain.any())
        if self._options.fractions:
            return
        if trained and trained.percent and is_plain.any():
            raise AmbiguousValueError(int(is_plain.argmax()), _MISSING_PERCENT_MESSAGE)
        if trained and trained.percent is False and is_percent.any():
            reason = "has a percent sign, but training saw none. If it saw 12% as 0.12, pass --fractions"
            raise AmbiguousValueError(int(is_percent.argmax()), reason)
        if state.has_percentages and state.has_plain_numbers:
            if is_plain.any():
                raise AmbiguousValueError(int(is_plain.argmax()), "has no percent sign, but other values do")
            raise AmbiguousValueError(int(is_percent.argmax()), "has a percent sign, but other values do not")

    def normalize_dates(self, name: str, values: Any, trained: ColumnFormat | None) -> Any:
        """Return the trimmed `values` with their dates in ISO format."""
        texts = values.to_pylist()
        state = self._column_states[name]
        pairs = [dates.parse_date_candidates(text) for text in texts]

        def match_values(text: Any) -> ConventionMatches:
            return _match_date_conventions([dates.parse_date_candidates(value) for value in text.to_pylist()])

        option = self._options.date_order
        trained_order = trained.date_order if trained else None
        matches = _match_date_conventions(pairs)
        order: Any = self._resolve_convention(name, _ORDER_MESSAGES, matches, match_values, option, trained_order, None)
        if order and state.column_format.date_order is None:
            first = "day" if order == "dmy" else "month"
            log_warning(f"Column {name!r}: read dates with the {first} first. Generated code takes ISO dates.")
        state.column_format = ColumnFormat(date_order=order)
        normalized = []
        for index, ((day_first, month_first), text) in enumerate(zip(pairs, texts, strict=True)):
            iso = month_first if order == "mdy" else day_first
            if iso and dates.has_ambiguous_century(text, iso):
                reason = f"may be in {iso[:4]} or a century earlier. Write years with four digits"
                raise AmbiguousValueError(index, reason)
            if iso and not text.startswith(iso[:10]):
                self.rewritten_columns.add(name)
            normalized.append(iso or text)
        return pa.array(normalized, pa.large_string())

    def rewrite_values(self, name: str, values: Any, rewrite: Callable[[str], str | None]) -> Any:
        """Apply `rewrite` to months or times of day, whose formats are unambiguous."""
        texts = values.to_pylist()
        normalized = [rewrite(text) or text for text in texts]
        if normalized != texts:
            self.rewritten_columns.add(name)
        return pa.array(normalized, pa.large_string())

    def _resolve_convention(
        self,
        name: str,
        messages: ConventionMessages,
        matches: ConventionMatches,
        match_values: Callable[[Any], ConventionMatches],
        option: str | None,
        trained: str | None,
        default: str | None,
    ) -> str | None:
        """Return the column's convention, or None while its values mean the same under both."""
        state = self._column_states[name]
        reason = "as the others were read"
        resolved = option or state.convention
        if resolved is None and trained and matches.ambiguous.any():
            resolved = trained
            reason = "as in training"
        resolved = resolved or _infer_convention(matches)
        if resolved is None and matches.ambiguous.any():
            batches = self.iter_column_batches(name) if self.iter_column_batches else iter(())
            resolved = next(filter(None, (_infer_convention(match_values(batch)) for batch in batches)), default)
            if resolved is None:
                raise AmbiguousValueError(int(matches.ambiguous.argmax()), messages.ambiguous)
        if resolved is None:
            return None
        if not option and trained not in (None, resolved) and matches.ambiguous.any():
            raise AmbiguousValueError(int(matches.ambiguous.argmax()), messages.ambiguous)
        for convention, mask in matches.exclusive.items():
            if convention != resolved and mask.any():
                flag = "--decimal" if messages is _MARK_MESSAGES else "--date-order"
                message = f"{messages.conflicts[resolved]}, {reason}. Correct it, or pass {flag}"
                raise AmbiguousValueError(int(mask.argmax()), message)
        state.convention = resolved
        return resolved


_MISSING_PERCENT_MESSAGE = (
    "has no percent sign, but training saw percentages. Add the sign or, if 0.12 is 12%, pass --fractions"
)


def _infer_convention(matches: ConventionMatches) -> str | None:
    """Return the convention with the most exclusive matches, or None if there are none."""
    counts = {convention: int(mask.sum()) for convention, mask in matches.exclusive.items()}
    convention = max(counts, key=counts.__getitem__)
    return convention if counts[convention] else None


def _match_number_conventions(values: Any) -> ConventionMatches:
    by_mark = numbers.match_decimal_marks(values)
    exclusive = {"point": by_mark["point"] & ~by_mark["comma"], "comma": by_mark["comma"] & ~by_mark["point"]}
    return ConventionMatches(exclusive, by_mark["point"] & by_mark["comma"] & match_regex(values, "[.,]"))


def _match_date_conventions(pairs: list[tuple[str | None, str | None]]) -> ConventionMatches:
    day_first = np.array([pair[0] is not None for pair in pairs], bool)
    month_first = np.array([pair[1] is not None for pair in pairs], bool)
    differ = np.array([pair[0] != pair[1] for pair in pairs], bool)
    exclusive = {"dmy": day_first & ~month_first, "mdy": month_first & ~day_first}
    return ConventionMatches(exclusive, day_first & month_first & differ)
