"""The Python interface. It loads pandas and numba only when a call needs them."""
