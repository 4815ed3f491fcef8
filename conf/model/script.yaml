# What `lockstep -- SCRIPT [its arguments]` stands for, with data=script.
_target_: runner.engine.script.module
path: ???
arguments: []
fit: 1  # Which of the script's calls of Trainer.fit this run is.
overridden: null  # The settings that you have set, and that the script therefore does not decide. A run fills this in.
