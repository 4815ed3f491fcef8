_target_: runner.plugins.strategies.FSDP
units: null  # Names of the module classes that are gathered one at a time. null takes the model's repeated blocks.
backend: auto  # auto, nccl or gloo
min_replicas: null  # Go on while this many replicas are left. null needs all.
