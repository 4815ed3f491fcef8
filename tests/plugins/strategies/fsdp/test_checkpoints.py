"""A sharded run's checkpoints: resumed anywhere, checked, and readable by torch's own tools."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import resume_parts
from tests.support.layouts import fsdp
from tests.support.runs import REPOSITORY, ddp
from tests.support.user_code.faulty.faults import faulty

pytestmark = pytest.mark.slow

# The first layer and its optimizer state are large enough to travel apart from the rest of a checkpoint.
MLP = ["model.hidden=[301,17]", "model.dropout=0.1", "model.batch_norm=true", "optimizer=adam"]


def resume(command, folder, *overrides):
    return command(f"resume={folder}", *overrides, folder=folder)


def test_a_run_moves_between_strategies_and_sizes(train, command):
    folder = train(*MLP, "trainer.max_steps=1").folder
    for steps, layout in enumerate([fsdp(3), fsdp(2), ddp(2)], start=2):
        run = resume(command, folder, *layout, f"trainer.max_steps={steps}")
        assert f"Resuming from step {steps - 1}" in run.stdout
    assert run.fingerprint == train(*MLP, "trainer.max_steps=4").fingerprint


def test_a_killed_replica_and_a_damaged_shard_change_nothing(train, command, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    settings = ["optimizer=adam", "trainer.max_steps=6", "trainer.checkpoint_every_n_steps=1", "trainer.max_restarts=1"]
    experiment = [*faulty("dies", who="replica 1", step=4, marker=tmp_path / "died"), *settings]
    run, expected = train(*experiment, *fsdp(2)), train(*experiment)
    assert (run.fingerprint, run.summary["restarts"]) == (expected.fingerprint, 1)

    # Two steps are kept, and the best checkpoint shares the last one's shards.
    _, last = sorted(run.folder.glob("checkpoints/shards-*"))
    dcp_to_torch_save(last, "joined.pt")
    assert torch.equal(torch.load("joined.pt")["state_dict/model.layers.1.weight"], run.weights["layers.1.weight"])
    command("evaluate", run.folder, "--weights", "best", "--json", "scores.json", *fsdp(2))
    assert json.loads(Path("scores.json").read_text())["metrics"]["test/loss"] == expected.metrics["test/loss"]

    shard = last / "__1_0.distcp"
    content = bytearray(shard.read_bytes())
    content[content.index(run.weights["layers.1.weight"][-1].numpy().tobytes())] ^= 1
    shard.write_bytes(content)
    again = resume(command, run.folder, "strategy=single", "trainer.max_steps=7")
    assert f"in {last.name}/__1_0.distcp, the checksum" in again.stderr and "Resuming from step 5" in again.stdout
    assert again.fingerprint == train(*experiment, "trainer.max_steps=7").fingerprint


@pytest.mark.parametrize(("version", "layout"), [(1, fsdp(2)), (2, ["strategy=single"]), (2, fsdp(2))])
def test_a_stored_run_of_each_format_is_resumed(command, tmp_path, version, layout):
    folder = shutil.copytree(REPOSITORY / f"tests/fixtures/format-{version}", tmp_path / "stored")
    inputs, targets = (tensor.double() for tensor in resume_parts.whole_numbers()["train"].tensors)
    weight = torch.zeros(1, 2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.125, momentum=0.5)
    for rows in [slice(0, 4), slice(4, 8)] * 3:
        optimizer.zero_grad()
        (inputs[rows] @ weight.T - targets[rows]).square().mean().backward()
        optimizer.step()

    run = resume(command, folder, *layout)
    assert "Resuming from step 3" in run.stdout
    # The updates hold only short binary fractions, so every processor gives these bits.
    assert (run.weights["weight"].tolist(), run.summary["format"]) == (weight.tolist(), 2)
