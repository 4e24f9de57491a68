"""The layout of a tree plot. Depth increases to the right, so that long labels never overlap."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate

import numpy as np

from treegen.errors import format_plural
from treegen.model.captions import format_branch, format_event_rate, format_prediction
from treegen.model.formatting import format_row_count, format_value
from treegen.model.tree import Tree

FONT_SIZE = 12
LINE_HEIGHT = 16
PADDING = 8
BAR_HEIGHT = 8
MARGIN = 16
_ROW_SPACING = 8
_COLUMN_SPACING = 36
_MIN_TEXT_WIDTH = 110
_MAX_TEXT_WIDTH = 220
_MAX_CATEGORIES = 8
# The Okabe-Ito palette, which is distinguishable with any common form of color blindness.
PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442"]
GRAY = "#999999"


@dataclass
class NodeBox:
    node: int
    lines: list[tuple[str, str]]  # (text, style)
    bar_segments: list[tuple[float, float, str]]  # (start, length, color), as fractions of the bar's width.
    color: str | None  # None for an internal node.
    row_fraction: float
    width: float = 0
    x: float = 0
    y: float = 0
    parent: NodeBox | None = None

    @property
    def height(self) -> float:
        return 2 * PADDING + LINE_HEIGHT * len(self.lines) + BAR_HEIGHT + 2


@dataclass
class TreeLayout:
    boxes: list[NodeBox]
    legend: list[tuple[float, float, str, str]] = field(default_factory=list)  # (x, y, color, text)
    width: float = 0
    height: float = 0


def estimate_text_width(text: str) -> float:
    """Return an upper bound for common bold sans-serif fonts, in pixels. The viewer's font is unknown."""
    return FONT_SIZE * sum(map(_estimate_character_width, text))


@cache
def _estimate_character_width(character: str) -> float:
    """Return the width in ems."""
    for characters, width in (("iIjl .,:;'|", 0.4), ("frt()", 0.5), ("mwMW@%", 1.1), ("<>=+#&", 0.85)):
        if character in characters:
            return width
    if character.isascii():
        return 0.85 if character.isupper() else 0.7
    if ord(character) > 0xFFFF:
        return 1.25
    return 1.05 if unicodedata.east_asian_width(character) in "WF" else 0.9


def wrap_text(text: str, width: float) -> list[str]:
    if estimate_text_width(text) < width and "  " not in text and text == text.strip(" "):
        return [text]
    lines = [""]
    remaining_width = width
    for word in re.findall(r"\(or [^)]*\)|[^ ]+", text):
        if lines[-1] and estimate_text_width(" " + word) > remaining_width:
            lines.append("")
            remaining_width = width
        for character in " " + word if lines[-1] else word:
            if (character_width := estimate_text_width(character)) > remaining_width:
                lines.append("")
                remaining_width = width
            lines[-1] += character
            remaining_width -= character_width
    return lines


def assign_class_colors(tree: Tree) -> list[str]:
    """Return a color for each class. All but the 7 most frequent classes are gray."""
    sizes = tree.value[0] if tree.counts is None else tree.counts[0]
    top_classes = sorted(np.argsort(-sizes, kind="stable")[: len(PALETTE)].tolist())
    return [PALETTE[top_classes.index(k)] if k in top_classes else GRAY for k in range(len(tree.schema.classes))]


def compute_bar_segments(
    tree: Tree, node: int, colors: list[str], extent: tuple[float, float]
) -> list[tuple[float, float, str]]:
    """Return the class distribution or, for regression, the position of the node's mean within `extent`."""
    if tree.statistics is None and tree.n_children[node]:  # Without statistics, only leaves have values.
        return []
    if tree.schema.is_regression:
        return [(0, max(0.02, float(tree.value[node, 0] - extent[0]) / (extent[1] - extent[0] or 1)), PALETTE[0])]
    fractions = tree.value[node] if tree.counts is None else tree.counts[node] / (tree.counts[node].sum() or 1)
    lengths = fractions.tolist()
    return [segment for segment in zip(accumulate(lengths, initial=0.0), lengths, colors, strict=False) if segment[1]]


