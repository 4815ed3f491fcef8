_target_: runner.plugins.sharding.Data
