"""Control of the garbage collector during work that allocates many objects and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable collection, which would scan all the caller's objects repeatedly and can take longer than the work."""
    was_enabled = gc.isenabled()
    if was_enabled:  # If not, another thread may have disabled it and be about to enable it again.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
