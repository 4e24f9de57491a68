"""The policy language: round trips, written and edited policies, and errors with line numbers."""

import difflib
import itertools
import operator
import random
import re
from functools import cache

import numpy as np
import pytest

import treegen
from tests.ensembles import make_ensemble_rows, make_random_ensemble
from tests.support import ADVERSARIAL_STRINGS, PENGUINS, ROOT, assert_verified, make_random_table, read_csv, run_cli
from treegen import TreegenError
from treegen.errors import OptionError, UnsupportedModelError
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.policy.compiler import load_warm_start
from treegen.serialization import model_file
from treegen.training.trainer import TrainRequest, load_dataset
from treegen.verification.batches import build_probe_suite
from treegen.verification.policy_check import check_policy, is_policy_file

SCORECARD_SHAPES = ["scorecard", "scorecard, three classes", "scorecard number", "empty scorecard"]
UNUSUAL_STRINGS = [
    *ADVERSARIAL_STRINGS,
    "if",
    "Then",
    "missing",
    "true",
    "1e5",
    "a and b",
    "“x”",
    "it\u2019s",
    "a\u00a0b",
    "#1",
    "[rule 1]",
    "\t",
]

CREDIT_POLICY = """\
predict decision
if age is below 18 then decline
if country is one of Narnia, Côte d'Azur then refer to underwriter
if annual income is at least 35000:
    if debt is at most 0.4 (or missing) then approve
    otherwise refer to underwriter
otherwise decline
"""


@pytest.fixture
def compile_text(tmp_path):
    def compile_file(text, data=None):
        path = tmp_path / "rules.policy"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        model = treegen.compile(path, data=data)
        assert model_file.loads(model_file.dumps(model.ensemble), "it").fingerprint == model.fingerprint
        return model

    return compile_file


@cache
def train_penguin_tree():
    return treegen.train(PENGUINS, "species", algorithm="cart", max_leaves=5, prune="none")


