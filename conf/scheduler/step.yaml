_target_: runner.plugins.schedulers.Step
warmup_steps: 0
step_size: 100  # Updates between two decays.
gamma: 0.5
