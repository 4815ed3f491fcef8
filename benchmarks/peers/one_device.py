"""The GPU benchmark's peers: stock Lightning for training, and a bare loop for evaluation.

Each line of standard input asks for one turn, which runs in a fork. So the imports are paid for once, and yet a turn
starts as fresh as one of our runs, and leaves the GPU empty, even if it fails.
"""

import csv
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.throughput import get_available_flops
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.peers.models import GPT
from benchmarks.peers.random_data import TEXT_CLASSES, write_text_job
from benchmarks.peers.workloads import loss_of
from runner.config.build import build
from runner.contracts import Config

TURN_SECONDS = 400
MAX_THREADS = 4


class TensorJob:
    """A model and its rows, from the same resolved config that our own run gets."""

    def __init__(self, config: Config) -> None:
        self.config, trainer = config, config["trainer"]
        on_gpu = trainer["accelerator"] != "cpu" and torch.cuda.is_available()
        self.device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        # Enough to fetch a large batch quickly. Idle ones spin, and on every core they would hold up the launches.
        torch.set_num_threads(max(1, min(MAX_THREADS, torch.get_num_threads() // 2)))
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision(trainer.get("matmul_precision") or "highest")
        self.splits = self.read_rows()
        torch.manual_seed(config["seed"])
        self.model = self.build_model()
        if trainer.get("channels_last"):
            self.model.to(memory_format=torch.channels_last)

    def read_rows(self) -> dict[str, TensorDataset]:
        return build("data", self.config["data"])

    def build_model(self) -> nn.Module:
        return build("model", self.config["model"])

    def logits(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)

    def loss(self, *batch: Tensor) -> Tensor:
        return loss_of(self.logits(*batch[:-1]), batch[-1])

    def fetch(self, columns: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        """One index operation for each column, straight into pinned memory."""
        pinned = self.device.type == "cuda"
        batch = [torch.empty(len(rows), *one.shape[1:], dtype=one.dtype, pin_memory=pinned) for one in columns]
        return [torch.index_select(one, 0, rows, out=out) for one, out in zip(columns, batch, strict=True)]

    def training_batches(self) -> Iterator[list[Tensor]]:
        data, settings = self.splits["train"], self.config["batch"]
        while True:
            order = torch.randperm(len(data)) if settings["shuffle"] else torch.arange(len(data))
            for rows in order.split(settings["size"]):
                yield self.fetch(data.tensors, rows)


class TextJob(TensorJob):
    """As users of transformers do it: the texts are tokenized beforehand, and a batch is padded to its longest."""

    def read_rows(self) -> dict[str, TensorDataset]:
        from transformers import AutoTokenizer

        with open(self.config["data"]["path"], newline="") as file:
            rows = list(csv.DictReader(file))
        tokenizer = AutoTokenizer.from_pretrained(self.config["model"]["name"])
        tokens = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        labels = torch.tensor([int(row["label"]) for row in rows])
        return {"train": TensorDataset(tokens["input_ids"], tokens["attention_mask"], labels)}

    def build_model(self) -> nn.Module:
        from transformers import AutoModelForSequenceClassification

        name = self.config["model"]["name"]
        return AutoModelForSequenceClassification.from_pretrained(name, num_labels=TEXT_CLASSES).train()

    def logits(self, *inputs: Tensor) -> Tensor:
        return self.model(input_ids=inputs[0], attention_mask=inputs[1]).logits

    def fetch(self, columns: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        tokens, mask, labels = columns
        longest = int(mask[rows].sum(1).max())
        return super().fetch([tokens[:, :longest], mask[:, :longest], labels], rows)


class Module(pl.LightningModule):
    def __init__(self, job: TensorJob) -> None:
        super().__init__()
        self.model, self.config = job.model, job.config
        # With the loss inside, as when a whole LightningModule is compiled.
        self.loss = torch.compile(job.loss) if self.config["trainer"]["compile"] else job.loss
        self.records: list[dict[str, float]] = []

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = self.loss(*batch)
        self.log("train/loss", loss)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # The Trainer's gradient_clip_val does the same, but refuses a fused optimizer under mixed precision.
        if largest := self.config["trainer"]["gradient_clip_val"]:
            nn.utils.clip_grad_norm_(self.parameters(), largest)

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        # Only on the steps whose loss the logger reads, so the clock adds no wait for the GPU.
        if self.global_step % self.trainer.log_every_n_steps == 0:
            loss = outputs["loss"].item()
            self.records.append({"step": self.global_step, "train/loss": loss, "seconds": time.perf_counter()})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings = dict(self.config["optimizer"])
        # Given fused=False, torch would also turn off its default, the foreach kernels.
        settings["fused"] = True if settings.get("fused") else None
        return build("optimizer", settings, params=self.parameters())


def train(config: Config) -> dict[str, Any]:
    """The records have the keys of our metrics.jsonl."""
    job = TextJob(config) if config["model"]["_target_"].endswith(".HuggingFace") else TensorJob(config)
    module, settings = Module(job), config["trainer"]
    pl.Trainer(
        accelerator=job.device.type,
        devices=1,
        plugins=[LightningEnvironment()],  # Looking for a cluster starts MPI, where that is installed.
        precision=settings["precision"],
        max_steps=settings["max_steps"],
        logger=CSVLogger("."),
        log_every_n_steps=settings["log_every_n_steps"],
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        benchmark=True,
    ).fit(module, job.training_batches())
    flops = job.model.flops_per_token() if isinstance(job.model, GPT) else None
    return {"records": module.records, "flops_per_token": flops}


@torch.no_grad()
def evaluate(config: Config, passes: int) -> dict[str, Any]:
    """The loss and the accuracy, summed on the device and read once in each pass."""
    job = TensorJob(config)
    job.model.to(job.device).eval()
    data, seconds = job.splits["val"], []
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(config["trainer"]["precision"])
    for _ in range(passes):
        began, loss, hits = time.perf_counter(), 0, 0
        with torch.autocast(job.device.type, dtype, enabled=dtype is not None):
            for rows in torch.arange(len(data)).split(config["batch"]["eval_rows"]):
                inputs, target = (part.to(job.device, non_blocking=True) for part in job.fetch(data.tensors, rows))
                logits = job.logits(inputs)
                loss += loss_of(logits, target) * target.numel()
                hits += (logits.argmax(-1) == target).sum()
        count = data.tensors[1].numel()
        scores = {"val/loss": float(loss) / count, "val/accuracy": int(hits) / count}
        seconds.append(time.perf_counter() - began)
    return {"seconds": seconds, **scores}


def describe() -> dict[str, Any]:
    found = {"gpu": None, "peak_flops": None, "torch": torch.__version__, "lightning": pl.__version__}
    if torch.cuda.is_available():
        peak = get_available_flops(torch.device("cuda", 0), torch.bfloat16)
        found |= {"gpu": torch.cuda.get_device_name(0), "peak_flops": peak}
    return found


TURNS = {turn.__name__: turn for turn in (describe, write_text_job, train, evaluate)}


def _take_turn(name: str, arguments: dict[str, Any]) -> None:
    result = TURNS[name](**arguments)
    print("\n" + json.dumps({"result": result}), flush=True)
    os._exit(0)  # The compiler's threads and workers are not waited for.


def main() -> None:
    """This process must stay clear of CUDA and of parallel operations: its forks could use neither afterwards."""
    for line in sys.stdin:
        turn = multiprocessing.get_context("fork").Process(target=_take_turn, args=json.loads(line))
        turn.start()
        turn.join(TURN_SECONDS)
        if turn.is_alive():
            print(f"The turn took more than {TURN_SECONDS} s.")
            turn.kill()
            turn.join()
        print("\n" + json.dumps({"exit_code": turn.exitcode}), flush=True)


if __name__ == "__main__":
    main()