def compute_depth_bound(width: float) -> int:
    """Return the maximum depth that can fit in `width`, with boxes of the minimum width."""
    return int((width - 2 * MARGIN + _COLUMN_SPACING) // (2 * PADDING + _MIN_TEXT_WIDTH + _COLUMN_SPACING)) - 1


def compute_tree_layout(tree: Tree, max_depth: int) -> TreeLayout:
    traversal = tree.traversal
    colors = assign_class_colors(tree)
    n_rules = tree.sum_subtrees((tree.n_children == 0).astype(int))
    extent = (tree.value.min(), tree.value.max())
    support = tree.statistics.support if tree.statistics else np.zeros(tree.n_nodes)
    boxes: dict[int, NodeBox] = {}
    for node, depth in traversal.iter_preorder():
        if depth <= max_depth:
            is_leaf = not traversal.children[node]
            color = None
            if is_leaf:
                color = PALETTE[0] if tree.class_indices is None else colors[tree.class_indices[node]]
            fraction = float(support[node] / (support[0] or 1))
            n_hidden_rules = int(n_rules[node]) if depth == max_depth and not is_leaf else 0
            lines = _format_node_lines(tree, node, fraction, n_hidden_rules)
            segments = compute_bar_segments(tree, node, colors, extent)
            boxes[node] = NodeBox(node, lines, segments, color, fraction, parent=boxes.get(traversal.parent[node]))

    layout = TreeLayout(list(boxes.values()))
    x = float(MARGIN)
    for depth_slice in tree.depth_slices[: max_depth + 1]:
        column = [boxes[node] for node in range(depth_slice.start, depth_slice.stop)]
        width = 2 * PADDING + max(_MIN_TEXT_WIDTH, *(estimate_text_width(t) for box in column for t, _ in box.lines))
        for box in column:
            box.x = x
            box.width = width
        x += width + _COLUMN_SPACING
    layout.width = max(x - _COLUMN_SPACING + MARGIN, 2 * _MAX_TEXT_WIDTH)
    top = _add_legend(tree, colors, layout)

    # Each subtree occupies its own horizontal band.
    children = {node: [child for child in traversal.children[node] if child in boxes] for node in boxes}
    band_height = dict.fromkeys(boxes, 0.0)
    band_top = {0: top}
    for node in reversed(boxes):
        band_height[node] = max(boxes[node].height + _ROW_SPACING, sum(band_height[child] for child in children[node]))
    for node, siblings in children.items():
        y = band_top[node] + (band_height[node] - sum(band_height[child] for child in siblings)) / 2
        for child in siblings:
            band_top[child] = y
            y = y + band_height[child]
    for node in reversed(boxes):
        box = boxes[node]
        ends = [boxes[child] for child in children[node][:1] + children[node][-1:]]
        center = sum(end.y + end.height / 2 for end in ends) / 2 if ends else band_top[node]
        max_y = band_top[node] + band_height[node] - _ROW_SPACING - box.height
        box.y = min(max(center - box.height / 2, band_top[node]), max_y)
    layout.height = top + band_height[0] + MARGIN - _ROW_SPACING
    return layout


def _format_node_lines(tree: Tree, node: int, fraction: float, n_hidden_rules: int) -> list[tuple[str, str]]:
    parts = [(format_branch(tree, node, _MAX_CATEGORIES) if node else format_value(tree.schema.target), "test")]
    rows = ""
    if tree.statistics:
        rows = f"{format_row_count(tree.statistics.support[node])}, {fraction:.{0 if fraction >= 0.1 else 1}%}"
    if not tree.n_children[node]:
        parts.append((f"→ {format_prediction(tree, node)}", "answer"))
        if tree.class_indices is not None:
            parts.append((f"probability {tree.value[node, tree.class_indices[node]]:.2f}", "remark"))
        parts.append((f"rule {tree.rule_numbers[node]}" + (f": {rows}" if rows else ""), "remark"))
    elif rows:
        parts.append((f"{rows}, mean {format_prediction(tree, node)}" if tree.schema.is_regression else rows, "remark"))
    if event := format_event_rate(tree, node):
        parts.append((event, "remark"))
    if n_hidden_rules:
        parts.append((f"+ {format_plural(n_hidden_rules, 'rule')} below", "answer"))
    return [(line, style) for text, style in parts for line in wrap_text(text, _MAX_TEXT_WIDTH)]


def _add_legend(tree: Tree, colors: list[str], layout: TreeLayout) -> float:
    """Add the legend to `layout`, and return the y coordinate at which the tree starts."""
    labeled_colors = zip(colors, tree.schema.classes, strict=True)
    entries = [(color, format_value(label)) for color, label in labeled_colors if color != GRAY]
    if GRAY in colors:
        entries.append((GRAY, "other classes"))
    if not colors:
        entries.append((PALETTE[0], "mean, from lowest to highest"))
    x = y = float(MARGIN)
    for color, text in entries:
        entry_width = 2 * LINE_HEIGHT + estimate_text_width(text)
        if x > MARGIN and x + entry_width > layout.width:
            x = MARGIN
            y = y + LINE_HEIGHT + 2
        layout.legend.append((x, y, color, text))
        x += entry_width
        layout.width = max(layout.width, x)
    return y + LINE_HEIGHT + MARGIN
