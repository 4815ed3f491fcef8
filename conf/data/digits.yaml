_target_: runner.plugins.data.digits
