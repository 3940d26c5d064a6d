"""Errors, options, limits and counters. Nothing here imports torch."""
