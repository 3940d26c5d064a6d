"""`torch.vmap` and the derivatives of `torch.func`, through loops and branches."""
