"""The monotonicity check agrees with exhaustive enumeration of rows."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

import treegen
from treegen.model import monotone

# One value, in ascending order, from each range that the rules distinguish; then the values outside the order.
ORDERED = {"x": [-1, 0.5, 1.5, 3], "z": [-1, 0.5, 1.5, 3], "size": ["S", "M", "L"], "flag": [False, True]}
UNORDERED = {"x": [None], "z": [None], "size": [None, "new"], "flag": [None]}
COLUMNS = "column x: number\ncolumn z: number\ncolumn size: category of S, M, L; in order\ncolumn flag: boolean\n"
ROWS = list(itertools.product(*(ORDERED[name] + UNORDERED[name] for name in ORDERED)))
HEADERS = {
    "tree": "answers: any number",
    "number": "answers: any number",
    "two classes": "answers: a, b\nevent: a\nanswer b if the total is above 0",
    "three classes": "answers: a, b, c\nevent: b",
}


def generate_condition(rng):
    name = rng.choice(list(ORDERED))
    if name in "xz":
        condition = rng.choice([f"{rng.choice(['<=', '>'])} {rng.randrange(3)}"] * 5 + ["is missing"])
    else:
        condition = f"{rng.choice(['is', 'is not'])} {rng.choice(ORDERED[name])}"
    return f"{name} {condition}{rng.choice(['', '', ' or missing'])}"


def generate_policy(kind, rng):
    lines = []
    for _ in range(rng.randint(1, 5)):
        points = rng.randint(-3, 3)
        action = {"tree": points, "three classes": f"add {20 * points} for a, {rng.randint(-30, 30)} for b"}
        conditions = " and ".join(generate_condition(rng) for _ in range(rng.randint(1, 2)))
        lines.append(f"if {conditions} then {action.get(kind, f'add {points}')}")
    return "\n".join(["predict y", HEADERS[kind], COLUMNS, *lines, "otherwise 0" if kind == "tree" else ""])


def enumerate_directions(model):
    table = {name: [row[index] for row in ROWS] for index, name in enumerate(ORDERED)}
    output = model.predict_proba(table)[:, model.ensemble.schema.event] if model.classes else model.predict(table)
    grid = output.reshape([len(ORDERED[name] + UNORDERED[name]) for name in ORDERED])
    directions = {}
    for axis, name in enumerate(ORDERED):
        differences = np.diff(grid.take(range(len(ORDERED[name])), axis), axis=axis)
        signs = bool((differences > 1e-13).any()), bool((differences < -1e-13).any())
        directions[name] = {(True, True): "neither", (True, False): "up", (False, True): "down"}.get(signs, "flat")
    return {name: directions[name] for name in model.inputs}


def compile_policy(text, tmp_path):
    (tmp_path / "rules.policy").write_text(text)
    return treegen.compile(tmp_path / "rules.policy")


@pytest.mark.parametrize("kind", HEADERS)
def test_directions_agree_with_brute_force(kind, tmp_path):
    direction_counts = Counter()
    for seed in range(100):
        try:
            model = compile_policy(generate_policy(kind, random.Random(seed)), tmp_path)
        except treegen.TreegenError as error:
            assert "can never fire" in str(error)
            continue
        directions = monotone.compute_directions(model.ensemble)
        assert directions == enumerate_directions(model), seed
        direction_counts.update(directions.values())
    assert len(direction_counts) == 4 and direction_counts.total() > 100


def test_direction_is_unknown_when_search_exceeds_node_limit(tmp_path, monkeypatch):
    model = compile_policy(
        "predict y\nif x > 0 and z > 0 then add 2\nif x > 0 and z > 1 then subtract 1", tmp_path
    ).ensemble
    assert monotone.compute_directions(model) == {"x": "up", "z": "neither"}
    monkeypatch.setattr(monotone, "MAX_SEARCH_NODES", 2)
    assert monotone.compute_directions(model)["x"] == "unknown"
