# @package _global_
# Fits y = -x + 1 on 1 server and 2 workers, whatever the order in which they start.
defaults:
  - override /data: points
  - override /model: linear
  - override /strategy: parameter_server

model:
  weight: 0.3
  bias: -0.3
optimizer:
  lr: 0.04  # 0.01 on the summed squared error of the 4 rows.
batch:
  size: 4
  slices: 2
trainer:
  nodes: 2
  max_steps: 1000
