"""A program as an object file and a C header."""
