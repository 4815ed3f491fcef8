"""Who calls prepare_data."""

import os
import pwd
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from runner.engine.lightning.preparing import prepare_once
from tests.support.layouts import parameter_server
from tests.support.runs import ddp

HERE = "tests.runner.engine.lightning.test_preparing"


class Generated(pl.LightningDataModule):
    """Slowly writes random rows, and then picks some with each of the three global generators."""

    def __init__(self, folder, per_node):
        super().__init__()
        self.folder, self.prepare_data_per_node = Path(folder), per_node

    def prepare_data(self):
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"called-{os.getpid()}").touch()
        time.sleep(0.5)
        torch.save(torch.randn(64, 4) * np.random.rand() + random.random(), self.folder / f"{os.getpid()}.part")
        (self.folder / f"{os.getpid()}.part").replace(self.folder / "rows.pt")

    def setup(self, stage):
        x = torch.load(self.folder / "rows.pt")[torch.randperm(64)[:32]] + np.random.rand() + random.random()
        self.rows = TensorDataset(x, x.argmax(1))

    def train_dataloader(self):
        return DataLoader(self.rows, 16)


@pytest.mark.slow
def test_the_leader_alone_prepares_data_that_is_not_per_node(train, tmp_path):
    def run(name, per_node, *layout):
        data = [f"data._target_={HERE}.Generated", f"+data.folder={tmp_path / name}", f"+data.per_node={per_node}"]
        done = train(*data, "batch.size=16", "batch.slices=2", "trainer.max_steps=2", *layout)
        return done.fingerprint, len(list((tmp_path / name).glob("called-*")))

    fingerprint, _ = run("single", True)
    assert run("each", True, *ddp(2)) == (fingerprint, 2)
    assert run("replicas", False, *ddp(2)) == (fingerprint, 1)
    assert run("workers", False, *parameter_server(2)) == (fingerprint, 1)


def test_data_is_prepared_for_a_user_without_a_name(monkeypatch, tmp_path):
    class Downloading(pl.LightningDataModule):
        def prepare_data(self):
            (tmp_path / "rows").touch()

    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    prepare_once(Downloading())

    assert (tmp_path / "rows").exists()
