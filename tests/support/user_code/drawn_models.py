"""Small models that are put together from unusual parameters, with any of torch's optimizers and schedulers."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as schedulers

STEPS = 6
FEATURES = (
    *("tied", "viewed", "overlapping", "frozen", "unused", "rare", "sparse", "complex"),
    *("transposed", "strided", "channels_last", "buffers", "scalar", "empty"),
)


def _pair(optimizer):
    return [schedulers.ConstantLR(optimizer, 0.5, 2), schedulers.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "LambdaLR": lambda one: [lambda step: 1 / (1 + step)],
    "MultiplicativeLR": lambda one: [lambda step: 0.9],
    "StepLR": lambda one: [2],
    "MultiStepLR": lambda one: [[1, 4]],
    "ConstantLR": lambda one: [0.5, 3],
    "LinearLR": lambda one: [0.25],
    "ExponentialLR": lambda one: [0.8],
    "SequentialLR": lambda one: [_pair(one), [3]],
    "ChainedScheduler": lambda one: [],
    "PolynomialLR": lambda one: [8],
    "CosineAnnealingLR": lambda one: [5],
    "CosineAnnealingWarmRestarts": lambda one: [2],
    "ReduceLROnPlateau": lambda one: ["max", 0.5, 0],
    "CyclicLR": lambda one: [0.01, 0.05, 2],
    "OneCycleLR": lambda one: [0.05, STEPS + 1],
}


def _weight(*shape, dtype=torch.float64):
    return nn.Parameter(torch.randn(shape, dtype=dtype) / 2)


class Drawn(pl.LightningModule):
    def __init__(self, features, optimizer, form, scheduler):
        super().__init__()
        self.features, self.choices = list(features), (optimizer, form, scheduler)
        self.first, self.output = nn.Linear(4, 4).double(), nn.Linear(4, 3).double()
        flat = torch.randn(32, dtype=torch.float64)
        parts = {
            "tied": lambda: self.first.weight,
            "viewed": lambda: nn.ParameterList([flat[:16].view(2, 8), flat[16:].view(8, 2)]),
            "overlapping": lambda: nn.Parameter(self.first.weight.detach().t()),
            "frozen": lambda: _weight(4, 4).requires_grad_(False),
            "unused": lambda: _weight(4, 4),
            "rare": lambda: _weight(4, 4),
            "sparse": lambda: nn.Embedding(40, 4, sparse=True).double(),
            "complex": lambda: _weight(4, 4, dtype=torch.complex128),
            "transposed": lambda: nn.Parameter(_weight(4, 4).detach().t()),
            "strided": lambda: nn.Parameter(_weight(4, 8).detach()[:, ::2]),
            "channels_last": lambda: nn.Conv2d(2, 4, 2).double().to(memory_format=torch.channels_last),
            "scalar": lambda: _weight(),
            "empty": lambda: _weight(0, 4),
        }
        for name in (name for name in features if name in parts):
            setattr(self, f"{name}_part", parts[name]())
        if "buffers" in features:
            self.register_buffer("average", torch.zeros(4, dtype=torch.float64))
            self.register_buffer("calls", torch.tensor(0))

    def forward(self, inputs):
        hidden = self.first(inputs)
        for name in self.features:
            hidden = torch.tanh(hidden + self._term(name, getattr(self, f"{name}_part", None), inputs, hidden))
        return self.output(hidden)

    def _term(self, name, part, inputs, hidden):
        match name:
            case "unused":
                return 0
            case "viewed":
                return hidden @ (part[0].view(4, 4) + part[1].view(4, 4))
            case "rare":  # Only some slices, and only some steps, use it.
                chosen = inputs[:, :1] > 1.8
                return chosen * (hidden @ part) if chosen.any() else 0
            case "sparse":  # Some rows are used and get a gradient of zero.
                return part((inputs[:, 0] * 8).long() % 40) * (inputs[:, 1:2] > 0)
            case "complex":
                return (torch.complex(hidden, inputs) @ part).real
            case "channels_last":
                return part(torch.cat([hidden, inputs], 1).view(-1, 2, 2, 2)).flatten(1)
            case "buffers":
                term = self.average * self.calls
                self.average = 0.9 * self.average + 0.1 * inputs.mean(0)
                self.calls += 1
                return term
            case "scalar":
                return hidden * part
            case "empty":
                return part.sum(0)
        return hidden @ part

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("steps_done", float(self.global_step // 2))
        return loss

    def optimizer_and_scheduler(self):
        name, form, scheduler = self.choices
        weights = list(self.parameters())
        if name == "SparseAdam":
            weights = list(self.sparse_part.parameters())
        if name == "Muon":
            weights = [weight for weight in weights if weight.ndim == 2]
        settings = {"SGD": {"momentum": 0.9}, "AdamW": {"weight_decay": 0.1}, "LBFGS": {"max_iter": 3}}.get(name, {})
        optimizer = getattr(torch.optim, name)(weights, lr=0.05, **settings, **({form: True} if form else {}))
        if scheduler == "ChainedScheduler":
            return optimizer, schedulers.ChainedScheduler(_pair(optimizer))
        more = {"cycle_momentum": name in ("SGD", "Adam")} if "Cycl" in scheduler else {}
        return optimizer, getattr(schedulers, scheduler)(optimizer, *SCHEDULERS[scheduler](optimizer), **more)

    def configure_optimizers(self):
        optimizer, scheduler = self.optimizer_and_scheduler()
        schedule = {"scheduler": scheduler, "interval": "step", "monitor": "steps_done"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}
