_target_: hydra_plugins.lockstep_launcher.LockstepLauncher
n_jobs: 1  # Jobs that run at once, each on GPUs of its own.
halving: null  # n keeps the best 1/n of the jobs at each rung, and stops the others early.