@cache
def train_adversarial_tree(seed):
    rng = random.Random(seed)
    frame = make_random_table(seed, n_classes=[3, 2, 0][seed % 3]).join(make_ensemble_rows(seed)[["month", "clock"]])
    frame["class"] = frame["class"].replace({"b": rng.choice(UNUSUAL_STRINGS), "A": rng.choice(UNUSUAL_STRINGS)})
    frame.columns = rng.sample(UNUSUAL_STRINGS, frame.shape[1])
    algorithm = "cart" if seed % 3 == 2 else ["cart", "c45", "id3"][seed // 3 % 3]
    target = frame.columns[9]
    return treegen.train(frame, target, algorithm=algorithm, prune="none", max_depth=6), frame


def assert_same_outputs(model, other, frame):
    """Compare on `frame` and on both models' probes: values around each threshold, missing and unseen values."""
    tables = [frame]
    for source in (model, other):
        probes = build_probe_suite(source.ensemble).common[0]
        if probes.columns:
            tables.append({name: [None] * len(probes) for name in model.inputs} | probes.columns)
    for table in tables:
        assert other.predict(table).tolist() == model.predict(table).tolist()
        assert other.predict_score(table).tolist() == model.predict_score(table).tolist()
        if model.classes:
            assert other.predict_proba(table).tolist() == model.predict_proba(table).tolist()
        if model.kind == "tree":
            assert other.predict_rule(table).tolist() == model.predict_rule(table).tolist()
    assert list(map(repr, other.classes)) == list(map(repr, model.classes))
    assert (other.fingerprint, other.features, other.event) == (model.fingerprint, model.features, model.event)


@pytest.mark.parametrize("seed", range(18))
def test_tree_with_adversarial_names_and_values_round_trips(seed, compile_text):
    model, frame = train_adversarial_tree(seed)
    recompiled = compile_text(model.emit("policy"))
    assert_same_outputs(model, recompiled, frame)
    assert not recompiled.ensemble.metadata.edited
    assert recompiled.emit("policy") == model.emit("policy")


@pytest.mark.parametrize("shape", SCORECARD_SHAPES)
@pytest.mark.parametrize("seed", range(2))
def test_scorecard_round_trips(shape, seed, compile_text):
    model = make_random_ensemble(shape, seed)
    assert_same_outputs(model, compile_text(model.emit("policy")), make_ensemble_rows(seed))


@pytest.mark.parametrize("name", ["v1-classes", "v1-regression"])
def test_v1_model_keeps_fingerprint(name, compile_text):
    model = treegen.load(ROOT / "tests" / "serialization" / "saved" / f"{name}.json")
    assert compile_text(model.emit("policy")).fingerprint == model.fingerprint


def test_column_formats_round_trip(tmp_path, compile_text):
    lines = [
        f"{n},5 €;{n % 7}%;{['North', 'north ', 'South'][n % 3]};{n + 40 * (n % 7) + 200 * (n % 3 == 2)}"
        for n in range(90)
    ]
    (path := tmp_path / "rows.csv").write_text("\n".join(["price;rate;area;y", *lines]), "utf-8")
    model = treegen.train(path, "y", algorithm="cart", prune="none")
    recompiled = compile_text(model.emit("policy"))
    assert len(model.inputs) == 3 and recompiled.ensemble.schema == model.ensemble.schema
    assert recompiled.predict(path).tolist() == model.predict(path).tolist()


def test_threshold_edit_changes_one_line_and_marks_model_edited(compile_text):
    text = train_penguin_tree().emit("policy")
    threshold = re.search(r"flipper_length_mm is [a-z ]+ ([\d.]+)", text)[1]
    assert text.count(f" {threshold}") == 1
    edited = compile_text(text.replace(f" {threshold}", " 210"))
    changed = [line for line in difflib.ndiff(text.splitlines(), edited.emit("policy").splitlines()) if line[0] == "+"]
    assert len(changed) == 2 and "210" in changed[0] and "written from model" in changed[1]
    assert edited.fingerprint != train_penguin_tree().fingerprint
    assert "edited by hand" in str(edited) and "edited by hand" in edited.emit("python")
    assert edited.ensemble.tree.statistics is None and " rows" not in str(edited)
    assert compile_text(edited.emit("policy")).ensemble.metadata.edited


def test_prepended_rule_can_use_spare_column(compile_text):
    model = train_penguin_tree()
    frame = read_csv(PENGUINS)
    assert "year" not in model.inputs
    edited = compile_text(model.emit("policy").replace("\nif ", "\nif year is below 2008 then Gentoo\nif ", 1))
    is_early = frame["year"] < 2008
    assert (edited.predict_rule(frame) == np.where(is_early, model.n_rules + 1, model.predict_rule(frame))).all()
    assert (edited.predict_proba(frame)[~is_early] == model.predict_proba(frame)[~is_early]).all()
    assert "year < 2008" in str(edited) and "2007.99" not in edited.emit("python")
    assert_verified(edited.verify(data=frame, probabilities=True))


def test_two_column_condition_keeps_one_number_per_rule(compile_text):
    model = compile_text("predict y\nif x > 1 and z > 1 then a\notherwise b")
    assert model.predict_rule({"x": [2, 0, 2], "z": [2, 0, 0]}).tolist() == [1, 2, 2] and model.n_rules == 2
    assert_verified(model.verify(probabilities=True))


def test_rule_added_to_tree_is_monitored_and_refreshed(compile_text):
    text = (
        train_penguin_tree().emit("policy").replace("\nif ", "\nif year < 2008 and sex is female then Gentoo\nif ", 1)
    )
    model = compile_text(text, PENGUINS)
    assert model.n_leaves == model.n_rules == train_penguin_tree().n_rules + 1
    drift_report = model.monitor(PENGUINS)
    assert not drift_report.drifted and sum(rule.rows for rule in drift_report.rules) == 344
    refreshed = model.refresh(PENGUINS)
    frame = read_csv(PENGUINS)
    frequencies = (frame["species"] == "Adelie").groupby(model.predict_rule(frame)).transform("mean")
    assert refreshed.predict_proba(frame)[:, 0] == pytest.approx(frequencies.to_numpy())
    assert_verified(model.verify(data=PENGUINS, probabilities=True))


def test_deleted_rule_number_is_not_reused(compile_text):
    text = "predict y\nif x > 1 then a [rule 1]\nif x > 0 then b\notherwise c [rule 2]\nestimates for rule 3: 1 for a"
    assert compile_text(text).predict_rule({"x": 0.5}) == 4


def test_data_provides_node_statistics(compile_text):
    frame = read_csv(PENGUINS)
    text = train_penguin_tree().emit("policy")
    unedited = compile_text(text, PENGUINS)
    assert unedited.fingerprint == train_penguin_tree().fingerprint
    assert np.array_equal(unedited.ensemble.tree.counts[0], train_penguin_tree().ensemble.tree.counts[0])

    edited = compile_text(text.replace("\nif ", "\nif sex is female then Adelie\nif ", 1), PENGUINS)
    tree = edited.ensemble.tree
    rules = edited.predict_rule(frame)
    for leaf in tree.rule_leaves:
        counts = frame["species"][rules == tree.rule_numbers[leaf]].value_counts().reindex(edited.classes, fill_value=0)
        assert tree.counts[leaf].tolist() == counts.tolist()
        is_new = tree.rule_numbers[leaf] in edited.ensemble.settings.locked_rules
        assert tree.value[leaf] == pytest.approx((counts / counts.sum()).tolist(), abs=0 if is_new else 0.3)
    assert edited.ensemble.metadata.population is not None


def test_data_provides_feature_kinds_and_keeps_declared_probabilities(compile_text):
    text = "Predict Species\nif Year is 2007 then Adelie [rule 1]\notherwise Gentoo\n"
    model = compile_text(text + "probabilities for rule 1: 100% for Adelie", PENGUINS)
    assert (model.features, model.classes) == ({"year": "number"}, ["Adelie", "Chinstrap", "Gentoo"])
    assert model.predict_proba({"year": 2007}).tolist() == [1, 0, 0]
    assert model.predict_proba({"year": 2008})[1] > 0


def test_data_without_target_provides_row_counts(compile_text):
    model = compile_text("predict decision\nif island is Dream then visit\notherwise skip", PENGUINS)
    assert "124 rows" in str(model) and model.report() and str(model.rules())


def test_tree_policy_compiles_without_declarations(compile_text):
    model = compile_text(CREDIT_POLICY)
    assert model.features == {"age": "number", "country": "category", "annual income": "number", "debt": "number"}
    row = {"age": 18, "country": "Oz", "annual income": 35_000, "debt": None}
    assert model.predict(row) == "approve"
    assert model.predict(row | {"age": 17.999}) == model.predict(row | {"annual income": None}) == "decline"
    assert (
        model.predict(row | {"country": "Côte d'Azur"}) == model.predict(row | {"debt": 0.5}) == "refer to underwriter"
    )
    assert_verified(model.verify(probabilities=True))


def test_comparisons_support_whole_days_and_ordered_categories(compile_text):
    model = compile_text(
        "predict y\ncolumn grade: category of C, B, A; in order\n"
        "if opened is on or before 2024-01-31 then old\nif grade is at least B then good\notherwise poor"
    )
    rows = {"opened": ["2024-01-31 23:59:59", "2024-02-01", None, None], "grade": ["A", "B", "C", "new"]}
    assert model.predict(rows).tolist() == ["old", "good", "poor", "poor"]


def test_scorecard_policy_compiles_without_declarations(compile_text):
    model = compile_text(
        "predict churn\nanswers: no, yes\nstart with -30 points\nif plan is monthly then add 40 points\n"
        "if tenure is between 12 and 24 and plan is not yearly then subtract 15 points\n"
        "answer yes if the total is at least 10"
    )
    rows = {"plan": ["monthly", "monthly", "yearly", "new"], "tenure": [3, 24, 12, 12]}
    assert model.predict_score(rows).tolist() == [10, -5, -30, -45]
    assert model.predict(rows).tolist() == ["yes", "no", "no", "no"]
    assert_verified(model.verify(probabilities=True))


COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    "≥": operator.ge,
    "is": operator.eq,
    "!=": operator.ne,
}


