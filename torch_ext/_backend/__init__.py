"""Turns a recorded graph into something that runs, and runs it."""
