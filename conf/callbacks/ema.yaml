# An exponential moving average of the weights. Validation, the best checkpoint and weights.pt use the average.
ema:
  _target_: runner.plugins.callbacks.EMA
  decay: 0.999  # After a warm-up: at update n it is (1 + n) / (10 + n) at most.
