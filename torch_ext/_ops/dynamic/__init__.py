"""Rules for tensors whose sizes are known only at run time."""
