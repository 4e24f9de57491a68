"""The report, tested in a browser."""

import hashlib
import re
import shutil
import subprocess
from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.ensembles import ENSEMBLE_SPECS, make_ensemble_rows, make_random_ensemble
from tests.invariants import models as invariant_models
from tests.support import EXAMPLES, PENGUINS, assert_verified, make_random_table, read_csv, require_installed
from treegen.model.metadata import CheckResult, ValidationScore

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!--<script>"
UNPRUNED = {"algorithm": "cart", "prune": "none"}


def make_loans(seed, n_rows=600):
    rng = np.random.default_rng(seed)
    town = rng.integers(0, 40, n_rows)
    duration = rng.integers(1, 31, n_rows) * 4
    age = rng.integers(18, 80, n_rows)
    history = rng.choice(["bad", "fine", "not bad"], n_rows)
    risk = duration / 40 + (town % 3 == 0) + (history == "bad") + rng.normal(size=n_rows)
    columns = {"town": [f"Town{n}" for n in town], "duration": duration, "age": age, "history": history}
    return pd.DataFrame(columns | {"sex": rng.choice(["f", "m"], n_rows), "risk": np.where(risk > 3, "bad", "good")})


@cache
def build_model(name):
    if name == "small":
        return treegen.train(make_loans(0), "risk", max_leaves=5, algorithm="cart")
    if name == "large":
        return treegen.train(make_loans(0, 2000), "risk", **UNPRUNED, max_leaves=210)
    if name == "regression":
        return treegen.train(read_csv(PENGUINS).dropna()[::2], "body_mass_g", algorithm="cart", max_leaves=6)
    if name == "Chinese":
        return treegen.train(EXAMPLES / "loan.csv", "是否放贷", algorithm="id3")
    if name == "many classes":
        return treegen.train(
            make_loans(0).assign(town=lambda f: "a_long_name_" + f["town"].str[:5]), "town", max_leaves=9
        )
    return make_random_ensemble(name)


@cache
def build_report(name):
    if name in ("small", "large"):
        return build_model(name).report(data=make_loans(1), by="sex")
    return build_model(name).report(data=read_csv(PENGUINS).dropna()[1::2] if name == "regression" else None)


MODEL_NAMES = ["small", "large", "regression", "Chinese", "scorecard", "many classes"]


def with_metadata(model, **changes):
    return treegen.Model(model.ensemble.with_metadata(**changes))


def fill_form(page, model, record):
    """Set every field from `record`, then dispatch one input event."""
    texts = ["" if pd.isna(record[name]) else str(record[name]) for name in model.inputs]
    page.evaluate(
        """(texts) => {
          const controls = document.querySelectorAll("#record input, #record select");
          controls.forEach((control, index) => (control.value = texts[index]));
          document.getElementById("record").dispatchEvent(new Event("input"));
        }""",
        texts,
    )


def list_rule_numbers(page):
    """Return the rule numbers from every page of the rule table."""
    return page.evaluate(
        """() => {
          const numbers = [], next = document.getElementById("next");
          for (;; next.click()) {
            for (const row of document.querySelectorAll("#rule-table tbody th")) numbers.push(Number(row.textContent));
            if (next.disabled) return numbers;
          }
        }"""
    )


def is_on_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


# Summary, quality and verification


def test_summary_shows_score_baseline_and_verification(open_html, tmp_path):
    require_installed(shutil.which("node"), "node")
    built = treegen.build(make_loans(0, 300), "risk", tmp_path / "out", algorithm="cart")
    page = open_html((tmp_path / "out" / "report.html").read_text("utf-8"))
    score = built.model.score
    summary = page.inner_text("#decides")
    for expected in ("risk", f"{score.value:.3f}", f"class gives {score.baseline:.3f}", "4 of 4 files verified"):
        assert expected in summary
    assert is_on_screen(page, "#decides")
    assert page.locator("nav a").all_inner_texts() == page.locator("h2").all_inner_texts()
    assert hashlib.sha256((tmp_path / "out" / "predict.py").read_bytes()).hexdigest() in page.inner_text("#checks")
    assert "was verified" in page.inner_text("#form-check")

    with (tmp_path / "out" / "predict.py").open("a") as file:
        file.write("# Changed.\n")
    page = open_html(treegen.load(tmp_path / "out" / "model.json").report())
    assert "3 of 4 files verified" in page.inner_text("#verdict")
    assert "changed since" in page.inner_text("#checks .not-run")


