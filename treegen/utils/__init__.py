"""Model-independent utilities: logging, garbage collection, paths and atomic output."""
