import gzip
import json
import os
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.contracts import Recipe
from runner.errors import InputError
from runner.plan import RowPlan
from runner.plugins.data import urls
from runner.plugins.data.shards.dataset import shards
from runner.plugins.data.shards.listing import Location, by_split
from runner.plugins.sharding import Auto
from tests.support.layouts import parameter_server
from tests.support.runs import ddp, processes
from tests.support.stand_ins.web import serving

SERVER = parameter_server(2)


def write(folder, counts, ending="parquet"):
    """x counts the rows through all files."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, count in enumerate(counts):
        x = np.arange(count) + sum(counts[:number])
        table = pa.table({"x": x + 0.5, "kind": np.array(["p", "q", "r"])[x % 3], "y": np.array(["a", "b"])[x % 2]})
        file = folder / f"{number}.{ending}"
        if ending == "parquet":
            pq.write_table(table, file, row_group_size=7)
        else:
            text = "".join(json.dumps(row) + "\n\n" for row in table.to_pylist()).encode("utf-8-sig")
            file.write_bytes(gzip.compress(text) if ending.endswith("gz") else text)
    return str(folder)


def settings(path):
    return ["data=shards", f"data.path='{path}'", "data.target=y", "data.block_rows=5", "trainer.max_epochs=2"]


def watched(path, log):
    """data=shards, in a process that logs each file that it opens."""

    def hook(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".parquet"):
            with open(f"{log}/{os.getpid()}", "a") as file:
                print(os.path.basename(arguments[0]), file=file)

    sys.addaudithook(hook)
    return shards(path, "y")


def test_listing_files_and_decoding_them_need_no_torch():
    modules = ", ".join(f"runner.plugins.data.{name}" for name in ("shards.listing", "charsets", "table.migration"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True)


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "jsonl.gz"])
def test_rows_are_read_by_number_in_any_order(tmp_path, ending):
    rows = shards(write(tmp_path, [23, 0, 1, 16], ending), "y", block_rows=5)["train"]
    x = np.arange(40)
    for order in (x, x[::-1], np.random.RandomState(0).permutation(40)):
        inputs, targets = map(np.array, zip(*(rows[row] for row in order), strict=True))
        np.testing.assert_allclose(inputs[:, 0], (order - x.mean()) / x.std(), atol=1e-6)  # Rounded to float32.
        assert (inputs[:, 1:].argmax(1) == order % 3).all() and (targets == order % 2).all()


@pytest.mark.slow
def test_one_fingerprint_on_every_strategy(train, tmp_path):
    write(tmp_path / "data" / "train", [30, 11, 24, 9])
    write(tmp_path / "data" / "test", [13, 4])
    data = [*settings(tmp_path / "data"), "batch.size=14", "sharding=file"]
    runs = [train(*data, *layout) for layout in (["trainer.loader_workers=2"], ddp(3), SERVER)]
    assert len({run.fingerprint for run in runs}) == 1
    for run in runs:
        assert (run.summary["plan"], run.summary["slices"], run.config["batch"]["slices"]) == ("file", 4, 4)
        assert (run.summary["samples"], run.metrics["test/samples"]) == (148, 17)


@pytest.mark.parametrize("counts", [(12, 8), (12, 0)])
def test_uneven_files_use_each_row_once_and_end(train, tmp_path, counts):
    data = [*settings(write(tmp_path / "data", counts))[:-1], "trainer.max_epochs=1", "batch.size=8", "sharding=file"]
    runs = [train(*data, *layout) for layout in (ddp(2), SERVER)]
    assert runs[0].fingerprint == runs[1].fingerprint
    assert (runs[0].summary["steps"], runs[0].summary["samples"]) == (3, sum(counts))
    assert "batch.slices=2 cannot occupy 3 replicas" in train(*data, *ddp(3), code=2).output


def test_a_replica_opens_only_its_own_files(train, tmp_path):
    path, log = write(tmp_path / "data", [8] * 6), tmp_path / "log"
    log.mkdir()
    data = ["data._target_=tests.plugins.data.test_shards.watched", f"+data.path={path}", f"+data.log={log}"]
    run = train(*data, "batch.size=6", "batch.slices=3", "trainer.max_epochs=2", *ddp(3))
    opened = {one["rank"]: (log / str(one["pid"])).read_text().split() for one in processes(run.folder)}
    survey = [f"{number}.parquet" for number in range(6)] * 2
    assert opened[0][:12] == survey
    opened[0] = opened[0][12:]
    assert {rank: set(names) for rank, names in opened.items()} == {
        rank: {f"{rank}.parquet", f"{rank + 3}.parquet"} for rank in range(3)
    }


@pytest.mark.slow
def test_resume_in_mid_epoch_is_exact_and_refuses_changed_files(train, command, tmp_path):
    data = [*settings(write(tmp_path / "data", [30, 11, 24], "jsonl")), "batch.size=8", "batch.slices=2"]
    whole, part = train(*data, "trainer.max_steps=17"), train(*data, "trainer.max_steps=12")
    assert 12 % whole.summary["steps_per_epoch"] and part.fingerprint != whole.fingerprint
    resume = [f"resume={part.folder}", "trainer.max_steps=17"]
    write(tmp_path / "data", [30, 12, 23], "jsonl")
    assert "The data has changed" in command(*resume, code=2).output
    write(tmp_path / "data", [30, 11, 24], "jsonl")
    assert command(*resume, *ddp(2), folder=part.folder).fingerprint == whole.fingerprint


def test_urls_globs_and_formats_give_one_fingerprint(train, tmp_path):
    write(tmp_path / "data", [9, 14])
    write(tmp_path / "web", [9, 14], "jsonl")
    with serving(tmp_path) as address:
        paths = [f"file://{tmp_path}/data/*.parquet", f"{address}/web/"]
        runs = [train(*settings(path), "trainer.loader_workers=1") for path in paths]
    assert runs[0].fingerprint == runs[1].fingerprint
    assert runs[1].summary["samples"] == 46


def test_late_classes_are_found_and_late_categories_are_named(tmp_path):
    path = write(tmp_path, [300])
    (tmp_path / "1.jsonl").write_text('{"x": 1, "kind": "new", "y": "late"}')
    (tmp_path / "_SUCCESS").touch()
    splits = shards(path, "y", sample_rows=20, block_rows=50)
    assert splits.class_names == ["a", "b", "late"] and splits["train"][300][1] == 2
    assert any("'new'" in note and "1.jsonl" in note for note in splits.notes)
    assert "not read: '_SUCCESS'" in splits.notes


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("1.jsonl", '{"x": "broken", "y": "a"}', r"(?s)1\.jsonl.*'broken'"),
        ("1.jsonl", '{"x": 1, "y": "a"}\n{"x": 1', r"1\.jsonl .*line 2"),
        ("1.jsonl", '{"x": 1, "y": null}', r"(?s)1\.jsonl.*missing in 1 of 1 rows.*Remove those rows"),
        ("1.parquet", "<html>", r"1\.parquet .*cannot be read"),
        ("../test/0.jsonl", '{"x": 1, "y": "c"}', r"test/0\.jsonl.*a class that the training rows lack"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, text, message):
    write(tmp_path / "train", [300])
    (tmp_path / "test").mkdir()
    (tmp_path / "train" / name).write_text(text)
    with pytest.raises(InputError, match=message):
        shards(str(tmp_path), "y", sample_rows=20)


@pytest.mark.parametrize("target", ["y", " y", -1])
def test_a_name_with_a_stray_space_is_found_in_every_block(tmp_path, target):
    pq.write_table(pa.table({"x": np.arange(12.0), " y": ["a", "b"] * 6}), tmp_path / "0.parquet")
    rows = shards(str(tmp_path), target, block_rows=5)["train"]
    assert rows.fetch_rows(np.arange(12))[1].tolist() == [0, 1] * 6


def test_a_file_that_changes_during_a_run_is_refused(tmp_path):
    rows = shards(write(tmp_path, [9, 9]), "y")["train"]
    write(tmp_path, [8, 9])
    with pytest.raises(InputError, match=r"1\.parquet .* has different rows"):
        rows[12]


def test_new_rows_take_the_saved_encoding(tmp_path):
    trained = shards(write(tmp_path / "old", [20, 20]), "y")
    new = shards(write(tmp_path / "new", [5], "jsonl"), "y", encoding=trained.encoding, new_rows=True)
    assert new["test"][3][0].tolist() == trained["train"][3][0].tolist()


def test_a_number_as_target_is_planned_trained_and_predicted_for_new_files(train, command, tmp_path):
    data = ["data=shards", f"data.path={write(tmp_path / 'old', [20, 20, 20])}", "data.target=x"]
    assert "3, parity=exact" in command("plan", *data).output
    run = train(*data, "trainer.max_steps=2")
    assert run.summary["choices"]["task"] == "regression"
    command("evaluate", run.folder, f"data.path={write(tmp_path / 'new', [2, 3])}", "--predictions", "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["target"] for line in lines] == [0.5, 1.5, 2.5, 3.5, 4.5]


@pytest.mark.parametrize("ending", ["parquet", "jsonl.gz"])
def test_a_shard_is_read_from_an_address_with_a_query(tmp_path, ending):
    local = shards(write(tmp_path, [12], ending), "y")["train"]
    with serving(tmp_path, "expires=1.5&key=a%2Fb/") as address:
        remote = shards(f"{address}/0.{ending}?expires=1.5&key=a%2Fb/", "y")["train"]
        assert remote.content_hash() == local.content_hash() and remote[11][1] == 1


def write_named(folder, names):
    """File n has n + 2 rows."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rows = [{"x": row + 0.5, "y": "ab"[row % 2]} for row in range(number + 2)]
        if name.endswith("parquet"):
            pq.write_table(pa.Table.from_pylist(rows), folder / name)
        else:
            (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return str(folder)


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("train-00000-of-00002 train-00001-of-00002 test-00000-of-00001", {"train": 5, "test": 4}),
        ("data/train-0 data/validation-0 data/test-0 data/unsupervised-0", {"train": 2, "val": 3, "test": 4}),
        ("iris_train Iris_Dev", {"train": 2, "val": 3}),
        ("split=train/0 split=test/0", {"train": 2, "test": 3}),
        ("part-0 test", {"train": 2, "test": 3}),
        ("ab_test_1 ab_test_2", {"train": 5}),
        ("arm=control/0 arm=test/0", {"train": 5}),
        ("latest contest train", {"train": 9}),
    ],
)
def test_a_files_name_gives_its_split(tmp_path, names, rows):
    splits = shards(write_named(tmp_path, [f"{name}.parquet" for name in names.split()]), "y")
    assert {name: len(split) for name, split in splits.items()} == rows


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_partition_folders_are_columns(tmp_path, ending):
    folders = ["year=2020/town=New%20York", "year=2021/town=__HIVE_DEFAULT_PARTITION__", "year=2022/town=Oslo"]
    write_named(tmp_path, [f"{folder}/0.{ending}" for folder in folders])
    splits = shards(f"{tmp_path}/year=202[01]/*/*", "y", test_path=f"{tmp_path}/year=2022")
    _, year, town = splits.encoding["columns"]
    assert (year["name"], town["categories"], town["missing"]) == ("year", ["New York"], 3)
    years = np.array([2020] * 2 + [2021] * 3)
    found = [splits["train"][0][0][1], splits["train"][4][0][1], splits["test"][1][0][1]]
    assert found == pytest.approx((np.array([2020, 2021, 2022]) - years.mean()) / years.std(), rel=1e-6)  # float32.


