# @package _global_
# One batch, over and over. A model that can learn takes its loss towards zero.
trainer:
  max_epochs: null  # Each step is an epoch here.
  max_steps: 200
  validate_every_n_steps: 100
debug:
  overfit: true
  eval_slices: 2