def test_check_statuses_have_distinct_styles(open_html):
    statuses = ("verified", "not run", "failed")
    checks = [
        CheckResult(f"file{index}", status, "an engine", sha256="0" * 64) for index, status in enumerate(statuses)
    ]
    page = open_html(with_metadata(build_model("small"), checks=tuple(checks)).report())
    styles = page.eval_on_selector_all(
        ".checks li", "(all) => all.map(getComputedStyle).map((s) => [s.borderTopWidth, s.backgroundColor])"
    )
    assert [len(set(values)) for values in zip(*styles, strict=True)] == [3, 3]
    assert "1 file failed" in page.inner_text("#verdict")
    assert "not verified" in page.inner_text("#form-check")  # No check has this script's hash.
    for subset in ([], checks[1:2], [CheckResult("a library", "verified", probes=9)]):
        assert "Not verified" in open_html(
            with_metadata(build_model("small"), checks=tuple(subset)).report()
        ).inner_text("#verdict")


def test_headline_prefers_holdout_to_training_metrics(open_html):
    model = with_metadata(build_model("large"), score=ValidationScore("accuracy", 0.601, "5-fold cross-validated", 0.6))
    held_out = model.evaluate(make_loans(1)).scores["accuracy"]
    assert open_html(model.report(data=make_loans(1))).inner_text(".tiles .value") == f"{held_out:.3f}"
    page = open_html(model.report(data=make_loans(0, 2000)))
    assert page.inner_text(".tiles .value") == "0.601"
    assert "no better than guessing" in page.inner_text("#warnings")
    assert "falls from" in page.inner_text("#warnings")
    assert "no score on held-out rows" in open_html(build_report("Chinese")).inner_text("#warnings")


@pytest.mark.parametrize("name", ["large", "regression"])
def test_metrics_from_node_counts_match_training_evaluation(name, open_html):
    rows = make_loans(0, 2000) if name == "large" else read_csv(PENGUINS).dropna()[::2]
    scores = build_model(name).evaluate(rows).scores
    tiles = open_html(build_model(name).report()).locator(".tiles .value")
    expected = [scores["accuracy"], scores["auc"]] if name == "large" else [scores["r2"], scores["rmse"]]
    assert list(map(float, tiles.all_inner_texts()[:2])) == pytest.approx(expected, rel=1e-3)


def test_charts_render_and_bars_show_values(open_html):
    page = open_html(build_report("small"))
    evaluation = build_model("small").evaluate(make_loans(1), by="sex")
    titles = ["ROC curve", "Gains", "Calibration", "Score against number of rules"]
    assert page.locator("figcaption").all_inner_texts() == titles
    assert len(page.get_attribute("[aria-label='ROC curve'] .line", "points").split()) == len(evaluation.roc)
    assert page.locator("[aria-label=Calibration] circle").count() == len(evaluation.bands)
    assert page.locator(".chart > svg .legend").count() == 0
    for group in evaluation.by_group:
        assert f"{group['selection_rate']:.1%}" in page.inner_text("#groups + .scroll")
    for rule in build_model("small").rules(make_loans(1)):
        assert f"{rule.on_data.rate:.1%}" in page.inner_text(f"#rules .bars tr:has([href='#rule-{rule.rule}'])")
        row = page.inner_text(f"#rule-{rule.rule}").split()
        for metrics in (rule.on_data, rule.training):
            assert {f"{metrics.rate:.1%}", f"{metrics.event_lift:.2f}"} <= set(row)
    for name in ("small", "regression"):
        bar_labels = open_html(build_report(name)).locator(".plot + td").all_inner_texts()
        assert len(bar_labels) > 10 and all(re.search(r"\d", text) for text in bar_labels)


