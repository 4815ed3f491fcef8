# @package _global_
# One fingerprint on both: lockstep -m experiment=single_vs_ddp strategy=single,ddp
defaults:
  - override /data: mnist

model:
  hidden: [128, 64]
trainer:
  nodes: 3
  max_epochs: 1
