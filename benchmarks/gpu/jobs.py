"""The jobs of the GPU benchmark, as our overrides. The peers are built from the same ones."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

PARTS = 5
"""The timed steps fall into this many equal parts, whose range shows how steady they were."""
SGD = ("optimizer=sgd", "optimizer.lr=0.01", "optimizer.momentum=0.9")
ADAMW = ("optimizer=adamw", "optimizer.lr=0.0003", "trainer.gradient_clip_val=1")
BF16 = "trainer.precision=bf16-mixed"


@dataclass(frozen=True, kw_only=True)
class Job:
    title: str
    settings: tuple[str, ...]
    batch: int
    train_batches: int
    warm_up_steps: int
    timed_steps: int
    log_every: int = 10
    """Steps are timed between logged ones, so this divides the warm-up and each part of the timed steps."""
    sizes: dict[str, Any] = field(default_factory=dict)
    """The model's arguments."""
    watches_memory: bool = False
    """Only where it is wanted, since the watching thread could disturb a very short step."""

    def overrides(self, folder: Path) -> list[str]:
        # No checkpoint, as for the peers, until the one that every run ends with.
        return [*self.settings, f"batch.size={self.batch}", "trainer.checkpoint_every_n_steps=1000000"]


@dataclass(frozen=True, kw_only=True)
class TensorJob(Job):
    model: str
    shape: tuple[int, ...]
    classes: int
    val_batches: int

    def overrides(self, folder: Path) -> list[str]:
        return [
            *super().overrides(folder),
            f"model._target_=benchmarks.peers.models.{self.model}",
            *(f"+model.{name}={value}" for name, value in {"classes": self.classes, **self.sizes}.items()),
            "data._target_=benchmarks.peers.random_data.splits",
            f"+data.shape=[{','.join(map(str, self.shape))}]",
            f"+data.classes={self.classes}",
            f"+data.train_rows={self.batch * self.train_batches}",
        ]


@dataclass(frozen=True, kw_only=True)
class TextJob(Job):
    longest: int

    def files(self, folder: Path) -> dict[str, Any]:
        """The arguments of `write_text_job`."""
        places = {"model": str(folder / "distilbert"), "table": str(folder / "texts.csv")}
        return {**places, "rows": self.batch * self.train_batches, "longest": self.longest, "sizes": self.sizes}

    def overrides(self, folder: Path) -> list[str]:
        files = self.files(folder)
        model = ["model=huggingface", f"model.name='{files['model']}'"]
        data = ["data=table", f"data.path='{files['table']}'", "data.target=label", "data.text=[text]"]
        return [*super().overrides(folder), *model, *data, "data.val_size=0", "data.test_size=0"]


JOBS: dict[str, Job] = {
    "mnist_cnn": TensorJob(
        title="MNIST CNN",
        model="cnn",
        shape=(1, 28, 28),
        classes=10,
        settings=SGD,
        batch=192,
        train_batches=300,
        val_batches=300,
        warm_up_steps=200,
        timed_steps=1500,
    ),
    "resnet18": TensorJob(
        title="ResNet-18",
        model="resnet",
        sizes={"depth": 18, "small_images": True},
        shape=(3, 32, 32),
        classes=10,
        settings=(*SGD, BF16),
        batch=256,
        train_batches=200,
        val_batches=100,
        warm_up_steps=50,
        timed_steps=250,
    ),
    "resnet50": TensorJob(
        title="ResNet-50",
        model="resnet",
        sizes={"depth": 50, "small_images": False},
        shape=(3, 224, 224),
        classes=1000,
        settings=(*SGD, BF16),
        batch=256,
        train_batches=10,
        val_batches=15,
        warm_up_steps=20,
        timed_steps=50,
    ),
    "char_gpt": TensorJob(
        title="Character GPT",
        model="GPT",
        sizes={"context": 256, "layers": 6, "heads": 6, "width": 384, "dropout": 0.2},
        shape=(256,),
        classes=65,
        settings=(*ADAMW, BF16, "task=language_model"),
        batch=64,
        train_batches=100,
        val_batches=100,
        warm_up_steps=50,
        timed_steps=200,
    ),
    "gpt2": TensorJob(
        title="GPT-2",
        model="GPT",
        sizes={"context": 1024, "layers": 12, "heads": 12, "width": 768, "dropout": 0.0},
        shape=(1024,),
        classes=50304,
        watches_memory=True,
        settings=(*ADAMW, BF16, "task=language_model"),
        batch=32,
        train_batches=100,
        val_batches=15,
        warm_up_steps=20,
        timed_steps=50,
    ),
    "huggingface": TextJob(
        title="DistilBERT on padded text",
        longest=128,
        settings=(*ADAMW, BF16),
        batch=32,
        train_batches=500,
        warm_up_steps=200,  # New shapes keep coming for the first hundred steps or so.
        timed_steps=250,
    ),
}

_TINY_GPT = {"context": 8, "layers": 1, "heads": 2, "width": 16}
_TINY: dict[str, dict[str, Any]] = {
    "resnet18": {"sizes": {"width": 2}, "shape": (3, 16, 16)},
    "resnet50": {"sizes": {"width": 2}, "shape": (3, 32, 32)},
    "char_gpt": {"sizes": _TINY_GPT, "shape": (8,)},
    "gpt2": {"sizes": _TINY_GPT, "shape": (8,), "classes": 64},
    "huggingface": {"sizes": {"vocab_size": 100, "n_layers": 1, "n_heads": 2, "dim": 16, "hidden_dim": 16}},
}


def tiny(name: str) -> Job:
    """The same layers and settings, in a size that a CPU trains in seconds."""
    job, changes = JOBS[name], _TINY.get(name, {})
    job = replace(job, **{**changes, "sizes": job.sizes | changes.get("sizes", {})})
    job = replace(job, batch=16, train_batches=4, warm_up_steps=4, timed_steps=2 * PARTS, log_every=2)
    return replace(job, val_batches=40) if isinstance(job, TensorJob) else job


def short(name: str) -> Job:
    """The full job for about a fifth of its steps, or for as few as can be timed."""
    job = JOBS[name]
    unit = PARTS * job.log_every
    return replace(
        job, warm_up_steps=min(job.warm_up_steps, 50), timed_steps=max(1, job.timed_steps // unit // 5) * unit
    )
