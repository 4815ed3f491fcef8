"""What a run prints to the terminal."""
