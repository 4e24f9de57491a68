"""Reading files and in-memory tables, inferring column types, and encoding columns."""
