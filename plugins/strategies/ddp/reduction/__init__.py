"""Summing gradients across replicas in a fixed order. Start with ordered_sum.py."""
