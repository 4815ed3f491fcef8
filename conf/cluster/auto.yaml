_target_: runner.plugins.clusters.Auto
