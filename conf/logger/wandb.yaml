# What is unset here comes from wandb's own settings, such as WANDB_PROJECT or `wandb offline`.
_target_: runner.plugins.loggers.Wandb
project: null  # If wandb has none either: lockstep.
entity: null
name: null
group: null
tags: []
mode: null  # online, offline or disabled. Without a login, the run is logged offline.
log_weights: false  # Also log weights.pt, as an artifact.
log_samples: false  # Also log a language model's samples, which hold rows of your data.
