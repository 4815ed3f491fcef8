_target_: lockstep_example.all_gather.AllGather
