"""File readers, one module for each format, and the writer of predictions. `reader.py` is the entry point."""
