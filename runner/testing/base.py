"""What the suites share: composing and training with the choice under test."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner import api
from runner.config.build import build
from runner.config.composition.compose import Composer
from runner.contracts import Config
from runner.launch.local.zygote import import_path
from runner.trained.isolation import own_hydra, own_import_path

DEADLINE = 120


class Contract:
    group: str
    choice: str
    """The name of the choice's YAML file."""
    overrides: Sequence[str] = ()
    """What else its experiment needs, such as data that suits a model."""

    def config(self, *more: str) -> Config:
        with own_import_path(), own_hydra():
            composer = Composer()
            return composer.job(composer.compose(self._overrides(more))).config

    def train(self, parent: Path, *more: str) -> Config:
        """The summary of a short run, in a new folder under `parent`."""
        folder = json.dumps(tempfile.mkdtemp(dir=parent), ensure_ascii=False)
        return api.run(self._overrides(["trainer.max_steps=4", f"hydra.run.dir={folder}", *more]))

    def plain(self, parent: Path, *more: str) -> Config:
        """The same run on a single device, without the choice under test."""
        reference = Contract()
        reference.group, reference.choice = "strategy", "single"
        return reference.train(parent, *more)

    def _overrides(self, more: Sequence[str]) -> list[str]:
        usual = ["logger=none", "cluster=local", "trainer.accelerator=cpu"]
        items = [*usual, f"{self.group}={self.choice}", *self.overrides, *more]
        # Each key once, with its last value: a resume ignores any override that the first command held.
        return list({item.partition("=")[0]: item for item in items}.values())


class TorchFreeContract(Contract):
    """The base for the kinds of plugin that are built while the config is checked, and so must not import torch."""

    def built(self, *more: str) -> Any:
        return build(self.group, self.config(*more)[self.group])

    def test_is_built_without_torch(self) -> None:
        code = (
            f"import sys; sys.path[:] = {import_path()!r}; from runner.config.build import build;"
            "from runner.config.validate import validated_group;"
            f"build({self.group!r}, validated_group({self.group!r}, {self.config()[self.group]!r}));"
            "sys.exit('It imports torch, which delays every config error.' if 'torch' in sys.modules else 0)"
        )
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=DEADLINE)
        assert done.returncode == 0, done.stderr