def generate_condition(rng, depth=0):
    """Return the text of a condition, and a function that evaluates it on a row."""
    if depth < 2 and rng.random() < 0.4:
        (first, matches_first), (second, matches_second) = (generate_condition(rng, depth + 1) for _ in range(2))
        connective, combine = rng.choice([("and", all), ("or", any)])
        return f"({first} {connective} {second})", lambda row: combine([matches_first(row), matches_second(row)])
    column = rng.choice("xzc")
    or_missing = rng.random() < 0.3
    sign = rng.choice(["is", "!="] if column == "c" else list(COMPARISONS))
    value = rng.choice("pqr") if column == "c" else rng.randrange(3)
    text = f"{column} {sign} {value}" + (" or missing" if or_missing else "")
    return text, lambda row: or_missing if row[column] is None else COMPARISONS[sign](row[column], value)


def test_first_matching_rule_determines_prediction(compile_text):
    numbers = [None, -1, 0, 0.5, 1, 1.5, 2, 3]
    rows = [dict(zip("xzc", row, strict=True)) for row in itertools.product(numbers, numbers, [None, *"pqrs"])]
    n_compiled = 0
    for seed in range(100):
        rng = random.Random(seed)
        rules = [generate_condition(rng) for _ in range(rng.randint(1, 4))]
        lines = [f"if {text} then a{number}" for number, (text, _) in enumerate(rules)]
        text = "\n".join([*lines, f"otherwise a{len(rules)}", "predict y", "column x: number", "column z: number"])
        expected = [next((n for n, (_, matches) in enumerate(rules) if matches(row)), len(rules)) for row in rows]
        if unreachable := sorted(set(range(len(rules) + 1)) - set(expected)):
            with pytest.raises(TreegenError, match=f"line {unreachable[0] + 1}: This rule can never fire"):
                compile_text(text)
            continue
        model = compile_text(text)
        recompiled = compile_text(model.emit("policy"))
        assert (
            [model.predict(row) for row in rows]
            == [recompiled.predict(row) for row in rows]
            == [f"a{n}" for n in expected]
        )
        n_compiled += 1
    assert 30 < n_compiled < 100


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: text.replace("    ", "\t").replace(" then", "\tthen"),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: text.replace("annual income", "“annual income”").replace("Narnia", "\u2018Narnia\u2019"),
        lambda text: text.replace("if ", "If ").replace("otherwise", "Otherwise,").replace("\n", "  # why\n\n"),
    ],
)
def test_lexer_accepts_encoding_whitespace_and_quote_variants(transform, compile_text):
    assert compile_text(transform(CREDIT_POLICY)).fingerprint == compile_text(CREDIT_POLICY).fingerprint