def test_unlabeled_rows_show_drift(open_html):
    model = build_model("small")
    rows = make_loans(1).drop(columns="risk")
    assert "nothing below differs" in open_html(model.report(data=rows)).inner_text("#risks")
    drifted = rows.assign(duration=rows["duration"] / 100)
    page = open_html(model.report(data=drifted))
    alarms = model.monitor(drifted).alarms
    assert alarms and page.locator("#drift + .warning li").all_inner_texts() == alarms
    assert "differ from the training rows" in page.inner_text("#warnings")
    assert "The spread of duration" in page.inner_text("#risks")
    assert "cannot be scored" in page.inner_text("#quality")
    for arguments in ({"data": rows, "by": "sex"}, {"by": "sex"}):
        with pytest.raises(treegen.TreegenError, match=r"risk|--data"):
            model.report(**arguments)


def test_edited_model_is_flagged_and_omits_training_statistics(open_html):
    model = treegen.Model(build_model("small").ensemble.drop_statistics())
    page = open_html(model.report())
    assert "edited by hand" in page.inner_text("#warnings")
    assert page.locator("#rule-table thead th").all_inner_texts() == ["Rule", "Conditions", "Answer", "Probability"]
    assert page.locator(".bars, .chart").count() == 0
    assert not re.search(r"\d%|\d rows", page.text_content("#decides") + page.text_content("#rules"))
    page = open_html(model.report(data=make_loans(1)))
    assert page.inner_text(".tiles .value") == f"{model.evaluate(make_loans(1)).scores['accuracy']:.3f}"
    assert "Support" in page.inner_text("#rule-table thead")


def test_report_defines_terms_and_formats_options(open_html):
    model = treegen.train(
        make_loans(0), "risk", **UNPRUNED, max_depth=1, class_weight={"bad": 2}, ignore=["age", "sex"]
    )
    page = open_html(model.report())
    assert {"class weight: bad: 2", "ignore: age, sex"} <= set(page.locator("#origin dd div").all_inner_texts())
    assert {"Confidence", "Lift", "Probes", "AUC"} <= set(page.locator("#terms dt").all_inner_texts())


# Rules


def test_search_filters_rules(open_html):
    model = build_model("large")
    page = open_html(build_report("large"))
    rules = model.rules()
    tree = model.ensemble.tree
    index = list(model.features).index("duration")
    intervals = {tree.rule_numbers[leaf]: tree.traversal.compute_region(leaf).get(index) for leaf in tree.rule_leaves}
    bad = [rule.rule for rule in rules if rule.prediction == "bad"]
    short = [number for number, interval in intervals.items() if interval and interval.high <= 62]
    searches = {
        "BAD": bad,  # It is a category of history too.
        "rule 20": [20],
        "rule 200": [200],
        "duration <= 62": short,
        "bad and duration<=62": [number for number in short if number in bad],
        "duration > 100": [number for number, interval in intervals.items() if interval and interval.low >= 100],
        "sex": [rule.rule for rule in rules if any(text.startswith("sex ") for text in rule.conditions)],
        "sex = f": [rule.rule for rule in rules if "sex is f" in rule.conditions],
        "town1": [rule.rule for rule in rules if re.search(r"Town1\b", " ".join(rule.conditions))],
    }
    for search, numbers in searches.items():
        page.fill("#search", search)
        assert page.inner_text("#matches").startswith(f"{len(numbers)} of 210 rules"), search
        assert numbers and list_rule_numbers(page) == numbers, search
    page.fill("#search", "")
    page.select_option("#answer", "bad")
    page.select_option("#column", label="sex")
    assert list_rule_numbers(page) == [number for number in searches["sex"] if number in bad]
    page.fill("#search", "(")
    assert page.inner_text("#matches").startswith("0 of 210")


def test_rule_table_sorts_by_each_heading(open_html):
    page = open_html(build_report("regression"))
    for index, heading in enumerate(page.locator("#rule-table thead th").all()):
        if heading.inner_text() not in ("Rows", "Conditions"):
            for _ in range(2):
                heading.locator("button").dispatch_event("click")
                cells = page.locator(f"#rule-table tbody tr > :nth-child({index + 1})").all_inner_texts()
                values = [float(cell.split()[0].rstrip("%")) for cell in cells]
                assert values == sorted(values, reverse=heading.get_attribute("aria-sort") == "descending")
                assert values[0] != values[-1]


