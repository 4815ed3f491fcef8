_target_: runner.plugins.tasks.language_model.LanguageModel
_recursive_: false  # The task builds its metrics, once it knows the size of the vocabulary.
monitor: val/loss
monitor_mode: null  # min or max. Unset: as the metric says.
loss:
  _target_: torch.nn.CrossEntropyLoss
metrics:
  perplexity:
    _target_: runner.plugins.tasks.language_model.Perplexity
  accuracy:
    _target_: torchmetrics.classification.MulticlassAccuracy
    average: micro
