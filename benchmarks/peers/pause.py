"""Steps that take time and no processor, as on a GPU."""

import time

from pytorch_lightning import Callback


class Pause(Callback):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def on_train_batch_end(self, *_: object) -> None:
        time.sleep(self.seconds)