def test_link_reveals_hidden_rule_and_back_restores_controls(open_html):
    page = open_html(build_report("large"), "#rule-200")
    assert is_on_screen(page, "#rule-200")
    page.fill("#search", "rule 7")
    link = page.locator("#rules .bars a").first
    href = link.get_attribute("href")
    link.click()
    page.wait_for_selector(href)
    assert is_on_screen(page, href) and page.input_value("#search") == ""
    page.fill("#search", "rule 9")
    link.click()  # The URL does not change.
    assert is_on_screen(page, href)
    page.go_back()
    page.wait_for_selector("#rule-7")
    assert (page.input_value("#search"), list_rule_numbers(page)) == ("rule 7", [7])

    page.get_by_label("duration", exact=True).fill("12")
    outcome = page.inner_text("#outcome")
    open_html("<link rel=icon href=data:,>").go_back()
    assert (page.input_value("#search"), list_rule_numbers(page)) == ("rule 7", [7])
    assert (page.get_by_label("duration", exact=True).input_value(), page.inner_text("#outcome")) == ("12", outcome)


def test_plot_node_click_expands_subtree(open_html):
    page = open_html(build_report("large"))
    tree = build_model("large").ensemble.tree
    box = page.locator(".picture:visible g", has_text="rules below").first
    box.click()
    for child in tree.get_children(int(box.get_attribute("data-node"))):
        page.wait_for_selector(f"#node-{child}")
    page.click("#close-all")
    assert page.locator("#split-table tbody tr").count() == 3
    page.click("#open-all")
    assert page.locator("#split-table tbody tr").count() == tree.n_nodes


def test_competitor_gain_never_shows_over_100_percent(open_html):
    model = treegen.train(make_loans(0), "risk", **UNPRUNED, max_depth=1)
    model.ensemble.tree.statistics.competitor_scores[0] = 1.59, 0.5
    text = open_html(model.report()).text_content("#node-0")
    assert "(stronger alone)" in text and "(50% as strong)" in text and "159" not in text


def test_page_size_is_bounded_for_many_rules(open_html):
    model = treegen.train(make_random_table(1, 6000, n_classes=0), "y", **UNPRUNED, max_leaves=2000)
    html = model.report()
    assert model.n_rules == 2000 and len(html.encode()) < 800 * model.n_rules
    assert open_html(html).locator("*").count() < 3000


# Scoring form


def test_form_matches_explain_and_links_rule(open_html):
    model = build_model("large")
    page = open_html(build_report("large"))
    for record in make_loans(2, 8).to_dict("records"):
        fill_form(page, model, record)
        explanation = model.explain(record)
        assert page.inner_text("#outcome h3") == f"risk: {explanation.prediction}, by rule {explanation.rule}"
        conditions = page.locator("#outcome li > :first-child").all_inner_texts()
        assert all(
            step.test.startswith(condition) for step, condition in zip(explanation.steps, conditions, strict=True)
        )
    support = model.rules()[explanation.rule - 1].training.support
    assert f"Training: support {support:,.0f}," in page.inner_text("#outcome")
    page.click("#outcome h3 a")
    page.wait_for_selector(f"#rule-{explanation.rule}.lit")
    assert is_on_screen(page, f"#rule-{explanation.rule}")
    page.get_by_text("Show this path").click()
    page.wait_for_selector("#split-table .linked")
    assert page.locator("#split-table .lit").count() == len(explanation.steps) + 1
    assert page.locator(".picture:visible g.lit").count() > 1


