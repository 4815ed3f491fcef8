_target_: runner.plugins.models.CNN
channels: [16, 32]  # Each is a 3×3 convolution, a ReLU and a 2×2 max-pool.
padding: 1
hidden: 64
batch_norm: true
dropout: 0.1
