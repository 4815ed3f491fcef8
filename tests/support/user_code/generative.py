"""Plain models whose rows have no label or are mappings, and which return several outputs or their own loss."""

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

POINTS = torch.randn(32, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
LABELS = (POINTS[:, 0] > 0).long()
PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 4, 3) * 7


def rows(form):
    forms = {
        "tensor": list(POINTS),
        "single": TensorDataset(POINTS),
        "pair": TensorDataset(POINTS, LABELS),
        "mapping": [
            {"label": label, "scale": x[1:2], "x": x, "id": str(label)} for x, label in zip(POINTS, LABELS, strict=True)
        ],
    }
    return dict.fromkeys(("train", "val"), forms[form])


class Coder(nn.Module):
    def __init__(self, returns="tensor"):
        super().__init__()
        self.encoder, self.decoder, self.returns = nn.Linear(4, 2), nn.Linear(2, 4), returns

    def forward(self, x):
        code = self.encoder(x)
        if self.returns == "noise":
            return self.decoder(self.encoder(x + (noise := torch.randn_like(x)))), noise
        output = self.decoder(code)
        loss = {"loss": coder_loss((output, code), x), "spread": code.std()}
        return {"tensor": output, "tuple": (output, code), "code": (code, output), "loss": loss}[self.returns]


def coder_loss(output, x):
    """No sum over rows."""
    return F.mse_loss(output[0], x) + output[1].mean(0).square().sum()


def noise_loss(output, _):
    return F.mse_loss(*output)


def code_loss(output, label):
    return F.cross_entropy(output[0], label) + output[1].square().mean()


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x, scale):
        return self.layer(x * scale)


class Sampling(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("val/size", module.model.decoder.weight.norm())
        trainer.logger.log_image("../samples", [PIXELS, torch.tensor(PIXELS).permute(2, 0, 1) / 255])
        trainer.logger.experiment.add_image("grey", torch.tensor([[-1.0, 1.0]]), dataformats="HW")

    def on_fit_end(self, trainer, module):
        with open("ends.txt", "a") as file:
            file.write("end\n" * trainer.is_global_zero)


class Jitter:
    """With a generator of its own, and torch's."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, image):
        return image.rotate(self.generator.uniform(-30, 30) + torch.rand(()).item())


def mirror(image, as_tensor=False):
    pixels = np.array(image)[:, ::-1]
    return torch.tensor(pixels / 255) if as_tensor else pixels


class Normalize:
    pass
