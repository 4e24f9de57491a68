"""Rendering a model as SVG, and rasterizing SVG to PNG."""

import math
from functools import cache, partial

from treegen.analysis.plot import bar_layout, tree_layout
from treegen.codegen.backend import get_template_loader
from treegen.errors import LimitError, OptionError
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import escape_unprintable
from treegen.model.tree import Tree
from treegen.utils.logging import log_warning

MAX_PLOT_NODES = 500  # The default depth of a plot is the greatest that shows at most this many nodes.
_FONT_FAMILY = "'DejaVu Sans', Verdana, 'Liberation Sans', Arial, 'Noto Sans', 'Noto Sans CJK SC', sans-serif"
_STYLE = {
    "fonts": _FONT_FAMILY,
    "FONT": tree_layout.FONT_SIZE,
    "LINE": tree_layout.LINE_HEIGHT,
    "PAD": tree_layout.PADDING,
    "BAR": tree_layout.BAR_HEIGHT,
}
_MAX_NODES_PER_PAGE = 48
_MAX_PIXELS = 80e6
_MAX_SIDE_PIXELS = 32_000


def find_max_depth(tree: Tree, max_nodes: int) -> int:
    return max(1, sum(nodes.stop <= max_nodes for nodes in tree.depth_slices) - 1)


def find_page_depths(tree: Tree, pages: list[tuple[float, float]]) -> list[int]:
    """Return the maximum depth that fits on each (width, height) in `pages`."""
    compute_layout = cache(partial(tree_layout.compute_tree_layout, tree))
    max_depth = sum(nodes.stop <= _MAX_NODES_PER_PAGE for nodes in tree.depth_slices) - 1
    depths = []
    for width, height in pages:
        depth = min(max_depth, tree_layout.compute_depth_bound(width))
        while depth > 0 and (compute_layout(depth).width > width or compute_layout(depth).height > height):
            depth -= 1
        depths.append(depth)
    return depths


def render_svg(model: Ensemble, max_depth: int | None = None, templates: str | None = None) -> str:
    if model.is_tree:
        return render_tree_svg(model.tree, max_depth, templates)
    if max_depth is not None and not model.rule_list:
        raise OptionError(f"--depth {max_depth} requires one tree; got kind={model.kind!r}, which is plotted as bars.")
    if model.rule_list:
        chart = bar_layout.build_rule_list_chart(model, model.rule_list)
    else:
        chart = bar_layout.build_points_chart(model) if model.has_points else bar_layout.build_importance_chart(model)
    return get_template_loader(templates).render_template("picture/bars.svg.j2", _STYLE | {"chart": chart})


def render_tree_svg(tree: Tree, max_depth: int | None, templates: str | None, *, links: bool = False) -> str:
    """Render `tree`. With `links`, each node links to its row in the report."""
    if max_depth is not None and max_depth < 0:
        raise OptionError(f"--depth must be 0 or more; got {max_depth}.")
    depth = find_max_depth(tree, MAX_PLOT_NODES) if max_depth is None else max_depth
    layout = tree_layout.compute_tree_layout(tree, depth)
    context = {"layout": layout, "target": escape_unprintable(tree.schema.target), "links": links}
    return get_template_loader(templates).render_template("picture/tree.svg.j2", _STYLE | context)


def render_png(svg: str) -> bytes:
    width, height = (float(svg.split(f' {name}="', 1)[1].split('"', 1)[0]) for name in ("width", "height"))
    scale = min(2, math.sqrt(_MAX_PIXELS / (width * height)), _MAX_SIDE_PIXELS / max(width, height))
    if scale < 0.75:
        raise LimitError(f"{width:,.0f}×{height:,.0f} pixels is too large for a PNG. Reduce --depth, or write SVG.")
    # A character that no installed font has renders as the same box as an unassigned code point.
    for character in {"A", *sorted({c for c in svg if ord(c) > 0x2E7F})[:1]}:
        if _rasterize_glyph(character) == _rasterize_glyph("\U000e0fff"):
            log_warning(f"No installed font has {character!r}, so the PNG lacks some text. Install one, or write SVG.")
    return _rasterize_svg(svg, width=round(width * scale))


def _rasterize_glyph(character: str) -> bytes:
    text = f'<text y="15" font-family="{_FONT_FAMILY}">{character}</text>'
    return _rasterize_svg(f'<svg xmlns="http://www.w3.org/2000/svg" width="20" height="20">{text}</svg>')


def _rasterize_svg(svg: str, **settings: int) -> bytes:
    import resvg_py

    return bytes(resvg_py.svg_to_bytes(svg_string=svg, **settings))
