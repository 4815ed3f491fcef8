_target_: runner.plugins.strategies.DDP
