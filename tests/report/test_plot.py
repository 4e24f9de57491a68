"""Plots, measured in a browser."""

from xml.etree import ElementTree

import pytest

import treegen
from tests import conformance
from tests.ensembles import make_random_ensemble
from tests.support import EXAMPLES, make_random_table
from treegen.errors import OptionError

UNPRUNED = {"algorithm": "cart", "prune": "none"}
SVG = "{http://www.w3.org/2000/svg}"

MODEL_FACTORIES = {
    "Chinese": lambda: treegen.train(EXAMPLES / "loan.csv", "是否放贷"),
    "hostile": lambda: conformance.train_on_table("adversarial text")[0],
    "wide letters": lambda: treegen.train(
        {"W" * 70: ["M" * 90, "龍" * 50], "y": ["W" * 60, "@" * 60]}, "y", **UNPRUNED
    ),
    "200 leaves": lambda: treegen.train(make_random_table(4, n_rows=900, n_classes=0), "y", **UNPRUNED, max_leaves=200),
    "one leaf": lambda: conformance.train_on_table("one row")[0],
}
MEASURE_SCRIPT = """() => {
  const box = (element) => element.getBoundingClientRect();
  const isInside = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  const isDisjoint = (a, b) => a.right <= b.left || b.right <= a.left || a.bottom <= b.top || b.bottom <= a.top;
  const plot = box(document.querySelector("svg")), groups = [...document.querySelectorAll("g")];
  const parts = [...groups.map((g) => g.firstElementChild), ...document.querySelectorAll("svg > text")].map(box);
  return {
    boxes: groups.length,
    clipped: parts.filter((part) => !isInside(part, plot)).length,
    overflowing: [...document.querySelectorAll("g text")]
      .filter((t) => !isInside(box(t), box(t.parentNode.children[0]))).length,
    overlapping: parts.filter((a, index) => parts.slice(0, index).some((b) => !isDisjoint(a, b))).length,
  };
}"""


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_tree_plot_has_no_overlap_or_clipping(name, open_html):
    model = MODEL_FACTORIES[name]()
    measured = open_html('<meta charset="utf-8">' + model.plot()).evaluate(MEASURE_SCRIPT)
    assert measured == {"boxes": model.ensemble.tree.n_nodes, "clipped": 0, "overflowing": 0, "overlapping": 0}


def test_large_tree_plot_limits_depth_and_counts_hidden_rules():
    for svg in (conformance.train_wide_tree().plot(depth=2), conformance.train_wide_tree()._repr_svg_()):
        texts = "".join(ElementTree.fromstring(svg).itertext())
        assert "rules below" in texts
        assert svg.count("<g ") < 64


@pytest.mark.parametrize("shape", ["scorecard", "scorecard, three classes", "empty scorecard", "forest"])
def test_ensemble_plot_has_no_overlap_or_clipping(shape, open_html):
    model = make_random_ensemble(shape)
    measured = open_html('<meta charset="utf-8">' + model.plot()).evaluate(MEASURE_SCRIPT)
    rows = model.n_rules + 1 if model.kind == "scorecard" else len(model.inputs)
    assert measured == {"boxes": rows, "clipped": 0, "overflowing": 0, "overlapping": 0}


def test_scorecard_bar_lengths_are_proportional_to_points(tmp_path):
    model = make_random_ensemble("scorecard")
    points = [model.ensemble.transform.base[0], *(rule.points[0] for rule in model.rules())]
    rows = list(ElementTree.fromstring(model.plot()).iter(SVG + "g"))
    bars = [row.findall(SVG + "rect")[1].attrib for row in rows]
    scale = float(bars[0]["width"]) / abs(points[0])
    zero = float(rows[0].find(SVG + "path").get("d")[1:].split()[0])
    assert min(points) < 0 < max(points)
    for row, bar, amount in zip(rows, bars, points, strict=True):
        assert float(bar["width"]) == pytest.approx(scale * abs(amount), abs=0.2)
        assert float(bar["x"]) == pytest.approx(zero + scale * min(amount, 0), abs=0.3)
        assert row.findall(SVG + "text")[-1].text == f"{amount:+.0f}"
    model.plot(tmp_path / "points.png")
    assert (tmp_path / "points.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(OptionError, match="--depth 2"):
        model.plot(depth=2)
