"""Missing-value markers, and the labels of summary rows."""

import re

SUMMARY_LABEL = re.compile(
    r"\W*(([^\W\d][\w&.'-]* |\d{4} ){0,3}(sub-?)?total[se]?"
    r"|totaal|sum|summe|gesamt|average|avg|mean|итого|всего|合计|总计|合計|平均)\b.{0,30}",
    re.IGNORECASE,
)

SPREADSHEET_ERRORS = frozenset({"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#N/A", "#SPILL!"})

# For numeric and date columns, matched case-insensitively.
DEFAULT_MARKERS = frozenset(
    {"?", "na", "n/a", "n.a.", "#na", "<na>", "nan", "nat", "null", "none", "nil", "missing", "\\n"}
    | {"0000-00-00", "0000-00-00 00:00:00", "-", "--", "—", "–", "."}
    | {error.lower() for error in SPREADSHEET_ERRORS}
)

# In text columns, only these always mean missing. NA may be Namibia, and None may be a kind of garage.
TEXT_MARKERS = frozenset({"", "?"}) | SPREADSHEET_ERRORS

# What R, pandas and databases write for a missing value in a text column, the most likely first.
EXPORT_MARKERS = ("NA", "N/A", "NULL", "null", "NaN", "nan", "<NA>", "n/a", "\\N")

# What pandas.read_csv reads as missing by default, beside the empty string.
PANDAS_MARKERS = (
    *EXPORT_MARKERS[:-1],
    *("None", "-NaN", "-nan", "#N/A", "#NA", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
