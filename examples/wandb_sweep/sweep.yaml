# wandb sweep examples/wandb_sweep/sweep.yaml
program: runner
project: lockstep
method: bayes
run_cap: 20
metric:
  name: val/accuracy
  goal: maximize

# Each name is a key or a group, as in an override.
parameters:
  model:
    values: [mlp, cnn]
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.003
    max: 0.3
  optimizer.momentum:
    values: [0.0, 0.9]

command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - trainer.max_epochs=3  # What all trials share.
  - ${args_no_hyphens}
