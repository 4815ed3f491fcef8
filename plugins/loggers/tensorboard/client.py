"""Inside a training process: torch's SummaryWriter, whose events go to the logger rather than into a file."""

import copy
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from runner.contracts import LoggerLink
from runner.internals.tensorboard import RedirectedWriter

from .logger import FOLDER, USERS, text_tensors


class TensorBoardClient:
    """TensorBoardLogger's methods, and three more that take the same arguments as WandbLogger's."""

    def __init__(self, link: LoggerLink) -> None:
        self._link, self.experiment = link, Writer(link)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            add = self.experiment.add_scalars if isinstance(value, Mapping) else self.experiment.add_scalar
            add(name, value, self._at(step))

    def log_image(self, key: str, images: Sequence[Any], step: int | None = None, **_: Any) -> None:
        for number, image in enumerate(images):
            tag = f"{key}/{number}" if len(images) > 1 else key
            if hasattr(image, "savefig"):
                self.experiment.add_figure(tag, image, self._at(step), close=False)
                continue
            layout = "CHW" if hasattr(image, "detach") else "HWC"  # As wandb reads tensors and arrays.
            pixels = np.asarray(image.convert("RGB")) if hasattr(image, "convert") else image
            self.experiment.add_image(tag, pixels, self._at(step), dataformats=layout if pixels.ndim > 2 else "HW")

    def log_table(
        self, key: str, columns: Any = None, data: Any = None, dataframe: Any = None, step: int | None = None
    ) -> None:
        if dataframe is not None:
            columns, data = dataframe.columns, dataframe.to_numpy()
        header = [""] * len(data[0]) if columns is None else list(columns)
        rows = [header, ["---"] * len(header), *data]
        lines = (" | ".join(str(cell).replace("|", r"\|").replace("\n", " ") for cell in row) for row in rows)
        self.experiment.add_text(key, "\n".join(f"| {line} |" for line in lines), self._at(step))

    log_text = log_table

    def _at(self, step: int | None) -> int:
        return self._link.step if step is None else step


class Writer(RedirectedWriter):
    """`self.logger.experiment`. The events of a `curve` go to a subfolder of that name."""

    def __init__(self, link: LoggerLink, curve: str = "") -> None:
        self._link, self._curve = link, curve
        super().__init__(USERS, self._send, self._folder)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Write each curve to its own subfolder under one tag, so that they share a chart."""
        for tag, value in tag_scalar_dict.items():
            Writer(self._link, f"{main_tag}_{tag}").add_scalar(main_tag, value, global_step, walltime)

    def add_graph(self, model: Any, *arguments: Any, **named: Any) -> None:
        """Trace a copy of the model, since tracing runs it and the other replicas do not."""
        twin = copy.deepcopy(model)
        with suppress(AttributeError, RuntimeError):  # Tracing reads every property of a LightningModule.
            twin.trainer = model.trainer
        super().add_graph(twin, *arguments, **named)

    def _folder(self) -> str:
        if self._link.folder is None:
            raise RuntimeError("a parameter server's worker has no run folder. Make the call in a hook.")
        return str(self._link.folder / FOLDER / USERS)

    def _send(self, event: Any) -> None:
        """Send an event, with its texts as plain strings, so that secrets in them are concealed as in any message."""
        texts = [[text.decode(errors="replace") for text in tensor.string_val] for tensor in text_tensors(event)]
        for tensor in text_tensors(event):
            del tensor.string_val[:]
        self._link.send([self._curve, b64encode(event.SerializeToString()).decode(), texts])
