"""Random programs and files, and what must hold for each. `scripts/fuzz` runs many; the tests run a few."""
