"""What `torch_ext.kernel` is made of."""
