"""What a Hugging Face image classifier has in place of a tokenizer, and where its adapter goes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from runner.errors import InputError, first_line
from runner.internals.torch import BatchNorm

from .inputs import Shape
from .loading import load

TRIED_SIDE = 256


def image_processor(name: str, revision: str | None) -> "ImageProcessor | None":
    """The model's image processor, or None for a model that reads text."""
    config = load("AutoConfig", name, revision)
    from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    kind = type(config)
    if kind not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING or kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return None
    # Pillow's, so that the bits do not depend on whether torchvision is installed.
    return ImageProcessor(load("AutoImageProcessor", name, revision, backend="pil"), getattr(config, "num_channels", 3))


class ImageProcessor:
    """The model's own preprocessing. `shape` is that of what it returns."""

    def __init__(self, processor: Any, channels: int) -> None:
        self._processor, self._mode = processor, "L" if channels == 1 else "RGB"
        self.shape = self._tried_shape()
        settings = json.loads(processor.to_json_string())
        self.settings = {key: value for key, value in settings.items() if not key.endswith(("_type", "_class"))}
        """As they were saved."""

    def __call__(self, image: Image.Image) -> np.ndarray:
        pixels = np.atleast_3d(np.array(image.convert(self._mode)))
        processed = self._processor(pixels, input_data_format="channels_last", return_tensors="np")
        return processed["pixel_values"][0].astype(np.float32)

    def resize(self, size: int | Sequence[int] | None) -> None:
        """Change the output size. Any crop keeps its share of the image."""
        sides = [size, size] if isinstance(size, int) else list(size or self.shape[1:])
        if sides == self.shape[1:]:
            return
        for lengths in filter(None, (self._processor.size, getattr(self._processor, "crop_size", None))):
            for key, length in dict(lengths).items():
                axis = int(key == "width")
                lengths[key] = round(length * sides[axis] / self.shape[1 + axis])
        self.shape = self._tried_shape()
        if sides != self.shape[1:]:
            raise InputError(f"The model's preprocessing cannot make images of {sides}. Leave data.size unset.")

    def save_pretrained(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)

    def _tried_shape(self) -> list[int]:
        return list(self(Image.new(self._mode, (TRIED_SIDE, TRIED_SIDE))).shape)


@torch.no_grad()
def check_input(network: nn.Module, name: str, shape: Shape) -> None:
    try:
        network(pixel_values=torch.zeros(1, *shape or ()))
    except (ValueError, RuntimeError, IndexError) as error:
        raise InputError(
            f"model.name={name} classifies images, and cannot read rows of the shape {shape}: {first_line(error)}\n"
            "Set data=image_folder, and leave data.size unset."
        ) from error


def adapted_layers(network: Any) -> list[str]:
    """The default LoRA targets, which peft lacks for most image models: linear layers, or else convolutions."""
    layers = dict(network.base_model.named_modules(prefix=network.base_model_prefix))
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    return linear or [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1]


def whole_layers(network: Any) -> set[str]:
    """The layers that LoRA trains in full: the head, and BatchNorm, whose statistics change in training."""
    heads = {name for name, part in network.named_children() if part is not network.base_model and [*part.parameters()]}
    return heads | {
        name
        for name, layer in network.named_modules()
        if isinstance(layer, BatchNorm) and name.split(".")[0] not in heads
    }
