"""batch.slicing=networks: the step runs once on the whole batch, and only the calls of its networks are sliced."""
