_target_: runner.plugins.scaling.Linear
factor: ${replicas:}  # Set it to replay a larger run on fewer devices.
warmup_steps: 100
