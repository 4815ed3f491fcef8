"""Composing a validated job from a command line and YAML files."""
