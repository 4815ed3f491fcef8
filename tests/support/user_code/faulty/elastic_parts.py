"""Replicas that die at chosen moments of an elastic run."""

import os
import signal
import socket
import time
from functools import wraps
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy

from runner.comm import Channel
from runner.runtime.process import Process
from tests.support.user_code.faulty.faults import Faulty


class Mortal(Faulty):
    """$DEATHS lists deaths such as `2:5:barrier`: replica 2 dies once, at step 5 or later, at that moment.

    At the moment `link` it only breaks one of its links. Each step from $HOLD on slow while a replica is
    missing, so that it can join in time.
    """

    def __init__(self, input_shape, num_outputs):
        from runner.plugins.strategies.ddp import mesh, regrouping

        super().__init__(input_shape, num_outputs)
        self.everyone = len(Process.current.assignment.members)
        for owner, name, moment in [
            (torch, "save", "save"),
            (Channel, "read_some", "sum"),
            (regrouping, "dial", "regroup"),
            (regrouping.RegroupingGroup, "broadcast", "handover"),
        ]:
            setattr(owner, name, _mortal(getattr(owner, name), moment))
        mesh.exchange = _dying_half_way(mesh.exchange)

    def forward(self, rows):
        _die_if_due("slice" if self.training else "validation")
        process = Process.current
        if self.training and _is_due("link"):
            process.handlers["membership"].__self__._made.popitem()[1].popitem()[1].connection.shutdown(
                socket.SHUT_RDWR
            )
        if self.training and process.step >= int(os.environ.get("HOLD", 10**9)):
            time.sleep(0.1 * (len(process.assignment.members) < self.everyone))
        return super().forward(rows)


class Meeting(pl.LightningModule):
    """Its step needs the whole batch, and it counts through each epoch."""

    def __init__(self, input_shape, num_outputs, is_manual=False):
        super().__init__()
        self.net, self.automatic_optimization = Mortal(input_shape, num_outputs), not is_manual
        self.accuracy = MulticlassAccuracy(num_outputs)

    def training_step(self, batch, _):
        centre = self.all_gather(batch[0].mean()).mean()
        logits = self.net(batch[0] - centre)
        loss = cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("train/accuracy", self.accuracy, on_step=False, on_epoch=True)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, _):
        self.log("val/loss", cross_entropy(self.net(batch[0]), batch[1]))


class Talkative(pl.Callback):
    """Calls collectives at set-up, at each epoch and at each step, and has state that moves the weights."""

    def __init__(self):
        self.seen = 0

    def setup(self, trainer, module, stage):
        trainer.strategy.barrier()

    def on_train_epoch_start(self, trainer, module):
        assert trainer.strategy.broadcast(trainer.current_epoch) == trainer.current_epoch

    def on_train_batch_end(self, trainer, module, *_):
        self.seen += 1
        assert trainer.strategy.reduce_boolean_decision(True)
        with torch.no_grad():
            next(module.parameters()).mul_(1 - 1e-3 / self.seen)


def _is_due(moment):
    process = Process.current
    for death in os.environ.get("DEATHS", "").split():
        rank, step, when = death.split(":")
        marker = Path(os.environ["MARKERS"], death)
        if (int(rank), when) == (process.member.rank, moment) and process.step >= int(step) and not marker.exists():
            marker.touch()
            return True
    return False


def _die_if_due(moment):
    if _is_due(moment):
        os.kill(os.getpid(), signal.SIGKILL)


def _mortal(function, moment):
    @wraps(function)
    def call(*arguments, **named):
        _die_if_due(moment)
        return function(*arguments, **named)

    return call


def _dying_half_way(exchange):
    """In a step's barrier, one peer hears from this replica and finishes the step. The others never do."""

    def call(outgoing, incoming):
        is_barrier = any(b'{"value":null}' in bytes(memory[:64]) for memory in outgoing.values())
        if is_barrier and Process.current.phase == "computing a slice" and _is_due("barrier"):
            exchange(dict([outgoing.popitem()]), incoming)
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        return exchange(outgoing, incoming)

    return call
