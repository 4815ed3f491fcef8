"""Private names of torch's SummaryWriter. Import this only where tensorboard is installed."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch.utils.tensorboard import FileWriter, SummaryWriter


class RedirectedWriter(SummaryWriter):
    """A SummaryWriter that passes each event to `on_event`, and opens no event file."""

    def __init__(self, name: str, on_event: Callable[[Any], None], folder: Callable[[], str]) -> None:
        """`folder` is called by add_embedding and add_hparams, which write files of their own."""
        self.on_event, self.folder = on_event, folder
        super().__init__(name)

    def _get_file_writer(self) -> FileWriter:
        writer = object.__new__(FileWriter)  # Its constructor would create an event file.
        vars(writer).update(event_writer=SimpleNamespace(add_event=self.on_event, get_logdir=self.folder))
        return writer
