# @package _global_
# Three replicas that each read all of MNIST, in an order of their own, 64 rows at a time.
defaults:
  - override /data: mnist
  - override /model: cnn
  - override /strategy: ddp
  - override /sharding: "off"
  - override /scaling: batch_only

model:
  channels: [32]
  padding: 0
  batch_norm: false
  dropout: 0.0
optimizer:
  lr: 0.001
scaling:
  factor: 3  # Part of the experiment, so strategy=single replays it.
batch:
  slices: 1  # Per replica, before scaling.
trainer:
  nodes: 3
  max_steps: 150
