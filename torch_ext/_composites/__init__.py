"""Ops that stay one named unit, and that run anywhere through their decomposition."""
