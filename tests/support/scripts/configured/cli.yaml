seed_everything: 5
trainer: {max_epochs: 2, precision: 64-true, accelerator: cpu, accumulate_grad_batches: 2}
data: {size: 8}
optimizer:
  class_path: torch.optim.RMSprop
  init_args: {lr: 0.01}
