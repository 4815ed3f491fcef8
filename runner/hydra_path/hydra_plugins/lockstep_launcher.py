from runner.commands import sweep


class LockstepLauncher(sweep.SweepLauncher):
    """Hydra accepts only launchers that are defined under hydra_plugins."""
