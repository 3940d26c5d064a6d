"""Loop nests that are written and scheduled by hand."""
