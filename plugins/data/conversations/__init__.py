"""Prompts with their answers, of which only the answers are learnt."""
