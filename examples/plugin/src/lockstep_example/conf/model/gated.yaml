_target_: lockstep_example.gated.Gated
width: 64
