_target_: runner.plugins.clusters.Local
