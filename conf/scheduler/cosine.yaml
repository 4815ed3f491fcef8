_target_: runner.plugins.schedulers.Cosine
warmup_steps: 0
total_steps: null  # The run's length.
floor: 0.0  # The last rate, as a share of the first.
