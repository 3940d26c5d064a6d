"""Stages plain Python: its loops, branches, numbers, lists and state become part of the recorded program."""
