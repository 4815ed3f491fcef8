"""Building an `Experiment` from a resolved config."""