def test_form_flags_misspelled_category_and_rejects_invalid_number(open_html):
    model = build_model("large")
    page = open_html(build_report("large"))
    assert page.locator("datalist option").count() == 40
    record = {"duration": 60, "age": 30, "history": "bad", "sex": "f"}
    for town in ("town5", "Twon12", "Town 7"):
        fill_form(page, model, record | {"town": town})
        hint = re.search(r"did you mean .*?\?", model.explain(record | {"town": town}).text)[0]
        assert page.inner_text("#outcome .warning") == f"Training never saw {town} in town; {hint}"
    fill_form(page, model, record | {"town": "Town5"})
    assert page.locator("#outcome .warning").count() == 0
    page.get_by_label("age", exact=True).fill("12,5")
    assert "age is not a number" in page.inner_text("#outcome [role=alert]")
    assert page.locator("#outcome .answer, .lit").count() == 0
    assert page.locator("label:has([aria-invalid=true])").all_inner_texts() == ["age"]


ENSEMBLE_SHAPES = [shape for shape in ENSEMBLE_SPECS if "scorecard" in shape] + [
    "boosted, three classes",
    "forest",
    "one tree",
]


@pytest.mark.parametrize("shape", ENSEMBLE_SHAPES)
def test_form_contributions_match_explain(shape, open_html):
    model = make_random_ensemble(shape)
    page = open_html(build_report(shape))
    rows = make_ensemble_rows(0)[:3].assign(code=lambda f: f["code"].astype(float).astype("Int64"))
    for record in rows.to_dict("records"):
        fill_form(page, model, record)
        explanation = model.explain(record)
        amounts = [float(text.replace(",", "")) for text in page.locator("#outcome .figure").all_inner_texts()]
        expected = [explanation.base, *(part.amount for part in explanation.contributions), explanation.score]
        assert sorted(amounts) == pytest.approx(sorted(expected), abs=1e-4)
        if model.classes:
            assert page.inner_text("#outcome h3") == explanation.text.splitlines()[0]
        if model.kind == "scorecard":
            matched_rules = [f"rule {part.rule}" for part in explanation.contributions]
            assert page.locator("#outcome a").all_inner_texts() == matched_rules


@pytest.mark.parametrize("name", ["scorecard", "forest"])
def test_ensemble_form_passes_verification(name, tmp_path):
    require_installed(shutil.which("node"), "node")
    build_model(name).report(tmp_path / "report.html")
    assert_verified(build_model(name).verify(tmp_path / "report.html"))


# Screen widths, keyboard and print

