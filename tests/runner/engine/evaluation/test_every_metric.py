"""Every metric and wrapper that torchmetrics ships has the value that it has under the stock Trainer on one device."""

import pytest
import pytorch_lightning as pl
import torch

from tests.support.runs import ddp
from tests.support.stock import QUIET, History, resumed
from tests.support.user_code.lightning_code import every_metric
from tests.support.user_code.lightning_code.every_metric import EXCUSED, EveryMetric, loaders, shipped, stand_ins

pytestmark = pytest.mark.filterwarnings("ignore")
EPOCHS = 2
FILES = [f"-{phase}-{epoch}.pt" for phase in ("train", "val") for epoch in range(EPOCHS)]


def written(prefix):
    return {(file, name): value for file in FILES for name, value in torch.load(f"{prefix}{file}").items()}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    prefix, history = tmp_path_factory.mktemp("stock") / "values", History()
    settings = {"max_epochs": EPOCHS, "num_sanity_val_steps": 0, **QUIET}
    with stand_ins():
        torch.manual_seed(0)
        pl.Trainer(accelerator="cpu", logger=history, **settings).fit(EveryMetric(prefix), *loaders().values())
    del history.values["epoch"]
    return written(prefix), history.values


def overrides(prefix, slicing):
    parts = [f"model._target_={every_metric.__name__}.in_a_run", f"data._target_={every_metric.__name__}.loaders"]
    settings = [f"trainer.max_epochs={EPOCHS}", "trainer.log_every_n_steps=1"]
    return [*parts, f"+model.values={prefix}", *settings, "batch.slices=3", f"batch.slicing={slicing}"]


def differing(ours, theirs):
    """In float32, the order of a sum shows."""
    return {
        key: (ours.get(key), value)
        for key, value in theirs.items()
        if ours.get(key) != pytest.approx(value, 2e-5, 1e-6)
    }


def test_only_classes_that_exist_are_excused():
    assert EXCUSED.keys() <= shipped().keys()
    assert len(shipped()) - len(EXCUSED) > 170


@pytest.mark.slow
@pytest.mark.parametrize("slicing", ["networks", "step"])
def test_every_metric_is_stocks_on_one_and_three_replicas_and_after_a_resume(train, command, tmp_path, stock, slicing):
    values = []
    for layout in (ddp(3), []):
        prefix = tmp_path / f"values-{len(layout)}"
        run = train(*overrides(prefix, slicing), "trainer.checkpoint_every_n_steps=3", *layout)
        values.append(written(prefix))
        by_step = {name: [record.get(name) for record in run.records] for name in stock[1]}

        assert not differing(values[-1], stock[0])
        assert not differing(by_step, stock[1])
        assert run.summary["exact"]
    for file in tmp_path.glob("values-0-*-1.pt"):
        file.unlink()
    assert "Resuming from step 3" in resumed(command, run).stdout  # In the middle of an epoch.
    assert values[0] == values[1] == written(prefix)


@pytest.mark.slow
def test_so_it_is_with_large_batches_whose_states_are_added(train, tmp_path, stock):
    train(*overrides(tmp_path / "large", "step"), "+model.is_large=true")

    # Only a small slice can lack logits outside [0, 1], and have them taken for probabilities.
    wrong = differing(written(tmp_path / "large"), stock[0])
    assert not {key: pair for key, pair in wrong.items() if not ("train" in key[0] and key[1].startswith("Binary"))}
