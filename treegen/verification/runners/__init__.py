"""Runners that execute each kind of generated artifact on test rows."""