def test_a_web_server_gives_the_splits_and_columns_of_the_disk(tmp_path):
    write_named(tmp_path, [f"split={name}/town=New%20York/é {n}.jsonl" for name in ("train", "test") for n in (0, 1)])
    with serving(tmp_path) as address:
        for ending in ("", "split=*/*/*.jsonl"):
            disk, web = (shards(f"{root}/{ending}", "y") for root in (tmp_path, address))
            assert {name: len(rows) for name, rows in web.items()} == {"train": 5, "test": 9}
            assert web.encoding == disk.encoding and web["test"].content_hash() == disk["test"].content_hash()


@pytest.mark.parametrize("ending", ["", "*/*.parquet", "**"])
def test_a_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch, ending):
    class Stalling(SimpleHTTPRequestHandler):
        def list_directory(self, path):
            if "slow" not in path:
                return super().list_directory(path)
            released.wait(60)

    monkeypatch.setattr(urls, "PAUSES", (0,))
    write_named(tmp_path, ["quick/0.parquet", "slow/0.parquet"])
    released = threading.Event()
    with serving(tmp_path, handler=Stalling) as address:
        with pytest.raises(InputError, match=r"cannot be listed.*trainer\.timeout"):
            Location("data.path", f"{address}/{ending}", timeout=0.5).names()
        released.set()


