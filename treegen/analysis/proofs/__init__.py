"""Questions about every possible row, which a solver answers."""
