# Writes into the run folder's tensorboard/. Needs the tensorboard extra.
_target_: runner.plugins.loggers.TensorBoard
