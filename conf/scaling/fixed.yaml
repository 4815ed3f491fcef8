_target_: runner.plugins.scaling.Fixed
factor: ${replicas:}  # Only sharding=off reads it.
