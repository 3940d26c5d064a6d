"""A recording, its recorded numbers and symbolic sizes, and recording again."""
