# @package _global_
# Softmax regression as in TensorFlow's beginners' tutorial, which reports about 92% on MNIST's test set.
defaults:
  - override /data: mnist
  - override /model: linear

model:
  weight: 0.0
  bias: 0.0
optimizer:
  lr: 0.5
batch:
  size: 100
  slices: 3  # Enough for three replicas.
trainer:
  max_steps: 1000
