"""The op table, and the rules of each ATen op."""
