# @package _global_
# Softmax regression from zeros, on 1 server and 2 workers of 3 rows each. It finishes in either strategy.mode.
defaults:
  - override /data: mnist
  - override /model: linear
  - override /strategy: parameter_server

model:
  weight: 0.0
  bias: 0.0
optimizer:
  lr: 0.5
batch:
  size: 6
  slices: 2
  eval_rows: 250
trainer:
  nodes: 2
  max_steps: 1000
