"""Exact reasoning about all possible rows, with a SAT solver."""
