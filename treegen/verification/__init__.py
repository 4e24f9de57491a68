"""Execution of generated code, and comparison of its outputs with the model's."""