def by_label(folder, labels, files):
    """x shows the label."""
    folder.mkdir()
    for number, part in enumerate(np.array_split(np.arange(len(labels)), files)):
        pq.write_table(
            pa.table({"x": labels[part] + part / len(labels) / 2, "y": labels[part]}), folder / f"{number}.pq"
        )
    return str(folder)


@pytest.mark.parametrize(("classes", "files"), [(2, 2), (2, 1), (5, 9), (200, 8), (None, 4)])
def test_sorted_shards_are_mixed_or_refused(tmp_path, monkeypatch, classes, files):
    labels = np.arange(4000) * classes // 4000 if classes else np.arange(4000) / 7
    settings = {"target": "y", "block_rows": 500, "chosen_task": "classification" if classes else None}
    recipe = Recipe(64, min(files, 8), 1, 1)
    mixed = shards(by_label(tmp_path / "mixed", np.random.RandomState(0).permutation(labels), files), **settings)
    assert Auto().plan(mixed["train"], recipe, 0, True).name.startswith("file")

    rows = shards(by_label(tmp_path / "sorted", labels, files), **settings)["train"]
    batch = np.concatenate(RowPlan(4000, recipe, 0, True).slices(3))
    expected = [part.tolist() for part in rows.fetch_rows(batch)]
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"(?s)sorted.*Shuffle the rows"):
        patch.setattr("runner.plugins.data.shards.rows.MAX_HELD_BYTES", 1000)
        Auto().plan(rows, recipe, 0, True)
    found = rows.fetch_rows(np.concatenate(Auto().plan(rows, recipe, 0, True).slices(3)))
    assert [part.tolist() for part in found] == expected


