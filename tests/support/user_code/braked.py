"""A model that a test can slow down, so that a run outlasts what the test does to it."""

import os
import time
from contextlib import suppress
from pathlib import Path

from torch import nn

from runner.engine.device.capture import is_capturing


class Braked(nn.Sequential):
    """A CNN with BatchNorm and dropout. While the folder $BRAKE exists it is slow, and signs in there as $TASK."""

    def __init__(self, input_shape, num_outputs):
        channels, height, width = input_shape
        super().__init__(
            nn.Conv2d(channels, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Flatten(),
            nn.Linear(4 * height * width, num_outputs),
        )

    def forward(self, rows):
        if self.training and "BRAKE" in os.environ and not is_capturing():  # As a probe is.
            with suppress(FileNotFoundError):
                Path(os.environ["BRAKE"], os.environ["TASK"]).touch()
                time.sleep(0.5)
        return super().forward(rows)
