"""Drawing a model as SVG or PNG."""