MEASURE_SCRIPT = """() => {
  const sizeOf = (text) => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a;
  const texts = [...document.querySelectorAll("svg text:not([transform])")].filter((t) => t.getClientRects().length);
  const table = document.getElementById("rule-table");
  return {
    overflow: document.documentElement.scrollWidth - innerWidth,
    smallestText: Math.min(99, ...texts.map(sizeOf)),
    hiddenWidth: table ? table.parentNode.scrollWidth - table.parentNode.clientWidth : 0,
    conditions: table?.querySelector(".conditions").offsetWidth ?? innerWidth,
  };
}"""


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_page_fits_every_width(name, open_html):
    page = open_html(build_report(name))
    page.click("#score")
    page.eval_on_selector_all("details", "(all) => all.forEach((section) => (section.open = true))")
    for width in (320, 768, 1160, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        measured = page.evaluate(MEASURE_SCRIPT)
        assert measured["overflow"] <= 0 and measured["hiddenWidth"] == 0, (width, measured)
        assert measured["smallestText"] >= 10 and measured["conditions"] >= 170, (width, measured)


def test_controls_are_keyboard_accessible(open_html):
    page = open_html(build_report("large"))

    def press_tab_until(selector):
        for presses in range(1, 30):
            page.keyboard.press("Tab")
            if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
                return presses
        pytest.fail(f"Tab does not reach {selector}")

    assert press_tab_until("[href='#search']") == 1
    page.keyboard.press("Enter")
    page.keyboard.type("good")
    assert "the answer is good" in page.inner_text("#matches")
    press_tab_until("#rule-table th:nth-child(6) button")
    page.keyboard.press("Enter")
    assert page.inner_text("[aria-sort]") == "Support"
    press_tab_until("#next")
    page.keyboard.press("Enter")
    assert page.inner_text("#page").startswith("Page 2 ")
    press_tab_until("#splits summary")
    page.keyboard.press("Enter")
    press_tab_until("#node-0 button")
    page.keyboard.press("Space")
    assert page.locator("#split-table tbody tr").count() == 1
    press_tab_until("#record input")
    page.keyboard.press("Enter")
    assert "by rule" in page.inner_text("#outcome")


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_pdf_contains_every_cell_at_legible_size(name, open_html, tmp_path):
    require_installed(shutil.which("pdftotext"), "pdftotext")
    model = build_model(name)
    page = open_html(build_report(name))
    if name == "large":
        page.fill("#search", "rule 3")
    screen_text = page.inner_text("main")
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    assert page.inner_text("main") == screen_text

    def extract_pdf_text(*options):
        return subprocess.check_output(["pdftotext", *options, tmp_path / "report.pdf", "-"], encoding="utf-8")

    def strip_whitespace(text):
        return "".join(text.split())

    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    cells = page.eval_on_selector_all("th, td", "(all) => all.map((cell) => cell.innerText)")
    text = strip_whitespace(extract_pdf_text("-raw"))
    assert len(cells) > 20
    assert [cell for cell, count in Counter(map(strip_whitespace, cells)).items() if text.count(cell) < count] == []
    assert page.locator("#rule-table tbody tr").count() == model.n_rules
    # A page that is too wide is scaled down, including its headings. Measure one heading's height in points.
    low, high = re.search(
        r'yMin="([\d.]+)" xMax="[\d.]+" yMax="([\d.]+)">checked\?', extract_pdf_text("-bbox").split("decide?")[2]
    ).groups()
    assert float(high) - float(low) > 13


# User data


def test_report_escapes_user_markup(open_html, tmp_path):
    require_installed(shutil.which("node"), "node")
    frame = pd.DataFrame({MARKUP: [MARKUP, MARKUP + "2", MARKUP + "2"], MARKUP + "y": [MARKUP, "b", "b"]})
    model = with_metadata(treegen.train(frame, MARKUP + "y", **UNPRUNED), notes=(MARKUP,), table=MARKUP)
    html = model.report(tmp_path / "report.html", data=frame, by=MARKUP)
    assert (html.count("<script"), html.count("</script"), html.count("<img"), html.count("<!--")) == (2, 2, 0, 1)
    page = open_html(html)
    page.locator("#record select").select_option(index=1)
    assert "</script><img src=x" in page.inner_text("#outcome")
    assert page.title().startswith("Decision tree") and page.locator("img").count() == 0
    assert_verified(model.verify(tmp_path / "report.html"))
    assert "<img" not in build_report("scorecard") and "img onerror" in build_report("scorecard")


def test_report_contains_no_training_rows():
    frame = read_csv(PENGUINS).assign(
        who=[f"person{number}" for number in range(344)], mass=lambda f: f["body_mass_g"] + 0.98765
    )
    html = treegen.train(frame, "species").report(data=frame)
    assert "person" not in html
    assert "98765" not in html


@pytest.mark.parametrize("seed", range(4))
def test_report_works_for_edge_case_models(seed, open_html):
    """Cover every column kind, extreme and missing values, and a single-leaf tree."""
    rows = make_random_table(seed, n_classes=[0, 2, 3, 2][seed])
    model = treegen.train(rows, "y", **UNPRUNED, max_leaves=[12, 12, 12, 1][seed])
    page = open_html(model.report(data=rows[::2], by="flag"))
    page.click("#score")
    assert page.inner_text("#outcome h3").endswith(f"rule {model.predict_rule(dict.fromkeys(model.inputs))}")


@pytest.mark.parametrize("name", ["rule list", "policy", "policy, tree"])
def test_form_follows_ordered_rules(open_html, name):
    model = invariant_models.build_model(name)
    page = open_html(model.report())
    for record in invariant_models.generate_rows(3).dropna().head(6).to_dict("records"):
        fill_form(page, model, record)
        explanation = model.explain(record)
        assert f"{explanation.prediction}, by rule {explanation.rule}" in page.locator("#outcome h3").first.inner_text()
