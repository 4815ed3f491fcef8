"""The data splits behind a LightningDataModule's loaders. The engine's plan replaces the loaders themselves."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from pytorch_lightning import LightningModule
from pytorch_lightning.core.hooks import DataHooks
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import IterableDataset, Subset, default_collate

from runner.contracts import Config, Recipe
from runner.engine.data.plans import Sampled
from runner.engine.data.splits import SPLITS, Splits
from runner.engine.device.digests import digest
from runner.engine.device.randomness import host_state, own_randomness, seed_all, set_host_state
from runner.engine.lightning import loaders
from runner.engine.lightning.hooks import TRANSFER_HOOKS, overrides
from runner.engine.lightning.loaders import Collated, Combined, Loader
from runner.engine.lightning.preparing import prepare_once
from runner.engine.lightning.replacements import replace
from runner.engine.lightning.trainer_proxy import TrainerProxy
from runner.engine.state.snapshot import Snapshot
from runner.errors import InputError, suggest

STAGES = {"fit": ("train", "val"), "test": ("test",)}


Streaming = Callable[[str, Any, Callable[[Any], Any], int | None], Any]
"""Makes a split's `Stream` from its data set, its collate function and its loader's batch size."""


class GivenLoaders(DataHooks):
    """Loaders by split, as one would pass them to `Trainer.fit` and `Trainer.test`."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__()
        if unknown := [name for name in given if name not in SPLITS]:
            raise InputError(f"The data has a loader named {unknown[0]}. {suggest(str(unknown[0]), SPLITS)}")
        self._given = given

    def train_dataloader(self) -> Any:
        return self._given.get("train")

    def val_dataloader(self) -> Any:
        return self._given.get("val")

    def test_dataloader(self) -> Any:
        return self._given.get("test")


