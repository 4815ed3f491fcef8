_target_: runner.plugins.sharding.Auto
