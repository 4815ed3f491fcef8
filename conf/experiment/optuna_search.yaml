# @package _global_
# Searches for the learning rate and the momentum that give the lowest validation loss. It needs the optuna extra.
defaults:
  - override /hydra/sweeper: optuna

task:
  monitor: val/loss
trainer:
  max_epochs: 3

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 12
    n_jobs: 1
    sampler:
      seed: 0
    params:
      optimizer.lr: tag(log, interval(0.01, 1.0))
      optimizer.momentum: choice(0.0, 0.5, 0.9)
