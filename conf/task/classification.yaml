_target_: runner.plugins.tasks.Classification
_recursive_: false  # The task builds its metrics, once it knows the number of classes.
class_weights: null
monitor: val/accuracy
monitor_mode: null  # min or max. Unset: as the metric says.
loss:
  _target_: torch.nn.CrossEntropyLoss
metrics:
  accuracy:
    _target_: torchmetrics.classification.MulticlassAccuracy
    average: micro
  f1:
    _target_: torchmetrics.classification.MulticlassF1Score
    average: macro
  auroc:
    _target_: runner.plugins.tasks.AUROC  # MulticlassAUROC, less the classes that a split lacks. Left out beyond 5,000.
  confusion_matrix:
    _target_: runner.plugins.tasks.ConfusionMatrix  # MulticlassConfusionMatrix, left out beyond 200 classes.
