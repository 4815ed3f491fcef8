"""Whether runs differ, and why. Nothing here imports torch."""
