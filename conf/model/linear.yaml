_target_: runner.plugins.models.Linear
weight: null  # A constant to start from, in place of random values.
bias: null
