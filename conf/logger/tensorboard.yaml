# Writes into the run folder's tensorboard/. Needs the tensorboard extra.
_target_: runner.plugins.loggers.TensorBoard
log_samples: false  # Also log a language model's samples, which hold rows of your data.
