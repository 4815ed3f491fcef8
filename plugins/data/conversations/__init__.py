"""Prompts with their answers. The loss counts only the answers."""
