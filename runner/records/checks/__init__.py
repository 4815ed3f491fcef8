"""Checks that the data, the code and the checkpoints are those that the run began with."""
