"""Composite ops, their decompositions and their lowerings."""
