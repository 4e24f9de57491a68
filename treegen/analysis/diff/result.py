"""The result of comparing two models."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from treegen.analysis.notebook import NotebookDisplay, format_html_table, format_html_text
from treegen.analysis.proofs.outputs import format_row
from treegen.analysis.tables import truncate_lists
from treegen.errors import format_plural
from treegen.model.formatting import format_percent, format_rounded, format_value
from treegen.model.schema import Label

_MAX_TRANSITIONS = 20
MAX_DISPLAYED_DIFFS = 50


@dataclass(frozen=True)
class RegionDiff:
    """A region in which two trees differ, in the prediction or only in the probabilities."""

    conditions: list[str]
    old: Label
    new: Label
    rows: int | None
    old_probabilities: dict[Label, float] = field(default_factory=dict)
    new_probabilities: dict[Label, float] = field(default_factory=dict)

    def heading(self, event: Label | None) -> str:
        text = f"Still {format_value(self.old)}"
        if self.old != self.new:
            text = f"{format_value(self.old)} → {format_value(self.new)}"
        before = self.old_probabilities
        after = self.new_probabilities
        if before != after:
            deltas = {label: abs(after.get(label, 0) - before.get(label, 0)) for label in (*before, *after)}
            label = event if event is not None and deltas.get(event) else max(deltas, key=deltas.__getitem__)
            values = before.get(label, 0.0), after.get(label, 0.0)
            digits = next((n for n in range(3, 17) if len({f"{value:.{n}f}" for value in values}) == 2), 17)
            text += f", probability of {format_value(label)} {values[0]:.{digits}f} → {values[1]:.{digits}f}"
        return text if self.rows is None else f"{text} ({format_plural(self.rows, 'row')})"


@dataclass(frozen=True)
class ComponentDiff:
    """A rule or another component that differs. `old` is None if it was added, and `new` if it was removed."""

    part: str
    old: str | None
    new: str | None
    change: str = ""  # One of added, removed, changed and moved.

    def __post_init__(self) -> None:
        change = "added" if self.old is None else "removed" if self.new is None else "changed"
        object.__setattr__(self, "change", self.change or change)


@dataclass(frozen=True)
class ModelDiff(NotebookDisplay):
    """Falsy only if the two models give the same prediction and probabilities for every possible row."""

    regions: list[RegionDiff]  # Set if both models are trees, or small enough to expand to trees.
    changes: list[ComponentDiff] = field(default_factory=list)  # Set unless both are trees.
    rows: int | None = None
    changed: int | None = None  # The number of rows whose prediction or probabilities change.
    moves: list[dict[str, Any]] | None = None  # For each pair of different predictions: the rows, and their event rate.
    answers_only: bool = False
    event: Label | None = None
    equivalent: bool = False  # Whether `changes` are shown to affect no row.
    example: dict[str, Any] | None = None  # A row on which the models differ, with the outputs of each as text.
    example_outputs: tuple[str, str] | None = None
    max_score_change: float | None = None
    is_change_exact: bool = True  # False if the solver only bounded `max_score_change` from above.
    is_undecided: bool = False  # The parts differ, and the solver could not tell whether that affects any row.

    def __len__(self) -> int:
        return 0 if self.equivalent else len(self.changes or self.regions)

    def with_rows(self, rows: int, moves: Counter[tuple[Label, Label]]) -> ModelDiff:
        """Add row counts. `moves` counts the changed rows by (old, new) prediction, which may be equal."""
        transitions = [{"old": old, "new": new, "rows": n} for (old, new), n in moves.most_common() if n and old != new]
        return replace(self, rows=rows, changed=moves.total(), moves=transitions)

    def lines(self, most: int | None = MAX_DISPLAYED_DIFFS) -> Iterator[str]:
        """Yield the lines for at most `most` differences. With None, omit and truncate nothing."""
        lines = list(self._format_lines(most, truncate=most is not None))
        yield from lines
        if most is not None and lines != list(self._format_lines(most, truncate=False)):
            yield "Long lists are cut short. --all gives them in full."

    def _format_lines(self, limit: int | None, *, truncate: bool) -> Iterator[str]:
        def format_text(text: str, compared_with: str | None = None) -> str:
            return truncate_lists(text, compared_with) if truncate else text

        if self.changes and not self.equivalent:
            yield f"The models differ in {format_plural(len(self), 'part')}."
        elif self.regions:
            yield f"The models disagree in {format_plural(len(self), 'region')}."
        elif self.answers_only:
            yield "The answers agree on every possible row. Probabilities were not compared."
        else:
            yield "The models agree on every possible row."
        if self.example is not None and self.example_outputs:
            yield f"For example, {format_row(self.example)}"
            yield from (f"  {name}: {text}" for name, text in zip(("old", "new"), self.example_outputs, strict=True))
        if self.is_undecided:
            yield "Whether that changes any row was not decided. A longer --timeout may decide it."
        if self.max_score_change:
            qualifier = "up to" if self.is_change_exact else "no more than"
            yield f"The score changes by {qualifier} {format_rounded(self.max_score_change)}."
        if self.rows is not None:
            changed = self.changed or 0
            transitions = self.moves or []
            yield f"{changed:,} of {format_plural(self.rows, 'row')} change ({changed / (self.rows or 1):.1%})."
            for transition in transitions[:_MAX_TRANSITIONS]:
                count = format_plural(transition["rows"], "row")
                if transition.get("event_rate") is not None:
                    count += f", {format_value(self.event)} in {format_percent(transition['event_rate'])}"
                yield f"  {format_value(transition['old'])} → {format_value(transition['new'])}: {count}"
            if n_same_prediction := changed - sum(transition["rows"] for transition in transitions):
                yield f"  only in their probabilities: {format_plural(n_same_prediction, 'row')}"
        for region in () if self.changes else self.regions[:limit]:
            yield ""
            yield region.heading(self.event)
            yield from (f"  {'and' if i else 'if '} {format_text(text)}" for i, text in enumerate(region.conditions))
        for change in self.changes[:limit]:
            yield ""
            yield change.part
            if change.change == "moved":
                yield f"    {format_text(change.new or '')}"
                continue
            for sign, text, other in (("-", change.old, change.new), ("+", change.new, change.old)):
                if text is not None:
                    yield f"  {sign} {format_text(text, other)}"
        if limit is not None and len(self) > limit:
            yield ""
            yield f"{len(self) - limit:,} more are not shown. --all lists them."

    def _repr_html_(self) -> str:
        summary = format_html_text(*takewhile(bool, self.lines(0)))
        if self.changes:
            rows = [[item.part, item.change, item.old or "", item.new or ""] for item in self.changes]
            return summary + format_html_table("", ["part", "change", "old", "new"], rows)
        rows = [[" and ".join(region.conditions), region.heading(self.event)] for region in self.regions]
        return summary + (format_html_table("", ["if", "change"], rows) if rows else "")

    def __str__(self) -> str:
        return "\n".join(self.lines())
