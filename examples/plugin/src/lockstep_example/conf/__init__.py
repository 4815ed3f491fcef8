"""The config groups that the entry point names."""
