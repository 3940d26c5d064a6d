"""Tensors whose sizes only the running program knows, such as `x[:i]`."""
