_target_: runner.plugins.models.ResNet
channels: [16, 32, 64]  # One stage each.
blocks: 1  # Per stage; 3 gives ResNet-20.
