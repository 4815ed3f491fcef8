"""A library may drop a private name in any release. This says which one went, before anything else fails obscurely."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.runs import REPOSITORY


def torch_owners():
    import torch._dynamo.config
    import torch._inductor.config
    from torch.distributed.tensor import DTensor

    ddp = torch.nn.parallel.DistributedDataParallel
    modules = [torch, torch._C, torch._C._autograd, torch.autograd.forward_ad, torch.distributed.distributed_c10d]
    modules += [torch.nn.modules.module, torch.nn.utils.parametrize]
    node = type("Custom", (torch.autograd.Function,), {})._backward_cls
    return [*modules, torch.zeros(1), torch.nn.GRU(1, 1), torch.autograd.Variable, ddp, DTensor, node]


def fsdp_owners():
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
        node = layer(torch.ones(1, 2)).grad_fn
    finally:
        dist.destroy_process_group()
    state = layer._get_fsdp_state()
    group, tensors = state._fsdp_param_group, [layer.weight, DTensor._op_dispatcher, Partial, Shard]
    return [
        layer,
        state,
        group,
        *group.fsdp_params,
        *tensors,
        torch.ops.aten.sum.default,
        node,
        torch,
        torch._C,
        torch.autograd,
    ]


def torchmetrics_owners():
    from torchmetrics import MeanMetric, MetricCollection
    from torchmetrics.classification import stat_scores

    return [MeanMetric(), MetricCollection([MeanMetric()]), stat_scores]


def lightning_owners():
    import pytorch_lightning as pl

    trainer, module = pl.Trainer(logger=False, enable_checkpointing=False), pl.LightningModule()
    assert module.hparams == {}
    loops = [trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.automatic_optimization]
    averaging = pl.callbacks.StochasticWeightAveraging(0.1)
    # It sets this one only in its last epoch.
    assert "self._accumulate_grad_batches =" in inspect.getsource(type(averaging))
    averaging._accumulate_grad_batches = 1
    return [
        trainer,
        trainer.strategy,
        module,
        *loops,
        trainer.validate_loop,
        averaging,
        pl.callbacks.ModelPruning("l1_unstructured"),
        pl.utilities.CombinedLoader([]),
    ]


def scripts_owners():
    import pytorch_lightning as pl
    import torch

    trainer = pl.Trainer(logger=False, enable_checkpointing=False)
    connectors = [trainer._logger_connector, trainer._checkpoint_connector]
    return [trainer, *connectors, pl.loggers.CSVLogger(""), pl.loggers.WandbLogger(), torch.nn.Module()]


def python_owners():
    return [import_module("atexit")]


def hydra_owners():
    from hydra._internal import defaults_list
    from hydra._internal.instantiate import _instantiate2
    from hydra.core.singleton import Singleton
    from hydra.core.utils import JobReturn
    from hydra.plugins.config_source import ConfigSource
    from omegaconf.basecontainer import BaseContainer

    from runner.internals.hydra import Loader, Repository

    classes = [Loader.__base__, Repository.__base__, Singleton, BaseContainer, ConfigSource]
    return [*classes, JobReturn(), defaults_list, _instantiate2]


def wandb_owners():
    import numpy as np
    import wandb

    return [wandb.Image(np.zeros((2, 2), np.uint8))]


def warnings_owners():
    return [import_module("warnings")]


def submitit_owners():
    return [pytest.importorskip("submitit.slurm.slurm").SlurmInfoWatcher()]


OURS = {
    "fsdp": ["_group", "_entries", "_await_backward", "_through", "_finished"],
    "hydra": {"_typed", "_merged", "_merge", "_is_displaced", "_make_room", "_parsed", "_read", "_check_file"}
    | {
        "_only_if_read",
        "_wrapped",
        "_passed_over",
        "_lacks_paths",
        "_check_help",
        "_global_",
        "_latest_defaults",
        "_with_late_header",
    },
    "scripts": {"_forget_restart", "_is_fsdp", "_fsdp"},
    "submitit": {"_asking", "_lacks_summary"},
    "torchmetrics": {"_common_attributes", "_count"},
}


@pytest.mark.parametrize(
    "library",
    ["torch", "fsdp", "torchmetrics", "lightning", "hydra", "submitit", "wandb", "warnings", "scripts", "python"],
)
def test_every_private_name_is_still_there(library):
    owners = globals()[f"{library}_owners"]()
    import_module(f"runner.internals.{library}")
    nodes = list(ast.walk(ast.parse((REPOSITORY / f"runner/internals/{library}.py").read_text())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    private = {name for name in used if name.isidentifier() and name.startswith("_") and not name.startswith("__")}
    private -= {"_target_", *OURS.get(library, ())}

    gone = sorted(name for name in private if not any(hasattr(owner, name) for owner in owners))
    assert private and not gone, f"{library} no longer has {gone}. Fix runner/internals/{library}.py."


def test_the_private_names_for_cuda_are_still_there():
    """A CPU build lacks them, but declares them for type checkers."""
    import torch

    declared = Path(torch._C.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    used = set(re.findall(r"\b_(?:cuda|accelerator)_\w+", (REPOSITORY / "runner/internals/cuda.py").read_text()))
    assert used and not [name for name in used if f"def {name}(" not in declared]
