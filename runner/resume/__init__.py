"""Resuming a stored run: rebuilding its job, and checking that it is still the same experiment."""
