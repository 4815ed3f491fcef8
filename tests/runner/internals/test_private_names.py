"""A library may drop a private name, or change its signature, in any release. These tests say which one changed."""

import ast
import inspect
import io
import pkgutil
import re
import sys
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
    import torch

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
        trainer.precision_plugin,
        torch.optim.Adam(torch.nn.Linear(1, 1).parameters(), fused=True),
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
    connectors = [trainer._logger_connector, trainer._checkpoint_connector, trainer.validate_loop]
    return [trainer, *connectors, pl.loggers.CSVLogger(""), pl.loggers.WandbLogger(), torch.nn.Module(), sys]


def python_owners():
    return [import_module("atexit"), import_module("warnings")]


def hydra_owners():
    from hydra._internal import defaults_list
    from hydra._internal.instantiate import _instantiate2
    from hydra.core.singleton import Singleton
    from hydra.core.utils import JobReturn
    from hydra.plugins.config_source import ConfigSource
    from omegaconf.basecontainer import BaseContainer

    from runner.internals.hydra import Loader, Repository

    classes = [Loader.__base__, Repository.__base__, Singleton, BaseContainer, ConfigSource]
    return [*classes, JobReturn(), _instantiate2, defaults_list]


def wandb_owners():
    import numpy as np
    import wandb

    return [wandb.Image(np.zeros((2, 2), np.uint8))]


def tensorboard_owners():
    return [import_module("torch.utils.tensorboard").SummaryWriter]


def openpyxl_owners():
    import openpyxl

    openpyxl.Workbook().save(file := io.BytesIO())
    book = openpyxl.load_workbook(file, read_only=True)
    return [book, book.active]


def submitit_owners():
    return [pytest.importorskip("submitit.slurm.slurm").SlurmInfoWatcher()]


OURS = {
    "fsdp": ["_group", "_entries", "_await_backward", "_through", "_finished"],
    "hydra": {"_typed", "_is_displaced", "_make_room", "_read", "_check_file", "_wrapped", "_passed_over"}
    | {"_lacks_paths", "_check_help", "_global_", "_latest_defaults", "_with_late_header", "_map_if_read"},
    "scripts": {"_forget_restart", "_is_fsdp", "_fsdp"},
    "submitit": {"_asking", "_lacks_summary"},
    "torchmetrics": {"_common_attributes", "_count"},
}


LIBRARIES = [name.removesuffix("_owners") for name in dir() if name.endswith("_owners")]

LINES = Path(__file__).with_name("signatures.txt").read_text().splitlines()
SIGNATURES = {path: names for path, *names in (line.split() for line in LINES if not line.startswith("#"))}


def private_names(library):
    nodes = list(ast.walk(ast.parse((REPOSITORY / f"runner/internals/{library}.py").read_text())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    private = {name for name in used if name.isidentifier() and name.startswith("_") and not name.startswith("__")}
    return private - {"_target_", *OURS.get(library, ())}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_private_name_is_still_there(library):
    owners, private = globals()[f"{library}_owners"](), private_names(library)
    module = import_module(f"runner.internals.{library}")

    gone = sorted(name for name in private if not any(hasattr(owner, name) for owner in owners))
    assert private and not gone, f"{library} no longer has {gone}. Fix runner/internals/{library}.py."

    found = [(name, getattr(owner, name, None)) for name in private for owner in owners]
    found += [(name, value) for name, value in vars(module).items() if name.startswith("_")]
    functions = {
        name
        for name, value in found
        if inspect.isfunction(getattr(value, "__func__", value)) and not value.__module__.startswith("runner.")
    }
    unchecked = functions - {re.split("[.:]", path)[-1] for path in SIGNATURES}
    assert not unchecked, f"Add {sorted(unchecked)} to signatures.txt."


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_function_still_takes_the_arguments_that_we_rely_on(path):
    pytest.importorskip(re.split("[.:]", path)[0])
    expected, signature = (
        [name for name in SIGNATURES[path] if name != "..."],
        inspect.signature(pkgutil.resolve_name(path)),
    )
    parameters = list(signature.parameters.values())

    assert [one.name for one in parameters[: len(expected)]] == expected
    if "..." not in SIGNATURES[path]:
        signature.replace(parameters=parameters[len(expected) :]).bind()  # Any further parameter is optional.


def test_the_private_names_for_cuda_are_still_there():
    """A CPU build lacks them, but declares them for type checkers."""
    import torch

    declared = Path(torch._C.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    used = set(re.findall(r"\b_(?:cuda|accelerator)_\w+", (REPOSITORY / "runner/internals/cuda.py").read_text()))
    assert used and not [name for name in used if f"def {name}(" not in declared]
