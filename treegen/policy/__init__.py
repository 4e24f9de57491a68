"""Parser, compiler and printer of the policy language, which docs/editing.md describes."""
