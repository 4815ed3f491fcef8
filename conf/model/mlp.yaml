_target_: runner.plugins.models.MLP
hidden: [128]
dropout: 0.0
batch_norm: false
