"""Closes a recording into a program, and runs it."""
