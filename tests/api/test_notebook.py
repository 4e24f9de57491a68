"""Results as a notebook displays them, and lazy frames as input."""

from xml.etree import ElementTree

import polars as pl
import pytest

import treegen
from tests.invariants.models import build_model, generate_rows
from tests.support import PENGUINS


@pytest.mark.parametrize("name", ["tree", "scorecard"])
def test_results_display_as_tables_and_plot_as_picture(name):
    model = build_model(name)
    rows = generate_rows(seed=1)
    results = [model.rules(), model.evaluate(rows), model.explain(rows, row=1), model.monitor(rows)]
    for result in (*results, model.diff(model.with_cutoff(0.1))):
        assert ElementTree.fromstring(f"<div>{result._repr_html_()}</div>").findall("table/tbody/tr")
    assert model.plot()._repr_svg_() == model.plot()


def test_user_text_is_escaped():
    model = treegen.train({"x": ["<b>", "c"] * 5, "y": ["<script>", "d"] * 5}, "y", algorithm="cart", prune="none")
    page = model.rules()._repr_html_() + model.explain({"x": "<b>"})._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page


def test_lazy_frame_equals_its_collected_frame():
    lazy = pl.scan_csv(PENGUINS, null_values="NA")
    model = treegen.train(lazy, "species")
    assert model == treegen.train(lazy.collect(), "species")
    assert (model.predict(lazy) == model.predict(lazy.collect())).all()
