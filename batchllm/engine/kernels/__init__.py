"""Our arithmetic for a CPU: matrix products and attention, written for Numba."""