def test_lexer_accepts_cp1252_typographic_punctuation(compile_text):
    text = "predict y\ncolumn who: category of O'Neil, Li\nif who is “O\u2019Neil” and x > \u20135 then a\notherwise b"
    assert compile_text(text.encode("cp1252")).predict({"who": "O'Neil", "x": -4}) == "a"


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("if x > 1 then a\nif x > 2 then b\notherwise c", "3: This rule can never fire: the rule on line 2"),
        ("if x > 2 and x < 1 then a\notherwise c", "2: This rule can never fire: no row can meet"),
        ("if x > 1 then a\nif x <= 1 then b", "3: No rule covers the case where x is missing"),
        (
            "if x > 1:\n  if z > 1 then a\notherwise b",
            r"3: No rule covers the case where x > 1 and z ≤ 1.*under line 2",
        ),
        ("if x > 1:\notherwise b", "2: This rule has no prediction"),
        ("if x > 1 then a\n  otherwise b", "3: The indent"),
        ("if x > 1:\n    if z > 1:\n        if w > 1 then a\n\totherwise b", "5: Tabs and spaces"),
        ("if x > 35,000 then a\notherwise b", "2: A comma follows"),
        ("if x > 12% then a\notherwise b", "2: '12%' is not a number"),
        ("if x > 1 and z > 1 or w > 1 then a", "2: 'and' and 'or' together"),
        ("if x > 1 then a otherwise b", "2: Expected the end of the line"),
        ("if x > 1 a", "2: Expected 'and', 'or' or 'then'"),
        ('if x is "a then b', "2: A quotation mark"),
        ("iff x > 1 then a", "2: .*Did you mean 'if'"),
        ("if x > 1 then a [rule 1]\nif z > 1 then b [rule 1]", "3: Rule 1 is also on line 2"),
        ("answers: yes, no\nalways yse", "3: There is no class 'yse'. Did you mean 'yes'"),
        ("if x > 2024-02-30 then a\notherwise b", "2: .*not an ISO date"),
        ("if y > 1 then a\notherwise b", "2: 'y' is the target"),
        ("answers: a, b\nalways a [rule 1]\nprobabilities for rule 1: 0.5 for a, 0.6 for b", "4: .*add up to 1.1"),
        ("always a\nprobabilities for rule 1: 1 for a", "3: No rule ends with"),
        ("if x > 1 then add 1 point\notherwise add 2 points", "3: .*'otherwise' is invalid"),
        ("if " + "(" * 5000 + "x > 1", "2: Brackets are nested"),
    ],
    ids=lambda text: text[:30],
)
def test_policy_error_reports_line_number(rules, message, compile_text):
    with pytest.raises(TreegenError, match=f"rules.policy, line {message}"):
        compile_text("predict y\n" + rules)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("if bill_lenght_mm > 3 then Adelie", "There is no column 'bill_lenght_mm'. Did you mean 'bill_length_mm'"),
        ("if island is Bisco then Adelie", "'island' has no category 'Bisco'. Did you mean 'Biscoe'"),
        ("if island > 3 then Adelie", "'island' holds categories"),
    ],
)
def test_names_are_validated_against_model_or_data(rule, message, compile_text):
    assert "island" in train_penguin_tree().inputs
    with pytest.raises(TreegenError, match=f"line 1: {message}"):
        compile_text(f"{rule}\n{train_penguin_tree().emit('policy')}")
    with pytest.raises(TreegenError, match=f"line 2: {message}"):
        compile_text(f"predict species\n{rule}\notherwise Gentoo", PENGUINS)


