"""Loops and branches as regions of the graph."""
