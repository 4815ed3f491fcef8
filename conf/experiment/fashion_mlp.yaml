# @package _global_
# Hidden layers of 256, 128 and 100, for which Fashion-MNIST's README lists a test accuracy of 0.8833.
# The training settings are ours, chosen to be quick.
defaults:
  - override /data: fashion_mnist
  - override /model: mlp
  - override /optimizer: adam
  - override /scheduler: cosine

model:
  hidden: [256, 128, 100]
optimizer:
  lr: 0.003
batch:
  size: 384
  slices: 3  # Enough for three replicas.
trainer:
  max_epochs: 20
