"""python -m benchmarks [--write] [suite...]: print each suite's tables; --write also updates docs/benchmarks.md."""

import importlib
import logging
import sys
import warnings

from tests.support import ROOT

SUITES = [
    "accuracy",
    "scorecard",
    "rule_lists",
    "defaults",
    "training",
    "shapes",
    "scoring",
    "policies",
    "proofs",
    "ensembles",
    "generated",
    "sql",
    "commands",
    "growth",
    "pushdown",
    "spark",
]
RESULTS_PAGE = ROOT / "docs" / "benchmarks.md"

logging.getLogger("treegen").setLevel(logging.ERROR)
warnings.simplefilter("ignore")
names = [name for name in sys.argv[1:] if name != "--write"] or SUITES
if unknown_names := set(names) - set(SUITES):
    sys.exit(f"Unknown suite {unknown_names.pop()!r}. Choose from {', '.join(SUITES)}.")

for name in names:
    print(f"\n## {name}", flush=True)
    lines = []
    columns = None
    for row in importlib.import_module(f"benchmarks.{name}").run_suite():
        new_lines = [] if list(row) == columns else ["", f"| {' | '.join(row)} |", "|" + "---|" * len(row)]
        new_lines.append(f"| {' | '.join(map(str, row.values()))} |")
        print(*new_lines, sep="\n", flush=True)
        lines = lines + new_lines
        columns = list(row)
    before, start_marker, rest = RESULTS_PAGE.read_text("utf-8").partition(f"<!-- {name} -->")
    if "--write" in sys.argv and start_marker:
        RESULTS_PAGE.write_text(
            "\n".join([before + start_marker, *lines, "", rest[rest.index("<!-- end -->") :]]), "utf-8"
        )
