# Needs the mlflow extra. What is unset here comes from MLflow's own variables, such as MLFLOW_TRACKING_URI.
_target_: runner.plugins.loggers.Mlflow
tracking_uri: null  # If MLflow has none either: mlflow.db in the working folder.
experiment: null  # If MLflow has none either: lockstep.
name: null
tags: {}
log_weights: false  # Also log weights.pt, as an artifact.
log_samples: false  # Also log a language model's samples, which hold rows of your data.
