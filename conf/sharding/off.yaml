_target_: runner.plugins.sharding.Off
orders: ${scaling.factor}
