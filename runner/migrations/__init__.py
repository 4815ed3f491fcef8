"""Code that serves only runs which an earlier release stored."""
