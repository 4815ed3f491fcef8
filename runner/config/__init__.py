"""Composing, checking and resolving configs. Nothing here imports torch."""