def test_start_policy_with_exponential_tree_is_rejected(tmp_path):
    rows = {f"{name}{n}": np.arange(40.0) for name in "ab" for n in range(30)} | {"y": ["yes", "no"] * 20}
    (tmp_path / "start.policy").write_text("".join(f"if a{n} > 0 and b{n} > 0 then yes\n" for n in range(30)))
    with pytest.raises(TreegenError, match=r"line 30: .*over 50,000 nodes"):
        treegen.train(rows, "y", start=tmp_path / "start.policy")


def test_fuzzed_policy_compiles_or_reports_line_number(compile_text):
    texts = [
        CREDIT_POLICY,
        train_penguin_tree().emit("policy"),
        *(make_random_ensemble(shape).emit("policy") for shape in SCORECARD_SHAPES[:3]),
    ]
    texts.append(train_adversarial_tree(0)[0].emit("policy"))
    fragments = [
        *re.findall(r"\w+|[^\w\s]", " ".join(texts[:3])),
        *UNUSUAL_STRINGS,
        "\n",
        "\n  ",
        "1e999",
        "-0",
        "9" * 400,
        "\0",
        "²",
    ]
    n_rejected = 0
    for seed in range(300):
        rng = random.Random(seed)
        parts = re.findall(rng.choice([r"(?s).", r"\w+|\W", r".*\n"]), rng.choice(texts))
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(parts) + 1)
            parts[index : index + rng.randint(0, 2)] = rng.choice(
                [[], [rng.choice(fragments)], parts[index - 1 : index]]
            )
        content = "".join(parts).encode() if seed % 20 else rng.randbytes(60)
        try:
            compile_text(content)
        except TreegenError as error:
            assert re.search(r"rules.policy, line \d+: \S", str(error)), seed
            n_rejected += 1
    assert 100 < n_rejected < 300


def test_warm_start_leaves_uncovered_regions_open(tmp_path):
    (path := tmp_path / "start.policy").write_text("if island is Dream:\n  if year > 2008 then Chinstrap [rule 7]")
    data = load_dataset(PENGUINS, TrainRequest.from_keywords("species", {}))[0]
    frame = read_csv(PENGUINS)
    tree, open_leaves, next_number, _ = load_warm_start(path, data.schema)
    assert (tree.schema, len(open_leaves), next_number) == (data.schema, 2, 8)
    is_open = np.isin(find_leaf_indices(tree, data.columns, data.n_rows), open_leaves)
    assert (is_open != ((frame["island"] == "Dream") & (frame["year"] > 2008))).all()


def test_verify_compiles_policy_file(tmp_path):
    model = train_penguin_tree().ensemble
    path = tmp_path / "rules.txt"
    text = train_penguin_tree().emit("policy")
    path.write_text(text)
    assert is_policy_file(path) and not is_policy_file(ROOT / "README.md")
    assert_verified(train_penguin_tree().verify(path, data=PENGUINS))
    path.write_text(text.replace("\nif ", "\nif flipper_length_mm is above 9000 then Adelie\nif ", 1))
    assert check_policy(model, path, build_probe_suite(model)).status == "failed"


def test_emit_rejects_ensemble_and_code_options():
    with pytest.raises(UnsupportedModelError, match="ensemble"):
        make_random_ensemble("forest").emit("policy")
    with pytest.raises(OptionError, match="--dialect"):
        train_penguin_tree().emit("policy", dialect="sqlite")


def test_compile_does_not_overwrite_policy(tmp_path):
    (path := tmp_path / "credit.policy").write_text(CREDIT_POLICY, "utf-8")
    result = run_cli("compile", path, "-o", path)
    assert (result.returncode, path.read_text("utf-8")) == (2, CREDIT_POLICY)


def test_documented_policies_compile(compile_text):
    texts = re.findall(r"```policy\n(.*?)```", (ROOT / "docs" / "editing.md").read_text("utf-8"), re.DOTALL)
    assert [compile_text(text).kind for text in texts] == ["rule list", "scorecard"]
