"""Training by aggregate queries: profile the columns, bin them, and scan once per tree level."""
