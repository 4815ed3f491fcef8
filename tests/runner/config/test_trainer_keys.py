"""What a user of Lightning's Trainer is told about its keys and their values."""

import inspect
import re

import pytest

from runner.config.composition.compose import Composer
from runner.config.schema import Trainer
from runner.config.trainer_keys import EQUIVALENTS
from runner.errors import InputError


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/experiment").mkdir(parents=True)

    def config(*overrides, file=None):
        if file:
            (tmp_path / "conf/experiment/mine.yaml").write_text(f"# @package _global_\n{file}")
        composer = Composer()
        return composer.job(composer.compose([*overrides, *(["experiment=mine"] if file else [])])).config

    return config


@pytest.fixture
def refusal(config):
    def refusal(*overrides, file=None):
        with pytest.raises(InputError) as raised:
            config(*overrides, file=file)
        return str(raised.value)

    return refusal


def test_every_argument_of_the_real_trainer_is_ours_or_has_a_message(refusal):
    import pytorch_lightning

    lacking = sorted(inspect.signature(pytorch_lightning.Trainer).parameters.keys() - Trainer.model_fields.keys())
    added = refusal(*(f"+trainer.{name}=1" for name in lacking))
    written = refusal(file=f"trainer: {dict.fromkeys(lacking, 1)}")

    assert "num_nodes" in lacking
    assert added == written
    for name, line in zip(lacking, added.splitlines(), strict=True):
        assert line.startswith(f"trainer.{name} is a key of Lightning's Trainer") and line.endswith(EQUIVALENTS[name])


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("trainer.num_nodes=2", "Set trainer.nodes"),
        ("trainer.strategy=ddp", "Set strategy=ddp"),
        ("trainer.logger.name=a", "logger=wandb"),
        ("+trainer.profiler._target_=a.B", "debug=profile"),
        ("trainer.inference_mode=false", "There is no equivalent"),
    ],
)
def test_an_override_gets_the_same_message(refusal, override, remedy):
    assert remedy in refusal(override)


def test_the_settings_that_the_messages_offer_exist(config):
    offered = set(re.findall(r"[\w.]+=[a-z][\w.]*\w", " ".join(EQUIVALENTS.values()))) | {"seed=0"}
    named = set(re.findall(r"trainer\.(\w+)", " ".join(EQUIVALENTS.values())))

    assert named <= Trainer.model_fields.keys()
    for override in offered:
        assert config(override)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("trainer.accumulate_grad_batches=0", "greater than or equal to 1"),
        ("trainer.val_check_interval=1.5", "a share of an epoch"),
        ("trainer.val_check_interval=00:01:00:00", "a whole number of batches"),
        ("trainer.check_val_every_n_epoch=0.5", "a valid integer"),
        ("trainer.limit_train_batches=0", "from 1, a share"),
        ("trainer.limit_val_batches=2.5", "a share from 0.0 to 1.0"),
        ("trainer.limit_test_batches=all", "a share from 0.0 to 1.0"),
        ("trainer.num_sanity_val_steps=-2", "greater than or equal to -1"),
        ("trainer.min_epochs=-1", "greater than or equal to 0"),
        ("trainer.max_time=0:0:10:0", "DD:HH:MM:SS"),
        ("trainer.max_time=600", "DD:HH:MM:SS"),
        ("trainer.max_steps=-1", "null"),
        ("trainer.devices=[0,1]", "CUDA_VISIBLE_DEVICES"),
        ("trainer.gradient_clip_algorithm=l2", "'norm' or 'value'"),
        ("trainer.graphs=3", "auto, true or false"),
        ("trainer.precision=16-true", "'bf16-true'"),
        ("task.monitor_mode=maximum", "'min' or 'max'"),
        ("batch.size=loaders", "or loader"),
    ],
)
def test_a_bad_value_gets_one_message_that_says_what_fits(refusal, override, expected):
    message = refusal(override)

    assert message.startswith(f"{override} is not valid. It should be")
    assert message.count("is not valid") == 1 and expected in message


def test_max_time_is_written_as_for_lightning(config, refusal):
    assert config("trainer.max_time=00:00:10:00")["trainer"]["max_time"] == "00:00:10:00"
    assert config("trainer.max_time={minutes:10}")["trainer"]["max_time"] == {"minutes": 10}
    assert config(file="trainer:\n  max_time: 00:00:10:00")["trainer"]["max_time"] == "00:00:10:00"
    assert "put quotes" in refusal(file="trainer:\n  max_time: 1:00:00:00")
    assert "trainer.max_time={'years': 1} is not valid" in refusal("trainer.max_time={years:1}")
