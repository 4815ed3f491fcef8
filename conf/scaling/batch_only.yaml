_target_: runner.plugins.scaling.BatchOnly
factor: ${replicas:}  # Set it to replay a larger run on fewer devices.
