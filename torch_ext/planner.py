"""Offsets for buffers with known lifetimes."""
