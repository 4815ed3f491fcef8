_target_: hydra_plugins.lockstep_launcher.LockstepLauncher
n_jobs: 1  # Jobs that run at once, each on GPUs of its own.
