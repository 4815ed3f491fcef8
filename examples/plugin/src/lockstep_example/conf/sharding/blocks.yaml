_target_: lockstep_example.blocks.Blocks
rows: 16  # Neighbours that stay together.
