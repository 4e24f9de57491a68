"""Code generation: lower a model to instructions, format them for a backend, and render its template."""
