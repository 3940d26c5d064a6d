"""Rewrites a Python function so that its control flow, calls and operators go through a runtime. No torch."""
