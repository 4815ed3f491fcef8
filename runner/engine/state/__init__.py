"""The Python state outside a model's weights: detecting changes, restoring it, and sending it to other processes."""
