"""The target of `self.logger` calls when no logger is configured. It saves their images in the run folder."""

import io
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image


class ImageClient:
    """Implements the image methods of Lightning's WandbLogger and of torch's SummaryWriter."""

    def __init__(self, send: Callable[[Any], None], drop: Callable[[Sequence[str]], None]) -> None:
        self._send, self._drop, self.experiment = send, drop, self

    def log_image(self, key: str, images: Any, *_: Any, **__: Any) -> None:
        for image in images:
            file = io.BytesIO()
            image.savefig(file, format="png") if hasattr(image, "savefig") else _picture(image).save(file, "PNG")
            self._send([str(key), b64encode(file.getvalue()).decode()])

    def add_image(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "CHW"
    ) -> None:
        pixels, axes = _tensor(img_tensor), dataformats.upper()
        for axis in "CN":
            if axis not in axes:
                pixels, axes = pixels[None], axis + axes
        self.log_image(tag, pixels.permute([axes.index(axis) for axis in "NCHW"]))

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "NCHW"
    ) -> None:
        self.add_image(tag, img_tensor, dataformats=dataformats)

    def add_figure(self, tag: str, figure: Any, *_: Any, **__: Any) -> None:
        self.log_image(tag, figure if isinstance(figure, list) else [figure])

    def log(self, data: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self._log_images_among(data, ("experiment", "log"))

    def log_metrics(self, metrics: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self._log_images_among(metrics, ("log_metrics",))

    def _log_images_among(self, values: Mapping[str, Any], path: Sequence[str]) -> None:
        for key, value in values.items():
            items = value if isinstance(value, list) else [value]
            if all(isinstance(getattr(one, "image", one), Image.Image) or hasattr(one, "savefig") for one in items):
                self.log_image(key, items)
            else:
                self._drop(path)


def _tensor(values: Any) -> torch.Tensor:
    return values.detach().cpu() if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))


def _picture(image: Any) -> Image.Image:
    """Convert to an image as wandb does: tensors are channels first, arrays channels last, and batches are tiled."""
    image = getattr(image, "image", image)  # That of a wandb.Image.
    if isinstance(image, str | Path):
        with Image.open(image) as opened:
            return opened.convert("RGBA")
    if isinstance(image, Image.Image):
        return image.convert("RGB") if image.mode == "CMYK" else image
    pixels = _tensor(image)
    if isinstance(image, torch.Tensor) and pixels.ndim > 2:
        pixels = pixels.movedim(-3, -1)
    if pixels.ndim == 4:
        pixels = torch.cat(list(pixels), dim=1)
    if pixels.dtype != torch.uint8:
        pixels = pixels.double().nan_to_num(0, 0, 0)
        low, high = float(pixels.min()), float(pixels.max())
        if low < 0 or high > 1:  # Samples often stray beyond -1 and 1, and clipping them would hide that.
            low, high = min(low, -1 if low < 0 else 0), max(high, 1)
            pixels = (pixels - low) / (high - low)
        pixels = (pixels * 255).round().to(torch.uint8)
    return Image.fromarray((pixels.squeeze(2) if pixels.ndim == 3 else pixels).numpy())
