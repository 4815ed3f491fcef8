_target_: runner.plugins.schedulers.Constant
warmup_steps: 0
