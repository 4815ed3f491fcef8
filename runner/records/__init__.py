"""What a run shows and stores. Nothing here imports torch."""
