_target_: runner.plugins.scaling.BatchOnly
factor: ${replicas:}  # nodes × devices. Set it to replay a larger run on fewer devices.
