from runner.sweep import launcher


class LockstepLauncher(launcher.SweepLauncher):
    """Hydra accepts only launchers that are defined under hydra_plugins."""
