_target_: runner.plugins.loggers.Wandb
project: lockstep
entity: null
name: null
group: null
tags: []
mode: null  # online, offline or disabled. Unset: online if you are logged in, else offline.
log_weights: false  # Also log weights.pt, as an artifact.
