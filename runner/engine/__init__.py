"""What runs inside a training process. These names are the engine's contract with plugins."""

from runner.comm.wire import decode, encode, message_size
from runner.engine import probes
from runner.engine.assembly.blocks import repeated_blocks
from runner.engine.assembly.experiment import Experiment
from runner.engine.checkpoint import shard_files
from runner.engine.checkpoint.relay import sync as sync_folder
from runner.engine.checkpoint.sharing import share
from runner.engine.data.loader import Work
from runner.engine.data.splits import Data, Splits, TensorRows
from runner.engine.device.digests import Pieces, checksum, digest
from runner.engine.device.memory import release_freed_memory
from runner.engine.device.transfer import ask_host, clones, on_host, to_device, to_host
from runner.engine.evaluation.evaluator import Scores
from runner.engine.evaluation.generation import Prompt
from runner.engine.step.gradients import Gradients, device_norms, norms
from runner.engine.step.mutations import sets_data, written_by
from runner.engine.step.reports import Report
from runner.engine.step.slice_runner import (
    Computed,
    Contribution,
    Differentiate,
    Executor,
    Pass,
    SliceRunner,
    Tensors,
    add_tensors,
)
from runner.engine.trainer.consistency import compare_frozen, compare_replicas
from runner.engine.trainer.fit import fit
from runner.engine.trainer.strategy import SlicedStrategy
from runner.runtime.process import Process

__all__ = [
    "Computed",
    "Contribution",
    "Data",
    "Differentiate",
    "Executor",
    "Experiment",
    "Gradients",
    "Pass",
    "Pieces",
    "Process",
    "Prompt",
    "Report",
    "Scores",
    "SliceRunner",
    "SlicedStrategy",
    "Splits",
    "TensorRows",
    "Tensors",
    "Work",
    "add_tensors",
    "ask_host",
    "checksum",
    "clones",
    "compare_frozen",
    "compare_replicas",
    "decode",
    "device_norms",
    "digest",
    "encode",
    "fit",
    "message_size",
    "norms",
    "on_host",
    "probes",
    "release_freed_memory",
    "repeated_blocks",
    "sets_data",
    "shard_files",
    "share",
    "sync_folder",
    "to_device",
    "to_host",
    "written_by",
]
