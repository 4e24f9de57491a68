"""Pruning a grown tree: by cost-complexity with validation, or by C4.5's pessimistic error estimate."""
