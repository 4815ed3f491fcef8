"""Steps under batch.slicing=networks, against the stock Trainer: python -m benchmarks.training.whole_step"""

import argparse
import sys
import time
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import records, runs, show_heading, show_row, verdict
from runner.plugins.models import ResNet

LATENT = 100
LARGEST_SHARE_ON_TWO = 0.65


class Job(NamedTuple):
    module: str
    size: int
    steps: int
    largest_ratio: float


JOBS = {
    "resnet": Job("Classifier", 256, 7, 1.25),
    "transformer": Job("Classifier", 64, 15, 1.25),
    "convolutional": Job("GAN", 64, 40, 1.4),
    "dense": Job("GAN", 64, 100, 2.5),
}


def stack(*widths: int) -> list[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.LeakyReLU(0.2))][:-1]


class GAN(pl.LightningModule):
    """On random 28 × 28 images, with the layer sizes of Lightning's own example or of a small DCGAN."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.automatic_optimization, self.job = False, JOBS[kind]
        if kind == "dense":
            self.generator = nn.Sequential(*stack(LATENT, 128, 256, 512, 1024, 784), nn.Tanh())
            self.discriminator = nn.Sequential(*stack(784, 512, 256, 1))
            return
        self.generator = nn.Sequential(
            *(nn.Linear(LATENT, 128 * 7 * 7), nn.Unflatten(1, (128, 7, 7)), nn.ReLU()),
            *(nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.ConvTranspose2d(64, 1, 4, 2, 1), nn.Tanh(), nn.Flatten()),
        )
        self.discriminator = nn.Sequential(
            *(nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 64, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(64, 128, 4, 2, 1), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(128 * 7 * 7, 1)),
        )

    def judged(self, images: Tensor, label: float) -> Tensor:
        scores = self.discriminator(images)
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))

    def training_step(self, batch: Any) -> None:
        (real,), (for_generator, for_discriminator) = batch, self.optimizers()
        with self.toggled_optimizer(for_generator):
            fakes = self.generator(torch.randn(len(real), LATENT))
            self.manual_backward(self.judged(fakes, 1))
            for_generator.step()
            for_generator.zero_grad()
        with self.toggled_optimizer(for_discriminator):
            self.manual_backward(self.judged(real, 1) + self.judged(fakes.detach(), 0))
            for_discriminator.step()
            for_discriminator.zero_grad()

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(torch.rand(self.job.size * self.job.steps, 784)), self.job.size)

    def configure_optimizers(self) -> Any:
        return [torch.optim.Adam(part.parameters(), 2e-4) for part in (self.generator, self.discriminator)]


class Classifier(pl.LightningModule):
    """A ResNet-18 on random 16 × 16 images, or an encoder of 4 layers and width 128 on 64 random tokens."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self.job = kind, JOBS[kind]
        if kind == "resnet":
            self.net = ResNet((3, 16, 16), 10, [64, 128, 256, 512], blocks=2)
        else:
            encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 4)
            self.net = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Flatten(), nn.Linear(64 * 128, 10))

    def training_step(self, batch: Any) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def train_dataloader(self) -> DataLoader[Any]:
        rows = self.job.size * self.job.steps
        inputs = torch.rand(rows, 3, 16, 16) if self.kind == "resnet" else torch.randint(1000, (rows, 64))
        return DataLoader(TensorDataset(inputs, torch.randint(10, (rows,))), self.job.size)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 1e-4)


class Clock(pl.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(time.perf_counter())


def step_seconds(times: list[float]) -> float:
    """The median, after the first two steps, in which both sides warm up and ours probes."""
    return median(later - earlier for earlier, later in pairwise(times[1:]))


def stock_seconds(kind: str) -> float:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    clock = Clock()
    pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[clock], **quiet).fit(globals()[JOBS[kind].module](kind))
    return step_seconds(clock.times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    options, is_met = parser.parse_args(), True
    torch.set_num_threads(1)
    show_heading("Job", "Lightning (ms)", "Ours (ms)", "Ratio", "Target", "2 replicas (ms)", "Share of one's time")
    with runs() as train:

        def our_seconds(kind: str, *layout: str) -> float:
            model = [
                f"{group}._target_=benchmarks.training.whole_step.{JOBS[kind].module}" for group in ("model", "data")
            ]
            folder = train(
                *model, f"+model.kind={kind}", "trainer.max_epochs=1", "trainer.log_every_n_steps=1", *layout
            )
            return step_seconds([record["seconds"] for record in records(folder)])

        for kind in options.jobs:
            rounds = [
                (stock_seconds(kind), our_seconds(kind), our_seconds(kind, "strategy=ddp", "trainer.nodes=2"))
                for _ in range(options.rounds)
            ]
            stock, one, two = (f"{1e3 * median(times):.1f}" for times in zip(*rounds, strict=True))
            ratio, share = (median(times[side + 1] / times[side] for times in rounds) for side in (0, 1))
            show_row([kind, stock, one, f"{ratio:.2f}", JOBS[kind].largest_ratio, two, f"{share:.2f}"])
            is_met &= ratio <= JOBS[kind].largest_ratio and (
                JOBS[kind].module == "GAN" or share <= LARGEST_SHARE_ON_TWO
            )
    return verdict(is_met, f"each ratio, and {LARGEST_SHARE_ON_TWO} of the time on 2 replicas for the classifiers")


if __name__ == "__main__":
    sys.exit(main())
