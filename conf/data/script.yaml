# The loaders that a script gives to Trainer.fit.
_target_: runner.engine.script.loaders
