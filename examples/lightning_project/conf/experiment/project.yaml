# @package _global_
model:
  _target_: project.Classifier
  lr: 0.01
data:
  _target_: project.Digits
task:
  monitor: val_acc
trainer:
  max_epochs: 3
