"""Records torch code as graph IR."""
