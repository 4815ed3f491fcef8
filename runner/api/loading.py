"""Loading a run's model from Python. `import runner` imports this, so all that is slow is imported on first use."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import nn


def load(folder: str | os.PathLike[str], weights: Literal["final", "best"] = "final") -> nn.Module:
    """A run's trained model, on the CPU and in evaluation mode. This imports the code that its config names."""
    from runner.records.remote.fetching import stored_run
    from runner.records.weights import weights_file
    from runner.trained.isolation import turn

    stored = stored_run(os.fspath(folder), os.fspath(folder))
    path = weights_file(stored, weights, ("final", "best"), option="weights=")

    # Only now, so that a wrong folder is refused without waiting for torch.
    from runner.trained.rebuild import trained_model

    with turn:
        return trained_model(stored, path)
