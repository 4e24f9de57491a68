"""Benchmarks against peer libraries. `python run.py bench` runs them; docs/benchmarks.md gives the method."""
