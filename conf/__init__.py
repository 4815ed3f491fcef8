"""The built-in config groups, and the schema of each choice."""
