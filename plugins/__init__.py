"""The built-in choices of each config group."""
