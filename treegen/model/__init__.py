"""Model data structures and their semantics. Other packages build on this one, which imports no heavy library."""
