# @package _global_
# Hidden layers of 300 and 100, for which LeCun's MNIST table lists a test error of 3.05%.
# The training settings are ours, chosen to be quick.
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /optimizer: adam
  - override /scheduler: cosine

model:
  hidden: [300, 100]
optimizer:
  lr: 0.003
batch:
  size: 384
  slices: 3  # Enough for three replicas.
trainer:
  max_epochs: 4
