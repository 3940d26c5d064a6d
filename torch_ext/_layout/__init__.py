"""Tiled layouts: their description, their storage on the device, and the ops that change them."""
