"""Calling a config's data `_target_`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule
from pytorch_lightning.core.hooks import DataHooks
from torch.utils.data import DataLoader, IterableDataset, default_collate

from runner.config.batching import Batching, with_defaults
from runner.config.build import build, locate
from runner.config.composition.loader_batch import USUAL
from runner.config.secrets import revealed
from runner.contracts import Config
from runner.engine.assembly.live import Live, deals_rows
from runner.engine.data.splits import kind_of
from runner.engine.data.streams import Reading, Stream
from runner.engine.device.digests import digest
from runner.engine.device.randomness import seed_all
from runner.engine.lightning.datamodule import GivenLoaders, Loaded, Streaming
from runner.engine.lightning.effects.attributes import engine_attributes
from runner.engine.lightning.hooks import names_in, overrides
from runner.engine.lightning.loaders import flattened
from runner.engine.lightning.replacements import replace
from runner.engine.lightning.trainer_proxy import TrainerProxy
from runner.engine.state.snapshot import Snapshot
from runner.errors import InputError


def datasets(
    config: Config, task_is_chosen: bool, unset: Collection[str] = (), live: Live | None = None, **offered: Any
) -> Any:
    """What the target returns, with a LightningDataModule opened into its data sets, and streams given numbers.

    Its loaders' own settings take the place of the `unset` keys of `config["batch"]`.
    """

    def settle(settings: Config) -> None:
        config["batch"] = with_defaults({**config, "batch": config["batch"] | settings})["batch"]

    def follow(loaders: Config) -> None:
        settle({name: value for name, value in {"slices": None, **loaders}.items() if name in unset})

    if live:
        return _scripts_data(live, follow, partial(_stream, config))
    source = source_of(config, task_is_chosen, **offered)
    if has_loaders(source):
        loaded = Loaded(source, follow, partial(_stream, config))
        if loaded.makes_own_batches and any(config["batch"][name] != usual for name, usual in USUAL.items()):
            loaded.warnings.append(
                "batch.size and batch.shuffle have no effect: train_dataloader makes its own batches."
            )
        return loaded
    if config["batch"]["eval_rows"] == "loader":  # A stored run may be evaluated on other data.
        settle({"eval_rows": None})
    if isinstance(source, dict):
        for split, dataset in source.items():
            if isinstance(dataset, IterableDataset):
                source[split] = _stream(config, split, dataset, getattr(dataset, "collate_fn", default_collate), 0)
    return source


def _scripts_data(live: Live, follow: Callable[[Config], None], streaming: Streaming) -> Loaded:
    source = live.module if live.datamodule is None else live.datamodule
    proxy, set_up, key = TrainerProxy(script=live.trainer), source.setup, type(source).__qualname__
    if not deals_rows(names_in([source], ["setup", "train_dataloader", "val_dataloader"])):
        proxy.show_devices(live.devices)

    def follow_all_devices(settings: Config) -> None:
        if "size" not in settings and live.devices > 1:
            raise InputError(
                f"The script's Trainer asks for {live.devices} devices, and its loader makes its own batches, which "
                "cannot be joined.\nAsk for one device, and make those batches as large as all devices' together."
            )
        follow(settings | {name: settings[name] * live.devices for name in settings.keys() & {"size"}})

    def set_up_and_restore(stage: str) -> None:
        set_up(stage)
        if key in (checkpoint := live.read_checkpoint()):  # type: ignore[misc]
            source.load_state_dict(checkpoint[key])

    if live.ckpt_path and source is live.datamodule and overrides(source, "load_state_dict", LightningDataModule):
        replace(source, "setup", set_up_and_restore)
    loaded = Loaded(source, follow_all_devices, streaming, proxy, live.loaders)
    proxy.show_devices(1)
    return loaded


def loader_batch(config: Config, task_is_chosen: bool) -> Config:
    """Build the data alone, to read the batch settings of its training loader."""
    seed_all(config["seed"])
    source = source_of(config, task_is_chosen)
    found: Config = {}
    if has_loaders(source):  # Streams are left unread, since counting their rows takes a whole pass.
        Loaded(source, found.update, lambda *_: None)
    return found


def draw_loader_seeds(source: Any, kinds: Sequence[str], is_first: bool = True) -> None:
    """Draw a seed from the global generator as each DataLoader pass does, so that later draws match Lightning's."""
    for kind in kinds:
        for loader in flattened(source.given.get(kind), kind) if isinstance(source, Loaded) else [None]:
            # Workers that persist from an earlier pass keep their seed.
            keeps_workers = getattr(loader, "persistent_workers", False) and not is_first
            if getattr(loader, "generator", None) is None and not keeps_workers:
                torch.empty((), dtype=torch.int64).random_()


def source_of(config: Config, task_is_chosen: bool, **offered: Any) -> Any:
    # A model that reads images or text in a way of its own offers one of these by a class method.
    offered |= {"image_processor": None, "tokenizer": None}
    for name in ("image_processor", "tokenizer"):
        if offer := getattr(locate("model", config["model"]), f"offer_{name}", None):
            offered[name] = offer(revealed(config["model"], "model"))
            if offered[name] is not None:
                break
    offered["chosen_task"] = config["task"]["_target_"] if task_is_chosen else None
    source = build("model", config["model"]) if _is_the_model(config) else build("data", config["data"], **offered)
    if isinstance(source, Mapping) and any(isinstance(one, DataLoader) for one in source.values()):
        return GivenLoaders(source)
    return source


def has_loaders(source: Any) -> bool:
    # By name, since the class may come from lightning or pytorch_lightning.
    return any(kind.__name__ == DataHooks.__name__ for kind in type(source).__mro__)


def datamodule_of(source: Any) -> LightningDataModule | None:
    inner = getattr(source, "source", None)
    return inner if isinstance(inner, LightningDataModule) else None


def own_module(config: Config, source: Any) -> LightningModule | None:
    """The module that has the loaders, if it is also the one to train. Its steps and hooks may change its data."""
    return (
        source.source if _is_the_model(config) and isinstance(source, Loaded) and not source.has_other_layers else None
    )


def _is_the_model(config: Config) -> bool:
    kind, data, model = locate("model", config["model"]), config["data"], config["model"]
    is_module = isinstance(kind, type) and issubclass(kind, LightningModule)
    return is_module and all(key in model and model[key] == value for key, value in data.items())


def _stream(config: Config, split: str, dataset: Any, collate: Callable[[Any], Any], size: int | None) -> Stream:
    """Wrap an IterableDataset. `size` is its loader's batch size: None if each row is a batch, 0 with no loader."""
    trainer: Mapping[str, Any] = config["trainer"]
    ours = 1 if size is None else Batching.of(config).recipe.size
    limit = trainer.get(f"limit_{kind_of(str(split))}_batches")
    batches = limit if type(limit) is int else None
    if split == "train" and batches is None and trainer["max_steps"] is not None:
        batches = trainer["max_steps"] * trainer["accumulate_grad_batches"] + 1
    eval_rows = size if config["batch"]["eval_rows"] == "loader" else config["batch"]["eval_rows"]
    block = ours if split == "train" or size is None else eval_rows or ours
    most = None if batches is None else batches * (ours if split == "train" else size or ours)
    return Stream(dataset, collate, Reading(config["seed"], block, most, trainer["timeout"]), _restorer)


def _restorer(dataset: Any) -> Callable[[], None]:
    return Snapshot({"stream": dataset}, digest, engine_attributes).restore
