"""Size limits, above which treegen raises LimitError instead of running slowly. docs/files.md lists them."""

from treegen.errors import LimitError

MAX_ROWS = 60_000_000  # In memory. A row index must fit in ROW_BITS (26) of training/tree/kernels/entries.py.
MAX_COLUMNS = 20_000
MAX_LINE_LENGTH = 32_000_000  # Characters in a line of text, or in a row whose quoted cells span lines.
# A file that is read whole may decompress to this many bytes, or to this multiple of its size if that is larger.
MAX_EXPANDED_BYTES = 1_000_000_000
MAX_EXPANSION_RATIO = 200
MAX_CLASSES = 1_000
MAX_CATEGORIES = 100_000
MAX_LEAVES = 2_000_000
MAX_ORDERED_RULES = 10_000
MAX_RULE_NESTING = 200
MAX_MODEL_BYTES = 1_000_000_000
PROOF_TIMEOUT = 60.0  # In seconds, for each claim.
DIFF_TIMEOUT = 10.0


def check_limit(count: int, limit: int, description: str, remedy: str) -> None:
    if count > limit:
        raise LimitError(f"{description}: {count:,} is over the limit of {limit:,}. {remedy}")
