"""Compiling and running ordered rules, beside a rule engine and NumPy."""

import json
import random

import numpy as np
import pandas as pd

from benchmarks.measure import format_comparison, format_duration, measure_time
from benchmarks.scoring import measure_time_per_row
from tests.invariants.models import compile_text
from tests.policy.random_policies import format_policy, generate_rules
from tests.support import load_generated_python

COLUMNS = [f"x{index}" for index in range(20)]


def generate_conjunctions(rule_count):
    """Return rules of three conditions (column, is_above, threshold), each of which about one row in six meets."""
    rng = random.Random(0)
    rules = []
    for _ in range(rule_count):
        sides = [(name, rng.random() < 0.5) for name in rng.sample(COLUMNS, 3)]
        rules.append([(name, is_above, abs(100 * is_above - rng.randrange(5, 30))) for name, is_above in sides])
    return rules


def run_suite():
    rules = generate_conjunctions(200)
    labels = [f"outcome{index % 5}" for index in range(len(rules))]
    lines = [
        "if "
        + " and ".join(f"{name} {'>' if is_above else '<'} {value}" for name, is_above, value in rule)
        + f" then {label}"
        for rule, label in zip(rules, labels, strict=True)
    ]
    model = compile_text("\n".join(["predict decision", *lines, "otherwise other"]))
    frame = pd.DataFrame(np.random.default_rng(0).uniform(0, 100, (len(COLUMNS), 1_000_000)).T, columns=COLUMNS)

    records = frame[:1000].to_dict("records")
    treegen_time, predictions = measure_time_per_row(load_generated_python(model)["predict"], records)
    decision = build_zen_decision(rules, labels)
    peer_time, expected = measure_time_per_row(lambda row: decision.evaluate(row)["result"]["decision"], records)
    assert predictions == expected
    yield format_comparison("Generated Python, 200 rules, one record", treegen_time, "zen-engine", peer_time)

    for rows in (frame[:10_000], frame):
        treegen_time, predictions = measure_time(lambda rows=rows: model.predict(rows))
        peer_time, expected = measure_time(lambda rows=rows: select_with_numpy(rules, labels, rows))
        assert (predictions == expected).all()
        yield format_comparison(f"`predict`, 200 rules, {len(rows):,} rows", treegen_time, "`numpy.select`", peer_time)

    for rule_count in (200, 2000):
        text = format_policy(generate_rules(rule_count)[0])
        compile_time, model = measure_time(lambda text=text: compile_text(text))
        verify_time, checks = measure_time(lambda model=model: model.verify(to=["python"]), max_runs=1)
        assert checks.ok
        yield {
            "random rules, with `or`": f"{rule_count:,}",
            "`compile`": format_duration(compile_time),
            "`verify --to python`": format_duration(verify_time),
            "probes": f"{checks[0].probes:,}",
        }


def select_with_numpy(rules, labels, frame):
    """Select rule indices and then look up their labels, which is faster than selecting strings."""
    columns = {name: frame[name].to_numpy() for name in COLUMNS}
    masks = []
    for rule in rules:
        first, second, third = (columns[name] > x if is_above else columns[name] < x for name, is_above, x in rule)
        masks.append(first & second & third)
    return np.array([*labels, "other"], object)[np.select(masks, range(len(rules)), len(rules))]


def build_zen_decision(rules, labels):
    import zen

    rows = [
        {"_id": str(index), "decision": json.dumps(label)}
        | dict.fromkeys(COLUMNS, "")
        | {name: f"{'>' if is_above else '<'} {value}" for name, is_above, value in rule}
        for index, (rule, label) in enumerate(zip([*rules, []], [*labels, "other"], strict=True))
    ]
    table = {
        "hitPolicy": "first",
        "inputs": [{"id": name, "name": name, "field": name} for name in COLUMNS],
        "outputs": [{"id": "decision", "name": "decision", "field": "decision"}],
        "rules": rows,
    }
    nodes = [
        {"id": "input", "name": "input", "type": "inputNode"},
        {"id": "table", "name": "table", "type": "decisionTableNode", "content": table},
        {"id": "output", "name": "output", "type": "outputNode"},
    ]
    edges = [
        {"id": "1", "sourceId": "input", "targetId": "table"},
        {"id": "2", "sourceId": "table", "targetId": "output"},
    ]
    return zen.ZenEngine().create_decision(json.dumps({"nodes": nodes, "edges": edges}))
