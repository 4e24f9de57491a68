"""SQL generation: queries, dialects, input parsing, identifiers and literals."""
