_target_: runner.plugins.strategies.Single
