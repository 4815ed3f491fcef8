_target_: runner.plugins.strategies.DDP
backend: auto  # auto, nccl or gloo
min_replicas: null  # Go on while this many replicas are left. null needs all.
