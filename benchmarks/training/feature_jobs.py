"""Random files of each format, and the same jobs done with pandas and stock Lightning."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from runner.config.build import build
from runner.contracts import Config

BATCH, CONTEXT, FEATURES, SHARDS = 256, 64, 16, 8
Rows = tuple[Tensor, Tensor]


def write_table(folder: Path, suffix: str, rows: int) -> Path:
    """Numbers, a category and the target y. Without a suffix, a folder of Parquet files."""
    random, path = np.random.default_rng(0), folder / f"table{suffix}"
    frame = pd.DataFrame(random.normal(size=(rows, FEATURES)).round(4)).add_prefix("x")
    frame["colour"], frame["y"] = random.choice(["red", "green", "blue"], rows), random.choice(["no", "yes"], rows)
    if suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif suffix:
        {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}[suffix](path, index=False)
    else:
        path.mkdir()
        for number in range(SHARDS):
            frame[number::SHARDS].to_parquet(path / f"part-{number}.parquet", index=False)
    return path


def read_table(path: Path) -> Rows:
    readers = {".csv": pd.read_csv, ".jsonl": lambda path: pd.read_json(path, lines=True), ".xlsx": pd.read_excel}
    frame = readers.get(path.suffix, pd.read_parquet)(path)
    targets, inputs = pd.factorize(frame.pop("y"))[0], pd.get_dummies(frame, dtype=float)
    return torch.tensor(((inputs - inputs.mean()) / inputs.std()).to_numpy("float32")), torch.tensor(targets)


def write_images(folder: Path, rows: int) -> Path:
    random = np.random.default_rng(0)
    for number in range(rows):
        (place := folder / "images" / str(number % 4)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(place / f"{number}.png")
    return folder / "images"


def read_images(path: Path) -> Rows:
    files = sorted(path.glob("*/*.png"), key=lambda file: file.name)
    pixels = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 255
    return pixels, torch.tensor([int(file.parent.name) for file in files])


def _words(random: np.random.Generator, characters: int) -> str:
    return "".join(random.choice(list("abcdefghijklmnopqrstuvwxyz    "), characters))


def write_text(folder: Path, characters: int) -> Path:
    (path := folder / "text.txt").write_text(_words(np.random.default_rng(0), characters))
    return path


def read_text(path: Path) -> Rows:
    tokens = torch.tensor(np.unique(np.frombuffer(path.read_bytes(), np.uint8), return_inverse=True)[1])
    rows = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    return rows[:, :-1], rows[:, 1:]


def write_chats(folder: Path, rows: int) -> Path:
    random = np.random.default_rng(0)
    lines = (json.dumps({"prompt": _words(random, 30), "completion": _words(random, 20)}) for _ in range(rows))
    (path := folder / "chats.jsonl").write_text("\n".join(lines))
    return path


def tensors(rows: int, classes: int) -> Rows:
    """With no classes, the targets are numbers."""
    random = torch.Generator().manual_seed(0)
    targets = torch.arange(rows) % classes if classes else torch.randn(rows, 1, generator=random)
    return torch.randn(rows, FEATURES, generator=random), targets


def _split(inputs: Tensor, targets: Tensor) -> dict[str, TensorDataset]:
    ends = [len(inputs) * 7 // 10, len(inputs) * 8 // 10]
    parts = zip(("train", "val", "test"), inputs.tensor_split(ends), targets.tensor_split(ends), strict=True)
    return {name: TensorDataset(*columns) for name, *columns in parts}


def splits(rows: int, classes: int) -> dict[str, TensorDataset]:
    return _split(*tensors(rows, classes))


class Module(pl.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Rows) -> Tensor:
        output, target = self.model(batch[0]), batch[1]
        is_number = target.is_floating_point()
        loss = F.mse_loss(output, target) if is_number else F.cross_entropy(output.flatten(0, -2), target.flatten())
        self.log("loss", loss)
        return loss

    validation_step = test_step = training_step

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.1)


def stock_fit(read: Callable[[], Rows], model: Config) -> None:
    """One epoch, a validation and a test, which give the loss alone. Nothing is saved."""
    torch.set_num_threads(1)
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    inputs, targets = read()
    outputs = 1 if targets.is_floating_point() else int(targets.max()) + 1
    module = Module(build("model", model, input_shape=tuple(inputs.shape[1:]), num_outputs=outputs))
    train, val, test = (DataLoader(rows, BATCH, name == "train") for name, rows in _split(inputs, targets).items())
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, plugins=[LightningEnvironment()], **off)
    trainer.fit(module, train, val)
    trainer.test(module, test, verbose=False)
