"""Just-in-time compilation with numba, and the threads that run the compiled kernels."""
