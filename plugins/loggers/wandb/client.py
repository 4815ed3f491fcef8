"""Inside a training process: the methods of Lightning's WandbLogger, and of the wandb run that is its `experiment`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from runner.contracts import LoggerLink

from . import values
from .watching import Watcher


class WandbClient:
    def __init__(self, link: LoggerLink) -> None:
        self.experiment = Run(link)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.log(metrics, step)

    def log_table(
        self, key: str, columns: Any = None, data: Any = None, dataframe: Any = None, step: int | None = None
    ) -> None:
        import wandb

        self.log_metrics({key: wandb.Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table

    def log_image(self, key: str, images: Sequence[Any], step: int | None = None, **each: Any) -> None:
        self.log_metrics({key: _media("Image", images, each)}, step)

    def log_audio(self, key: str, audios: Sequence[Any], step: int | None = None, **each: Any) -> None:
        self.log_metrics({key: _media("Audio", audios, each)}, step)

    def log_video(self, key: str, videos: Sequence[Any], step: int | None = None, **each: Any) -> None:
        self.log_metrics({key: _media("Video", videos, each)}, step)

    def watch(self, model: Any, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True) -> None:
        self.experiment.watch(model, log=log, log_freq=log_freq)


class Run:
    def __init__(self, link: LoggerLink) -> None:
        self._link = link
        self.config, self.summary = Settings(self, "config"), Settings(self, "summary")
        watcher = Watcher(link, self.log)
        self.watch, self.unwatch = watcher.watch, watcher.unwatch

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        row = {"logged/step" if key == "step" else key: value for key, value in data.items()}
        if step is not None:  # wandb's own step counts rows, of which the run logs others.
            row["trainer/global_step"] = step
        self.send("log", row, commit=commit)

    def define_metric(self, /, *arguments: Any, **named: Any) -> None:
        self.send("define_metric", *arguments, **named)

    def alert(self, /, *arguments: Any, **named: Any) -> None:
        self.send("alert", *arguments, **named)

    def save(self, glob_str: str, base_path: str | None = None, policy: str = "live") -> None:
        """Forward the call with absolute paths, since the supervisor may have another working folder."""
        pattern = os.path.abspath(glob_str)
        beside = os.path.dirname(pattern) if os.path.isabs(glob_str) else "."
        self.send("save", pattern, os.path.abspath(base_path or beside), policy)

    def set_attribute(self, name: str, value: Any) -> None:
        if name not in ("name", "notes", "tags"):
            raise AttributeError(f"a run's {name} cannot be set")
        self.send("__setattr__", name, value)

    def finish(self, *_: Any, **__: Any) -> None:
        """Do nothing: the run ends with the job."""

    def send(self, method: str, /, *arguments: Any, **named: Any) -> None:
        self._link.send([method, values.encode(arguments), values.encode(named)])


class Settings:
    """A run's config or summary, which can only be written."""

    def __init__(self, run: Run, name: str) -> None:
        self._run, self._name = run, name

    def update(self, values: Any, allow_val_change: bool | None = None) -> None:
        # A resumed run sets them again.
        self._run.send(f"{self._name}.update", values, **({"allow_val_change": True} if self._name == "config" else {}))

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    set_attribute = __setitem__


def _media(kind: str, items: Sequence[Any], each: Mapping[str, Sequence[Any]]) -> list[Any]:
    import wandb

    rows = zip(items, *each.values(), strict=True)
    return [getattr(wandb, kind)(item, **dict(zip(each, its, strict=True))) for item, *its in rows]
