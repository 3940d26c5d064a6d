"""Numerical loops in plain Python, each beside a version for Numba and one for JAX."""
