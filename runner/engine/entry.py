"""Where a training process begins."""

import faulthandler
import os
import socket
import sys
import threading
import traceback
from bdb import BdbQuit
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import pytorch_lightning
import torch

from runner.comm.channel import Channel
from runner.config.script import is_script
from runner.contracts import Config
from runner.engine import debugger
from runner.engine.assembly.assembly import build_experiment
from runner.engine.assembly.experiment import Experiment
from runner.engine.assembly.live import Live
from runner.engine.assembly.sources import loader_batch
from runner.engine.checkpoint.source_files import SourceFiles
from runner.engine.device.randomness import seed_unseeded_generators
from runner.engine.lightning.logging.logger import redirect_logger_calls
from runner.engine.script.running import Script
from runner.errors import InputError, Restart, RunError, first_line, is_full_disk, unwritable
from runner.internals.lightning_alias import alias_always
from runner.runtime.assignment import Assignment
from runner.runtime.heartbeat import LOADING, Heartbeat
from runner.runtime.process import Process

DEAD_WORKER = "A loader worker is killed when memory runs out. To see any other cause, set trainer.loader_workers=0."


def main(channel_descriptor: int, heartbeat_descriptor: int) -> NoReturn:
    faulthandler.enable()
    channel = Channel(socket.socket(fileno=channel_descriptor))
    process = Process(channel, Heartbeat(heartbeat_descriptor), Assignment(**channel.receive()["assignment"]))
    try:
        _work(process)
    except BaseException as error:
        _stop(process, error)
    _stop(process, None)


def _stop(process: Process, error: BaseException | None) -> NoReturn:
    if error is None:
        process.emit("done")
    else:
        _report(process, error)
    # Exiting would break the peers' connections, and bury this outcome under theirs. The supervisor ends us.
    with process.waiting("waiting for the others to finish"):
        threading.Event().wait()
    raise AssertionError


def _report(process: Process, error: BaseException) -> None:
    if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker"):  # From torch's SIGCHLD.
        process.phase, error = "reading rows", RunError(f"{first_line(error)}\n{DEAD_WORKER}")
    if isinstance(error, OSError) and is_full_disk(error):  # Whoever was writing, the cause is the same.
        error, process.lost_peer = unwritable(error.filename or "A file", error), False
    if isinstance(error, BdbQuit):
        error = RunError("You have quit the debugger.")
    explained = isinstance(error, InputError | RunError)
    text, config = str(error) if explained else _short_traceback(error), process.assignment.config
    if config["debug"]["pdb"] and error.__traceback__ and not (process.lost_peer or isinstance(error, Restart)):
        debugger.post_mortem(process, error, text, _is_outside_framework)
        text, explained = first_line(error), True
    process.emit(
        "failed",
        text=text,
        traceback=not explained,
        code=2 if isinstance(error, InputError) else 1,
        lost_peer=process.lost_peer,
        settings=error.settings if isinstance(error, Restart) else None,
        place={"step": process.step, "phase": process.phase},
    )


def _work(process: Process) -> None:
    process.at(LOADING)
    assignment = process.assignment
    os.chdir(assignment.working_folder)
    if assignment.working_folder not in sys.path:
        sys.path.insert(0, assignment.working_folder)
    peers = [member for member in assignment.members if member.role == process.member.role]
    ranks = {"RANK": peers.index(process.member), "LOCAL_RANK": assignment.local_rank, "WORLD_SIZE": len(peers)}
    os.environ.update({**assignment.environment, **{name: str(value) for name, value in ranks.items()}})
    # A GPU's backward pass would run on a thread of autograd's, where hooks find none of their slice's thread-locals.
    torch.autograd.set_multithreading_enabled(False)
    seed_unseeded_generators()
    alias_always()
    debugger.serve_breakpoints(process)
    if is_script(assignment.config):
        return Script(process, partial(_run, process, SourceFiles(process)), partial(_stop, process)).run()
    redirect_logger_calls()
    if assignment.mode.reads_loader:
        return process.await_start({"batch": loader_batch(assignment.config, not assignment.tasks)})
    _run(process, SourceFiles(process))


def _run(process: Process, source_files: SourceFiles, live: Live | None = None, **more_facts: Any) -> None:
    assignment = process.assignment
    experiment = build_experiment(process, live)
    facts = {**experiment.facts(), **more_facts, "sources": source_files.so_far()}
    # Only the leader can go on in a script, so there a change of replicas is a restart.
    process.regroups = assignment.is_elastic and not live and experiment.batching.strategy.regroups(experiment)
    process.await_start({**facts, "regroups": process.regroups})
    if experiment.is_sharded and len(assignment.members) == 1:  # An elastic run's last replica keeps the whole model.
        del experiment
        process.at(LOADING)
        experiment = build_experiment(process, live)
    if assignment.mode.checks_links:
        _run_doctor(experiment, facts)
    else:
        try:
            experiment.batching.strategy.run(experiment)
        except torch.OutOfMemoryError as error:
            experiment.slice_runner.executor.give_up_memory()
            if experiment.runs_whole_step:
                error.add_note(
                    "Under batch.slicing=networks each replica holds the whole batch's inputs and outputs. If the loss "
                    "is a weighted sum over independent rows, batch.slicing=step holds one slice's at a time."
                )
            raise


def _run_doctor(experiment: Experiment, facts: Config) -> None:
    """The doctor's work, in place of training."""
    process, assignment = experiment.process, experiment.process.assignment
    process.find(
        "process",
        member=str(process.member),
        order=assignment.members.index(process.member),
        device=str(experiment.device),
        interface=process.network.interface,
        address=process.network.address,
        versions=facts["versions"],
        hardware=facts["hardware"],
    )
    experiment.batching.strategy.examine(experiment)
    # Each process's events arrive in order, so this keeps the leader from ending the run ahead of their findings.
    process.share(f"{process.member} examined", True)
    if process.is_leader:
        for member in assignment.members:
            process.shared(f"{member} examined", f"waiting for {member}")
        process.emit("result", complete=True, summary={})


def _short_traceback(error: BaseException) -> str:
    """The traceback without the dozens of frames that lead through the engine and Lightning to the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    first = next((number for number, frame in enumerate(frames) if _is_outside_framework(frame.filename)), 0)
    return "".join(traceback.format_exception(error, limit=first - len(frames))).rstrip()  # It keeps the last frames.


def _is_outside_framework(file: str) -> bool:
    packages = (Path(__file__).parents[1], *(Path(str(part.__file__)).parent for part in (pytorch_lightning, torch)))
    strategies = Path(__file__).parents[2] / "plugins" / "strategies"  # In a checkout, it lies outside runner.
    is_pythons = file.startswith("<frozen") or Path(file).parent == Path(traceback.__file__).parent
    return not (is_pythons or any(map(Path(file).is_relative_to, (*packages, strategies))))
