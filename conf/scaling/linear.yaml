_target_: runner.plugins.scaling.Linear
factor: ${replicas:}  # nodes × devices. Set it to replay a larger run on fewer devices.
warmup_steps: null  # Unset, 100, or a tenth of a shorter run.
