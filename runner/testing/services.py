"""The suites for clusters and loggers."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from unittest import mock

from runner.contracts import Config, RunInfo
from runner.launch.local.zygote import import_path
from runner.records.folder import CONFIG, METRICS, SUMMARY, WEIGHTS
from runner.testing.base import DEADLINE, TorchFreeContract


class ClusterContract(TorchFreeContract):
    group = "cluster"
    environments: Sequence[Mapping[str, str]] = ({},)
    """The variables of each task that the cluster starts, in order, for a job on this host."""

    def test_every_task_finds_its_own_place_in_one_job(self) -> None:
        cluster, places = self.built("strategy=ddp"), []
        for variables in self.environments:
            with mock.patch.dict(os.environ, variables):
                places.append(cluster.join({}))
        if places != [None]:  # That is a local run.
            first = places[0]
            assert len(first.commands or places) == len(set(first.tasks)) == len(first.replicas)
            for index, place in enumerate(places):
                assert (place.index, place.token, place.ports) == (index, first.token, first.ports)
                assert (place.replicas, place.counts) == (first.replicas, first.counts)

    def test_its_tasks_train_together_to_the_fingerprint_of_a_single_device(self, tmp_path: Path) -> None:
        run = ["strategy=ddp", "trainer.max_steps=4", f"hydra.run.dir='{tmp_path / 'run'}'"]
        command = [sys.executable, "-m", "runner", *self._overrides(run)]
        common = {**os.environ, "PYTHONPATH": os.pathsep.join(import_path())}
        tasks = [subprocess.Popen(command, env={**common, **variables}) for variables in self.environments]
        try:
            assert [task.wait(DEADLINE) for task in tasks] == [0] * len(tasks)
        finally:
            for task in tasks:
                task.kill()
        summary = json.loads((tmp_path / "run" / SUMMARY).read_text(encoding="utf-8"))
        assert summary["replicas"] >= len(tasks)
        assert summary["fingerprint"] == self.plain(tmp_path)["fingerprint"]


class LoggerContract(TorchFreeContract):
    """It calls the logger itself, since a run would survive the logger's faults."""

    group = "logger"

    def test_takes_a_run_that_fails_restarts_and_finishes_and_leaves_its_files_alone(self, tmp_path: Path) -> None:
        summary = self.plain(tmp_path, "trainer.log_every_n_steps=1")
        run = RunInfo(summary["id"], Path(summary["folder"]), self.config(), "contract", "single")
        files = {
            path: path.read_bytes() for name in (CONFIG, SUMMARY, METRICS, WEIGHTS) for path in run.folder.glob(name)
        }
        records = list(map(json.loads, files[run.folder / METRICS].splitlines()))
        failed: Config = summary | {"status": "failed", "error": "No data.", "fingerprint": None, "metrics": {}}
        # Each command has a logger of its own. After a restart, steps come again.
        for logged, ending in (([], failed), (records[:3] + records[1:], summary)):
            logger = self.built()
            logger.open(run)
            for record in logged:
                logger.log(record)
            assert isinstance(logger.close(ending), str | None)
        assert {path: path.read_bytes() for path in files} == files
