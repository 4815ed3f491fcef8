"""From a resolved config to an Experiment."""
