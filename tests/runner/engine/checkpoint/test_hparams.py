"""save_hyperparameters with nested configs and objects. Stock load_from_checkpoint is what reads them."""

import hydra
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import runner

HERE = "tests.runner.engine.checkpoint.test_hparams"
DATA = [
    "data._target_=tests.support.user_code.lightning_code.both_packages.Points",
    "batch.size=16",
    "trainer.max_epochs=1",
]
SHAPE = "{layer:{width:4},optimizer:{_target_:torch.optim.SGD,lr:0.1}}"
LAST = "checkpoints/step-000000002.ckpt"


class Head(nn.Linear):
    def __init__(self, sizes):
        super().__init__(sizes.inputs, 1)


class Base(pl.LightningModule):
    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])


class WithAnObject(Base):
    def __init__(self, shape, head):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, self.hparams.shape.layers[0].width), head)


class Nested(Base):
    def __init__(self, cfg, whole):
        super().__init__()
        self.save_hyperparameters(*([cfg] if whole else []))
        self.net = nn.Sequential(nn.Linear(3, cfg.layer.width), nn.Linear(cfg.layer.width, 1))
        self.optimizer = hydra.utils.instantiate(cfg.optimizer, self.parameters())

    def configure_optimizers(self):
        return self.optimizer


class WithALambda(Base):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 1)
        self.hparams.made = 1

    def on_train_start(self):
        self.hparams.made = lambda: 1


def assert_same(module, run):
    torch.testing.assert_close(dict(module.state_dict()), dict(run.weights), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_module_with_an_object_is_rebuilt_and_its_run_still_resumes(train, command):
    head = f"+model.head={{_target_:{HERE}.Head,sizes:{{inputs:4}}}}"
    run = train(f"model._target_={HERE}.WithAnObject", "+model.shape.layers=[{width:4}]", head, *DATA)

    assert_same(WithAnObject.load_from_checkpoint(run.folder / LAST, head=nn.Linear(4, 1), weights_only=True), run)
    command(f"resume={run.folder}", "trainer.max_epochs=2")
    with_objects = run.folder / "checkpoints/with_objects/last.ckpt"
    assert_same(WithAnObject.load_from_checkpoint(with_objects, weights_only=False), run)
    assert_same(runner.load(run.folder), run)


@pytest.mark.parametrize(("whole", "convert"), [(False, "all"), (True, "all"), (True, "none")])
def test_a_nested_config_is_read_by_attribute_and_loads_as_plain_data(train, whole, convert):
    settings = [
        f"+model.cfg={SHAPE}",
        f"+model.whole={whole}",
        "+model._recursive_=false",
        f"+model._convert_={convert}",
    ]
    own = "callbacks.own={_target_:pytorch_lightning.callbacks.ModelCheckpoint,filename:own}"
    run = train(f"model._target_={HERE}.Nested", *settings, own, *DATA)

    for file in (run.folder / LAST, next(run.folder.rglob("own.ckpt"))):
        module = Nested.load_from_checkpoint(file, weights_only=True, **({"whole": True} if whole else {}))
        assert_same(module, run)
    assert not (run.folder / "checkpoints/with_objects").exists()


def test_an_object_that_cannot_be_pickled_does_not_end_the_run(train):
    run = train(f"model._target_={HERE}.WithALambda", *DATA)

    assert "An object among the hyperparameters cannot be saved" in run.output
    assert not list((run.folder / "checkpoints/with_objects").iterdir())
