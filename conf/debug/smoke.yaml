# @package _global_
# A few batches of each phase.
trainer:
  max_steps: 3
  log_every_n_steps: 1
debug:
  eval_slices: 2
