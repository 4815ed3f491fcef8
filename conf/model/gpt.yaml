_target_: runner.plugins.models.gpt.GPT
layers: 2
heads: 4
width: 64  # A multiple of heads.
dropout: 0.0
