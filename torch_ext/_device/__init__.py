"""The lazy device: ops on its tensors are recorded, and run when a value is needed."""
