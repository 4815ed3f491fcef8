_target_: runner.plugins.sharding.File
