"""The arguments of Lightning's Trainer that have no `trainer.` setting, and what to use instead."""

NONE = "There is no equivalent"

EQUIVALENTS = {
    "barebones": "Set logger=none. A run always keeps its folder and its checkpoints.",
    "benchmark": "Set parity=fast to let cuDNN time its kernels. Under parity=exact it never does.",
    "callbacks": "Set callbacks=NAME, or give each one at the top level, as in callbacks.NAME._target_=….",
    "default_root_dir": "Set hydra.run.dir, the run's folder.",
    "detect_anomaly": f"{NONE}. A loss that is not finite stops the run; to find its cause, call "
    "torch.autograd.set_detect_anomaly(True) in your model.",
    "deterministic": "parity=exact, the default, takes deterministic kernels, and parity=fast the fastest.",
    "enable_autolog_hparams": f"{NONE}: the logger always gets the run's config. Set logger=none to have no logger.",
    "enable_checkpointing": "A run always keeps checkpoints. trainer.checkpoint_every_n_steps says how often.",
    "enable_model_summary": "Set callbacks.summary._target_=pytorch_lightning.callbacks.ModelSummary to get one.",
    "enable_progress_bar": f"{NONE}: a run shows its own progress.",
    "fast_dev_run": "Set debug=smoke, which runs a few batches of each phase.",
    "inference_mode": f"{NONE}: evaluation runs under torch.no_grad(), as with inference_mode=False.",
    "limit_predict_batches": f"{NONE}. `evaluate --predictions` writes the rows that it scores, which "
    "trainer.limit_test_batches and trainer.limit_val_batches limit.",
    "logger": "Set logger=wandb, logger=tensorboard or logger=none.",
    "min_steps": "Set trainer.min_epochs. There is no minimum in steps.",
    "model_registry": f"{NONE}. The weights are in the run's folder, and logger.log_weights=true uploads them to W&B.",
    "num_nodes": "Set trainer.nodes, with strategy=ddp.",
    "overfit_batches": "Set debug=overfit to repeat one batch, or trainer.limit_train_batches=N with "
    "batch.shuffle=false to repeat several.",
    "plugins": f"{NONE}. Set trainer.precision in place of a precision plugin, and cluster=NAME for an environment.",
    "profiler": "Set debug=profile, which writes a profile and a Chrome trace into the run's folder.",
    "reload_dataloaders_every_n_epochs": f"{NONE}: loaders are made once. A sampler is drawn anew in each epoch, "
    "and its set_epoch is called.",
    "strategy": "Set strategy=ddp, strategy=fsdp, strategy=single or strategy=parameter_server.",
    "use_distributed_sampler": f"{NONE}, and none is needed: each batch is cut into slices for the replicas. "
    "sharding=off lets each read all rows.",
}


def equivalent(key: str) -> str | None:
    """The message for such a key, or for one nested under it. None for any other key."""
    group, name, *_ = *key.split("."), ""
    if group != "trainer" or name not in EQUIVALENTS:
        return None
    return f"trainer.{name} is a key of Lightning's Trainer, and is not a setting here. {EQUIVALENTS[name]}"