def test_uneven_files_give_full_batches_on_any_layout(train, tmp_path):
    data = ["data=shards", f"data.path={write(tmp_path / 'data', [4000, *[40] * 7])}", "data.target=y"]
    runs = [train(*data, "data.block_rows=300", "trainer.max_epochs=1", *layout) for layout in ([], ddp(2))]
    assert (runs[0].summary["samples"], runs[0].summary["steps"]) == (4280, -(-4280 // 64))
    assert runs[0].fingerprint == runs[1].fingerprint


@pytest.mark.parametrize("glob", ["", "/*/*.jsonl"])
def test_linked_folders_are_read_and_no_file_twice(tmp_path, glob):
    for name in ("rows/a/0.jsonl", "elsewhere/1.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    links = {".old": "../elsewhere", "b": "../elsewhere", "c": "b", "latest": "a", "up": "..", "loop": "loop"}
    for name, target in links.items():
        (tmp_path / "rows" / name).symlink_to(target)

    assert Location("data.path", f"{tmp_path}/rows{glob}").names()[0] == ["a/0.jsonl", "b/1.jsonl"]
    assert Location("data.path", f"{tmp_path}/rows{glob}", "0.2").names()[0] == ["a/0.jsonl"]


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        ({"train": "_raw/a", "val": "_raw/a/b"}, {"train": ["train/0.jsonl"], "val": ["val/1.jsonl"]}),
        ({"0.jsonl": "_raw/a/0.jsonl", "all": "_raw/a"}, {"train": ["0.jsonl", "all/b/1.jsonl"]}),
        ({"a": "_raw/a/b", "b": "_raw/a"}, {"train": ["a/1.jsonl", "b/0.jsonl"]}),
    ],
    ids=["validation inside training", "a file and its folder", "a folder and its parent"],
)
def test_a_file_that_several_links_reach_is_in_one_split_once(tmp_path, links, expected):
    (tmp_path / "_raw/a/b").mkdir(parents=True)
    for name in ("0.jsonl", "b/1.jsonl"):
        (tmp_path / "_raw/a" / name).touch()
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)

    assert by_split(Location("data.path", str(tmp_path)))[0] == expected
