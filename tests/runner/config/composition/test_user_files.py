"""A recipe is applied as its author meant it, or refused with the cause."""

from pathlib import Path

import pytest

from runner.config.composition.compose import Composer
from runner.errors import InputError

HEADER = "# @package _global_\n"
RATE = "optimizer: {lr: 0.375}\n"
ADAM = "defaults:\n  - override /optimizer: adam\n"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def config(text, *overrides, file="experiment/mine.yaml", encoding="utf-8"):
        path = Path("conf", file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        composer = Composer()
        return composer.job(composer.compose(overrides or ["experiment=mine"]), files=False).config

    return config


@pytest.mark.parametrize(
    "layout",
    ["# Mine.\n{0}{1}", "---\n{0}{1}", "--- {0}{1}", "\ufeff{0}{1}", "{1}{0}", "#" * 600 + "\n{0}{1}"],
    ids=["a comment", "a marker", "the marker's line", "a byte order mark", "the settings", "a long line"],
)
def test_the_header_counts_after(config, layout):
    optimizer = config(layout.format(HEADER, ADAM + RATE).replace("\n", "\r\n"))["optimizer"]

    assert (optimizer["_target_"].endswith("Adam"), optimizer["lr"]) == (True, 0.375)


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        (RATE, "experiment=mine"),
        (RATE, "experiment=[mine]"),
        (RATE, "experiment=vision/mine"),
        (RATE, "debug=mine"),
        (ADAM, "experiment=mine"),
        ("hydra: {run: {dir: there}}", "experiment=mine"),
        ("# package _global_\nseed: 3", "experiment=mine"),
        ("# @package global\nseed: 3", "experiment=mine"),
    ],
)
def test_a_recipe_without_the_header_is_refused_with_that_line(config, text, choice):
    with pytest.raises(InputError, match=r"(?s)mine\.yaml.*first line: # @package _global_"):
        config(text, choice, file=f"{choice.replace('=', '/').replace('[', '').replace(']', '')}.yaml")


def test_a_file_of_variables_needs_no_header(config, capsys):
    assert config("seed: 3", "experiment=mine", "seed=${experiment.seed}")["seed"] == 3
    assert config("# @package notes\nseed: 3")["notes"] == {"seed": 3}
    assert config("author: me")["experiment"] == {"author": "me"}
    assert capsys.readouterr().err == ""


def test_settings_that_nothing_reads_get_a_warning(config, capsys):
    config(RATE, "+preset=mine", file="preset/mine.yaml")
    assert "sets optimizer under preset, where nothing reads it" in capsys.readouterr().err
    config("")
    assert "mine.yaml is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('seed: "3"', 'seed cannot be the text "3". Write it without quotes'),
        ("optimizer: {lr: '1e-3'}", 'optimizer.lr cannot be the text "1e-3"'),
        ('batch: {shuffle: "false"}', 'batch.shuffle cannot be the text "false"'),
        ('trainer: {devices: "2"}', 'trainer.devices cannot be the text "2"'),
        ('trainer: {max_steps: "null"}', 'trainer.max_steps cannot be the text "null"'),
        ('model: {hidden: [8, "4"]}', 'model.hidden cannot be the text "4"'),
        ('model: {hidden: "[8, 4]"}', 'model.hidden cannot be the text "[8, 4]"'),
        ("seed: ${oc.env:UNSET_SEED,3}", "${oc.decode:"),
        ("trainer.max_steps: 5", "Nest max_steps under trainer"),
        ("seed:\xa03\nparity: fast", "mine.yaml has a no-break space"),
        ("optimizer:\n\xa0\xa0lr: 0.5", "mine.yaml has a no-break space"),
        ("optimizer:\n\tlr: 0.5", "mine.yaml is indented with a tab"),
        ("```yaml\nseed: 3\n```", "mine.yaml is a Markdown code fence"),
    ],
)
def test_a_slip_is_refused_with_its_cause(config, text, message):
    with pytest.raises(InputError) as refusal:
        config(HEADER + text)

    assert message in str(refusal.value)


def test_those_signs_stay_inside_text(config):
    made = config(HEADER + "notes: |\n  ```\n  \tcode\n  Note:\xa0this\nlogger: {name: first\xa0try}")

    assert (made["notes"], made["logger"]["name"]) == ("```\n\tcode\nNote:\xa0this\n", "first\xa0try")


@pytest.mark.parametrize("name", ["mine.yml", "mine.YAML", "mine.yaml.txt"])
def test_another_extension_is_named(config, name):
    with pytest.raises(InputError, match=f"{name} is not read"):
        config(HEADER + RATE, file=f"experiment/{name}")


def test_another_encoding_is_named(config):
    with pytest.raises(InputError, match=r"mine\.yaml is not UTF-8"):
        config(HEADER + RATE, encoding="utf-16")
