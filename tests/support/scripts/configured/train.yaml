seed: 2
rate: 0.02
model: {_target_: tests.support.scripts.parts.Classifier, lr: 0.1}
data: {_target_: tests.support.scripts.parts.Data}
trainer:
  _target_: lightning.Trainer
  default_root_dir: ${hydra:runtime.output_dir}
  max_epochs: 2
  precision: 64-true
  accelerator: cpu
hydra:
  run: {dir: dated}
