"""Training a decision tree: split search, growth, pruning and refinement."""
