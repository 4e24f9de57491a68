"""The report's layout in print and on a phone, and the labels of its metrics."""

import re
import shutil
import subprocess

import treegen
from tests.invariants.models import FEATURES, build_model, generate_rows
from tests.support import require_installed


def print_pages(page, tmp_path):
    require_installed(shutil.which("pdftotext"), "pdftotext")
    page.pdf(path=tmp_path / "report.pdf")
    command = ["pdftotext", "-layout", tmp_path / "report.pdf", "-"]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.split("\f")


def test_printed_scorecard_has_starting_points(open_html, tmp_path):
    model = build_model("scorecard, regression")
    text = " ".join(" ".join(print_pages(open_html(model.report()), tmp_path)).split())
    start = f"{model.ensemble.transform.base[0]:+,.0f} points"
    assert f"A row starts with {start}" in text
    assert f"Every row starts with {start}" in text


def test_printed_rule_table_repeats_headings(open_html, tmp_path):
    model = treegen.train(generate_rows(), "default", features=FEATURES, algorithm="cart", prune="none", max_leaves=60)
    pages = print_pages(open_html(model.report()), tmp_path)
    assert sum(bool(re.search(r"Rule +Conditions +Answer", page)) for page in pages) >= 3


def test_imported_model_has_warning_event_and_one_verdict(open_html):
    page = open_html(build_model("lightgbm").report(data=generate_rows()))
    assert "overstate" in page.inner_text("#warnings li >> nth=0")
    assert "may include training rows" in page.inner_text(".tiles")
    assert "looks for is bad" in page.inner_text(".lead")
    assert "Not verified" in page.inner_text("#verdict")
    assert page.locator(".verified").count() == 0


def test_points_and_group_errors_fit_narrow_screen(open_html):
    page = open_html(build_model("scorecard").report(data=generate_rows(seed=1), by="plan"))
    page.set_viewport_size({"width": 390, "height": 800})
    for label in ("Points", "false negatives", "not bad: ratio to highest"):
        boxes = [cell.bounding_box() for cell in page.locator(f'td[data-label^="{label}"]').all()]
        assert boxes and all(box["x"] + box["width"] <= 390 for box in boxes)
    assert not page.locator(".picture").is_visible()


def test_cutoff_is_applied_and_named(open_html):
    page = open_html(build_model("scorecard").report(data=generate_rows(seed=1), by="plan", cutoff=0.3))
    assert "at a cut-off of 0.3 (-24 points)" in page.inner_text("#risks")
    assert "points" in page.locator("details:has-text('from each cut-off') thead").text_content()


def test_page_states_scope_of_its_hash(open_html, tmp_path):
    require_installed(shutil.which("node"), "node")
    treegen.build(generate_rows(), "default", tmp_path / "out", features=FEATURES)
    page = open_html((tmp_path / "out" / "report.html").read_text("utf-8"))
    assert "not the whole file" in page.inner_text("#checks li:has-text('report.html')")


def test_back_button_keeps_form_edit(open_html):
    page = open_html(build_model("tree").report())
    field = page.get_by_label("income", exact=True)
    field.fill("20000")
    page.click("#outcome h3 a")
    field.fill("90000")
    page.go_back()
    page.wait_for_function("location.hash === ''")
    assert field.input_value() == "90000"


def test_each_headline_metric_names_its_rows(open_html, tmp_path):
    model = treegen.build(generate_rows(), "income", tmp_path / "out", features=["age", "default"]).model
    page = open_html(model.report())
    assert page.locator(".tiles .rows").all_inner_texts() == ["Rows held out in training", "The training rows"]
    assert page.inner_text("#basis").startswith("R² was measured on")


def test_form_names_missing_inputs_on_screen_and_paper(open_html):
    model = build_model("scorecard")
    page = open_html(model.report())
    page.get_by_label("income", exact=True).fill("20000")
    for medium in ("print", "screen"):
        page.emulate_media(media=medium)
        warning = page.locator("#missing-inputs")
        assert warning.is_visible()
        assert warning.inner_text().endswith(", ".join(name for name in model.inputs if name != "income") + ".")
    page.emulate_media(media="null")
