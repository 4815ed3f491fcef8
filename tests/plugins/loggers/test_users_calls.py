"""What the user's code gives to `self.logger` and to `wandb.log`, read back from the loggers' own files."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runner.contracts import RunInfo
from runner.plugins.loggers.wandb import values
from runner.records.tracker import Tracker
from tests.support.layouts import parameter_server
from tests.support.runs import ddp
from tests.support.user_code.lightning_code.logging_parts import PIXELS
from tests.support.wandb_files import entries, of_type, offline_runs, overview, table

PARTS = "tests.support.user_code.lightning_code.logging_parts"
# Two epochs of two steps. The first slices begin with rows 0 and 16, and the fourth of a validation with row 15.
SETTINGS = ["batch.size=16", "batch.slices=4", "batch.shuffle=false", "batch.eval_rows=5", "trainer.max_steps=4"]


@pytest.fixture(autouse=True)
def staging(tmp_path, monkeypatch):
    """wandb keeps copies of tables, by default in the home folder."""
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path / "cache"))


def project(name):
    return [f"model._target_={PARTS}.{name}", f"data._target_={PARTS}.{name}", *SETTINGS]


def rows_with(folder, key):
    return [entry["item"] for entry in of_type(entries(folder), "history") if key in entry["item"]]


def pixels(file):
    with Image.open(file) as image:
        return np.asarray(image)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout,kind",
    [([], ""), (ddp(2), ""), (ddp(2), "Manual"), ([*parameter_server(2), "batch.slicing=step"], "")],
    ids=["single", "ddp", "manual", "server"],
)
def test_each_call_reaches_the_one_wandb_run_once_and_changes_no_bit(train, layout, kind):
    run = train(*project(f"{kind}ForWandb"), *layout, "logger=wandb", "trainer.log_every_n_steps=50")
    assert run.summary["exact"] and run.fingerprint == train(*project(f"{kind}Quiet"), *layout[3:]).fingerprint
    (folder,) = offline_runs(run.folder)
    history = [entry["item"] for entry in of_type(entries(folder), "history")]

    def logged(key):
        return [(row["step"], row[key]) for row in history if key in row]

    assert logged("first_row") == logged("first_row_number") == [(1, 0), (2, 16), (3, 0), (4, 16)]
    assert [record["first_row_number"] for record in run.records] == [0, 16, 0, 16]
    assert logged("val_row") == [(2, 15), (4, 15), (4, 15)]  # The last is of the final weights.
    assert logged("run") == [(2, run.summary["id"]), (4, run.summary["id"])]
    assert logged("late") == [(4, 7)]
    assert [counts for _, counts in logged("histogram.values")] == [[2, 1]] * 2
    for key in ("gradients/layer.weight", "parameters/layer.weight"):
        assert [(step, sum(counts)) for step, counts in logged(f"{key}.values")] == [(2, 12), (4, 12)]
    images = [pixels(folder / "files" / path) for _, path in logged("first_row_image.path")]
    assert np.array_equal(images, [PIXELS] * 4)
    assert logged("pictures.captions") == [(4, ["up", "down"])]
    assert np.array_equal(pixels(folder / "files" / logged("pictures.filenames")[0][1][1]), PIXELS[::-1])
    assert table(folder, "words") == {"columns": ["word", "count"], "data": [["a", 2]]}
    facts = overview(folder)
    assert (facts["config"]["note"], facts["summary"]["best"]) == ("early", 0.5)
    for warning in ("experiment.add_image is dropped", "log_table is dropped", "refused a call"):
        assert run.stderr.count(warning) == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", [[], ddp(2)], ids=["single", "ddp"])
def test_each_call_reaches_tensorboard_once(train, layout):
    callback = f"+callbacks.remark._target_={PARTS}.Remarking"
    run = train(*project("ForTensorBoard"), callback, *layout, "logger=tensorboard")
    assert run.summary["exact"] and run.fingerprint == train(*project("Quiet")).fingerprint
    folder = run.folder / "tensorboard" / "custom"
    events = EventAccumulator(str(folder), {"histograms": 0, "images": 0, "tensors": 0}).Reload()

    assert [(one.step, one.value) for one in events.Scalars("first_row")] == [(0, 0), (1, 16), (2, 0), (3, 16)]
    assert [(one.step, one.histogram_value.num) for one in events.Histograms("histogram")] == [(0, 3), (1, 3)]
    for tag, step in (("picture", 9), ("pictures", 4)):
        (image,) = events.Images(tag)
        assert image.step == step and np.array_equal(pixels(io.BytesIO(image.encoded_image_string)), PIXELS)
    for tag, text in (("remark", b"hello"), ("words", b"| word |\n| --- |\n| a\\|b |")):
        assert [one.tensor_proto.string_val for one in events.Tensors(f"{tag}/text_summary")] == [[text]]
    assert [one.value for one in EventAccumulator(str(folder / "pair_high")).Reload().Scalars("pair")] == [2, 2]
    assert any("addmm" in node.op or "linear" in node.op for node in events.Graph().node)
    assert run.stderr.count("is dropped") == run.stderr.count("experiment.log is dropped") == 1


def test_without_a_logger_each_kind_of_call_warns_once(train):
    run = train(*project("ForWandb"))
    assert run.stderr.count("self.logger.experiment.log is dropped") == 1
    assert "logger=wandb" in run.stderr
    assert [record["first_row_number"] for record in run.records] == [0, 16, 0, 16]


def test_a_value_that_was_sent_is_logged_as_wandb_logs_the_original(tmp_path):
    import plotly.graph_objects as go
    import torch
    import wandb

    def row():
        mask = {"mask_data": np.eye(4, dtype=int), "class_labels": {0: "sky", 1: "cat"}}
        box = {"position": {"minX": 0, "maxX": 1, "minY": 0, "maxY": 1}, "class_id": 1}
        points = wandb.Table(columns=["x", "y"], data=[[1, 2.5], [2, 3.5]])
        return {
            "image": wandb.Image(PIXELS, caption="c", masks={"m": mask}, boxes={"b": {"box_data": [box]}}),
            "table": wandb.Table(columns=["image", "vector"], data=[[wandb.Image(PIXELS), np.ones(2)]]),
            "chart": wandb.plot.line(points, "x", "y"),
            "figure": go.Figure(go.Bar(y=[1, 2])),
            "page": wandb.Html("<b>bold</b>"),
            "cloud": wandb.Object3D(np.ones((3, 3))),
            "nested": {"one": torch.tensor(1.5, requires_grad=True), "few": np.arange(3), "many": torch.arange(99.0)},
        }

    def logged(name, data):
        with wandb.init(dir=tmp_path / name, mode="offline", reinit="create_new", settings={"silent": True}) as run:
            run.log(data)
        files = Path(run.dir)
        (item,) = rows_with(files.parent, "_step")
        media = {str(file.relative_to(files)): file.read_bytes() for file in files.glob("media/**/*.*")}
        return {k: v for k, v in item.items() if not k.endswith(("artifact_path", "_runtime", "_timestamp"))}, media

    sent = values.decode(json.loads(json.dumps(values.encode(row()))), str(tmp_path))
    actual, expected = logged("sent", sent), logged("original", row())
    assert actual == expected and len(expected[1]) == 8


def test_only_wandbs_values_are_built_from_a_message(tmp_path):
    with pytest.raises(KeyError):
        values.decode(["wandb", "pathlib.PosixPath", ["dict", []], None], str(tmp_path))


class Released:
    """A logger from before `receive`, with an attribute that has one of the new names."""

    client = "of its own service"


def test_a_released_logger_has_no_client(tmp_path):
    warnings = []
    tracker = Tracker({"_target_": f"{__name__}.Released"}, warnings.append)
    assert tracker.client(RunInfo("id", tmp_path, {}, "name", "single")) is None and not warnings


def test_wandbs_config_cannot_be_read():
    from runner.engine.lightning.logging.logger_link import Relayed
    from runner.errors import InputError

    config = Relayed("experiment").config
    for read in (lambda: config.dropout, lambda: config["dropout"], lambda: config.get("dropout")):
        with pytest.raises(InputError, match="cannot be read"):
            read()
