"""Python's own state: what some code can reach, how that has changed, and whether it is still the same."""
