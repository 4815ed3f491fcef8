"""What a program written against a release may use, and what a release stored."""

from importlib import import_module

import pytest
import torch
from hydra.utils import get_object

NAMES = {
    "runner": "run load InputError RunError",
    "runner.contracts": "Recipe Scaling Sharding Schedule Measure Task Member Strategy Placement Cluster RunInfo "
    "Logger Config IGNORED_TARGET",
    "runner.errors": "InputError RunError error_for suggest",
    "runner.plan": "Plan permutation RowPlan FilePlan OneBatch EvaluationPlan Rows MAX_LISTED_ROWS",
    "runner.tree": "children subtrees fold finish Span",
    "runner.progress": "report still_working",
    "runner.config.schema": "number_as_text Schema DataSchema Batch Trainer Debug Root Count Natural Positive "
    "NonNegative Fraction Text Node",
    "runner.testing": "DataContract ModelContract ScalingContract SchedulerContract ShardingContract StrategyContract "
    "TaskContract",
    "runner.launch.remote": "main",
    "runner.engine": "Contribution SliceRunner Data Experiment Gradients Process Report Scores SlicedStrategy Splits "
    "TensorRows Work add_tensors decode encode fit message_size on_host probes to_device",
    "runner.engine.probes": "PROBE_VALUES BULK_VALUES ROUND_TRIPS known_values fault_in report_fault report_speed",
    "runner.plugins.sharding": "Streamed",
    "runner.plugins.strategies.ddp.group": "Group",
}
MEMBERS = {
    "Contribution": "from_plain add",
    "SliceRunner": "loss_multiplier contribute take_gradients clear_gradients",
    "Data": "example input_shape target_shape task num_classes",
    "Experiment": "has_hooks datamodule facts",
    "Gradients": "assign drop multiply norms clip",
    "Process": "current at waiting note inexact find share shared once await_start",
    "Scores": "from_plain",
    "SlicedStrategy": "after_update held stream scores gather fetch_weights logged_now summary root_device",
    "TensorRows": "fetch_rows content_hash",
    "Work": "batch prefetch",
}
TARGETS = {
    "clusters": "Auto Local Ssh",
    "data": "digits points mnist fashion_mnist text.text table.dataset.table shards.dataset.shards "
    "image_folder.image_folder",
    "loggers": "TensorBoard Wandb",
    "models": "CNN Linear MLP ResNet gpt.GPT huggingface.HuggingFace",
    "scaling": "BatchOnly Fixed Linear Sqrt",
    "schedulers": "Constant Cosine Step",
    "sharding": "Auto Data File Off",
    "strategies": "DDP ParameterServer Single",
    "tasks": "AUROC Classification Regression language_model.LanguageModel language_model.Perplexity",
}
CHECKPOINT_KEYS = (
    "epoch global_step pytorch-lightning_version state_dict loops callbacks optimizer_states lr_schedulers "
    "SlicedPrecision lockstep"
)
OUR_CHECKPOINT_KEYS = (
    "format model_prefix samples totals batches_done best learner stopped_early callback_metrics unstored_buffers "
    "layer_settings run"
)


def missing(owner, names):
    fields = getattr(owner, "__dataclass_fields__", ())  # Those without a default are attributes of instances alone.
    return [name for name in names.split() if not hasattr(owner, name) and name not in fields]


@pytest.mark.parametrize("module", NAMES)
def test_names(module):
    assert missing(import_module(module), NAMES[module]) == []


@pytest.mark.parametrize("kind", MEMBERS)
def test_members_of_the_engines_classes(kind):
    assert missing(getattr(import_module("runner.engine"), kind), MEMBERS[kind]) == []


@pytest.mark.parametrize("group", TARGETS)
def test_targets_that_a_stored_config_can_hold(group):
    assert all(callable(get_object(f"runner.plugins.{group}.{name}")) for name in TARGETS[group].split())


def test_the_keys_of_a_checkpoint(train):
    run = train("trainer.max_steps=1", "trainer.precision=16-mixed", "debug.eval_slices=1")
    checkpoint = torch.load(run.folder / "checkpoints/step-000000001.ckpt", weights_only=True)
    assert checkpoint.keys() >= set(CHECKPOINT_KEYS.split())
    assert checkpoint["lockstep"].keys() >= set(OUR_CHECKPOINT_KEYS.split())
    assert checkpoint["SlicedPrecision"].keys() == {"scale", "good_steps"}
