"""Routing a user's own logger calls to the job's single logger run."""