class Loaded(Splits):
    """The splits of `source`, a LightningDataModule or a LightningModule that has loaders of its own."""

    def __init__(
        self,
        source: Any,
        follow: Callable[[Config], None],
        streaming: Streaming,
        proxy: TrainerProxy | None = None,
        passed: Mapping[str, Any] | None = None,
    ) -> None:
        """`follow` is given the loaders' own values for the keys under `batch`, before any stream is read.

        Loaders that a script has `passed` to `fit` come before the source's own, and nothing is set up for a test.
        """
        self.source, self._follow, self._streaming = source, follow, streaming
        self.was_split_again = self.has_other_layers = self.makes_own_batches = False
        self.sampled: Sampled | None = None
        self.batch_sizes: dict[str, list[int]] = {}
        """For each split whose evaluation follows a sampler."""
        self.given: dict[str, Any] = {}
        """What each of the source's methods returned."""
        self.loaders: dict[str, Loader] = {}
        """By split. Of combined loaders, the first."""
        source.trainer = self.proxy = proxy or TrainerProxy()
        prepare_once(source)
        self.warnings: list[str] = []
        datasets: dict[str, Any] = {}
        first_state = host_state()
        for stage, kinds in STAGES.items() if passed is None else [("fit", STAGES["fit"])]:
            own = [kind for kind in kinds if overrides(source, f"{kind}_dataloader", DataHooks)]
            if own or passed is not None:
                source.setup(stage) if stage == "fit" else self._set_up_for_testing(first_state)
            for kind in kinds:
                given = (passed or {}).get(kind)
                if given is None and kind in own:
                    given = getattr(source, f"{kind}_dataloader")()
                if given is not None:
                    self.given[kind] = given
                    datasets |= self._open(kind, given)
        replace(source, "teardown")  # Its data sets serve until the process ends.
        super().__init__(datasets)

    @property
    def drops_last(self) -> bool:
        return self.loaders["train"].drop_last

    def own_plan(self, recipe: Recipe, seed: int) -> Sampled | None:
        """The plan that follows the training loader's sampler, if it has a custom one."""
        if isinstance(self["train"], Combined):
            self.sampled = self["train"].plan(self.source, recipe, seed)
        elif loaders.has_own_order(loader := self.loaders["train"]):
            self.sampled = loaders.sampled_plan(loader, self.source, recipe, seed)
        return self.sampled

    def follow_hooks(self, module: LightningModule, reach_slices: bool) -> dict[str, Any]:
        """Have each epoch's order drawn after its first hooks, as in Lightning. Returns the state that this adds."""
        if (plan := self.sampled) is None:
            return {}
        samplers = [loaders.sampler_of(one) for one in loaders.flattened(self.given["train"], "train")]
        shared = {id(one) for one in (self.source, self.proxy, *(one.dataset for one in self.loaders.values()))}
        before = (
            None
            if reach_slices
            else Snapshot(
                {"samplers": samplers}, digest, lambda owner: vars(owner) if id(owner) in shared else ("epoch",)
            )
        )
        hook = module.on_train_epoch_start

        def then_draw() -> None:
            hook()
            if before is None:
                plan.begin_epoch(module.current_epoch)
            elif changed := before.changes():
                raise InputError(
                    f"A hook has changed the training loader's {changed[0]}, and this strategy's workers have drawn "
                    "their rows already.\n"
                    "Set strategy=ddp or strategy=single, or make the change in the sampler's set_epoch."
                )

        replace(module, "on_train_epoch_start", then_draw)
        return {"samplers": samplers, "order": plan.present} if reach_slices else {}

    def _open(self, kind: str, given: Any) -> dict[str, Any]:
        found = loaders.flattened(given, kind)
        is_combined = kind == "train" and (len(found) > 1 or isinstance(given, dict | CombinedLoader))
        if kind == "train" and found:
            self.makes_own_batches = is_combined or loaders.has_own_batches(found[0])
            self._follow(
                {"eval_rows": "loader", **({} if self.makes_own_batches else loaders.batch_settings(found[0]))}
            )
        if is_combined:
            self.loaders[kind] = found[0]
            combined = given if isinstance(given, CombinedLoader) else CombinedLoader(given, "max_size_cycle")
            return {kind: Combined(combined, self._transfer(kind, 0))}
        datasets = {}
        for number, loader in enumerate(found):
            self.loaders[split := f"{kind}_{number}" if number else kind] = loader
            if loader.worker_init_fn is not None:
                self.warnings.append(f"{kind}_dataloader's worker_init_fn is not called: each slice is seeded for you.")
            datasets[split] = self._unwrap(loader, split, self._transfer(kind, number))
        return datasets

    def _unwrap(self, loader: Loader, split: str, transfer: Callable[[Any], Any]) -> Any:
        dataset, collate = loader.dataset, loaders.collation(loader)
        if isinstance(dataset, IterableDataset):
            return self._streaming(split, dataset, lambda rows: transfer(collate(rows)), loader.batch_size)
        if split != "train" and loaders.has_own_order(loader):  # Every evaluation reads the same rows.
            with own_randomness():
                seed_all(0)
                batches = list(loaders.Order(loader, self.source).batches(0))
            self.batch_sizes[split] = list(map(len, batches))
            dataset = Subset(dataset, np.concatenate([[], *batches]).astype(int).tolist())
        return (
            dataset if collate is default_collate and transfer is loaders.same else Collated(dataset, collate, transfer)
        )

    def _transfer(self, kind: str, number: int) -> Callable[[Any], Any]:
        hooks = [getattr(self.source, name) for name in TRANSFER_HOOKS if overrides(self.source, name, DataHooks)]

        def transfer(batch: Any) -> Any:
            self.proxy.split = kind
            for hook in hooks:
                batch = hook(batch, number)
            return batch

        # The module that trains calls its own.
        return transfer if hooks and not isinstance(self.source, LightningModule) else loaders.same

    @contextmanager
    def reading(self, number: int) -> Iterator[None]:
        """While a batch is read, show its own step and epoch on the Trainer, even if it is prefetched in a worker."""
        place = self.proxy.accumulation_schedule.place(number)
        self.proxy.place = place.step - 1, place.epoch
        try:
            yield
        finally:
            self.proxy.place = None

    def _set_up_for_testing(self, first_state: Any) -> None:
        """Call `setup("test")` without leaking rows: a `setup` that splits at random would draw a different split."""
        before, weights = host_state(), list(getattr(self.source, "parameters", tuple)())
        self.source.setup("test")
        self.has_other_layers = list(map(id, weights)) != list(map(id, getattr(self.source, "parameters", tuple)()))
        if "train" not in self.loaders or digest(host_state()) == digest(before):
            return
        train, test = (
            loaders.flattened(getattr(self.source, f"{kind}_dataloader")(), kind) for kind in ("train", "test")
        )
        if train[0].dataset is not self.loaders["train"].dataset or any(
            isinstance(one.dataset, Subset) for one in test
        ):
            set_host_state(first_state)
            self.source.setup("test")
            self.was_split_again = True
