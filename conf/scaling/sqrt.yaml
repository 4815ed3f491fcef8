_target_: runner.plugins.scaling.Sqrt
factor: ${replicas:}  # nodes × devices. Set it to replay a larger run on fewer devices.
