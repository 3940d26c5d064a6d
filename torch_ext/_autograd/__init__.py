"""Reverse-mode differentiation of recorded code, by torch's own formulas."""
