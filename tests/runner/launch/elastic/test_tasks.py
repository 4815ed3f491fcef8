"""Whole tasks that leave and return. The oracle is the same experiment on one device."""

import json
from contextlib import ExitStack

import pytest
import torch

from tests.support.runs import records
from tests.support.stand_ins import hosts as network
from tests.support.stand_ins.clusters import family, free_addresses, wait_for
from tests.support.stand_ins.elastic import ElasticRun
from tests.support.user_code.braked import Braked

pytestmark = pytest.mark.slow

STEPS = 300
CNN = [
    f"model._target_={Braked.__module__}.Braked",
    *["optimizer=adam", "batch.size=32", "batch.slices=4", f"trainer.max_steps={STEPS}", "trainer.log_every_n_steps=1"],
    *["trainer.checkpoint_every_n_steps=20", "logger=none", "trainer.accelerator=cpu"],
]
# The first start settles the factor and the schedule's length.
GROWING = ["scaling=linear", "scheduler=cosine"]


def losses(folder):
    return [(line["step"], line["train/loss"], line.get("val/loss")) for line in records(folder)]


@pytest.fixture
def hosts(tmp_path):
    with ExitStack() as stack:
        try:
            yield stack.enter_context(network.hosts(tmp_path / "net", 4))
        except network.UnavailableError as error:
            pytest.skip(str(error))


def test_four_hosts_give_the_unbroken_run_whichever_leave_and_return(hosts, train, tmp_path):
    (brake := tmp_path / "brake").mkdir()
    settings = [*CNN, "strategy=ddp", "strategy.min_replicas=2", "trainer.timeout=12", "hydra.run.dir=run"]

    def launch(index, env):
        return hosts[index].launch(*settings, env={**env, "BRAKE": str(brake), "TASK": str(index)})

    run = ElasticRun(launch, [f"{host.name}:2222" for host in hosts], hosts)
    run.start(0, 1, 2)
    run.wait_for_replicas(3)
    run.start(3)
    run.wait_for_replicas(4)
    run.leave("kill replica 0", 0)
    run.wait_for_replicas(3)
    returns = [run.leave("cut", 1), run.leave("freeze", 2)]  # The first has just come to lead.
    wait_for(run.first, lambda: "Waiting up to 12 s for 1 more replica" in run.first.output)
    paused = run.last_line()
    assert paused["replicas"] == 1
    assert (run.first.folder / "checkpoints" / f"step-{paused['step']:09d}.ckpt").exists()
    for bring_back in returns:
        bring_back()
    run.wait_for_replicas(3)
    run.leave("kill", 3)()
    run.wait_for_replicas(2)
    run.wait_for_replicas(3)
    brake.rename(tmp_path / "released")

    ended, *_ = (task.wait(0) for task in run.tasks.values())
    single = train(*CNN)
    assert ended.fingerprint == single.fingerprint
    assert [line["step"] for line in ended.records] == list(range(1, STEPS + 1))
    assert losses(ended.folder) == losses(single.folder)
    assert "Restarting" not in ended.output
    assert "replica 2 (on host2" in ended.stdout
    # A leader on another host has saved these.
    torch.testing.assert_close(ended.weights, single.weights, rtol=0, atol=0)
    names = [sorted(path.name for path in one.folder.glob("checkpoints/*")) for one in (ended, single)]
    assert names[0] == names[1]
    best = [torch.load(one.folder / "checkpoints" / "best.ckpt")["state_dict"] for one in (ended, single)]
    torch.testing.assert_close(*best, rtol=0, atol=0)
    assert [host.name for host in hosts if list(host.folder.glob("[!.]*"))] == ["host0"]


def test_under_torchrun_the_run_goes_on_at_each_new_size(launch, train, tmp_path):
    (brake := tmp_path / "brake").mkdir()
    options = (
        f"--nnodes=2:4 --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint={free_addresses(1)[0]} --rdzv-id=job "
        "--local-addr=127.0.0.1 --rdzv-conf=last_call_timeout=1,keep_alive_interval=2"
    )
    prefix = ["sh", "-c", f'exec "$0" -m torch.distributed.run {options} "$@"']
    folder, env = tmp_path / "run", {"BRAKE": str(brake), "TASK": "any", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def node():
        return launch(*CNN, "strategy=ddp", *GROWING, folder=folder, env=env, prefix=prefix)

    def wait_for_replicas(count):
        wait_for(nodes[0], lambda: any(f"replica/{count - 1}/loss" in line for line in records(folder)[-1:]))

    nodes = [node(), node()]
    wait_for_replicas(2)
    nodes.append(node())
    wait_for_replicas(3)
    for process in family(nodes.pop()):  # The last to come, which does not hold torchrun's store.
        process.kill()
    brake.rename(tmp_path / "released")
    output = "".join(one.wait(0).output for one in nodes)
    summary, single = (
        json.loads((folder / "summary.json").read_text()),
        train(*CNN, *GROWING, "scaling.factor=2"),
    )
    assert (summary["fingerprint"], losses(folder)) == (single.fingerprint, losses(single.folder))
    assert "The run now has 3 replicas, instead of 2." in output
    assert [change["replicas"] for change in summary["membership"]] == [3, 2]
    assert records(folder)[-1]["replicas"] == 2
