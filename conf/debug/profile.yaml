# @package _global_
# Writes profile.txt and profile.json, a Chrome trace, into the run folder.
trainer:
  max_steps: 20
debug:
  profile: true
  eval_slices: 2
