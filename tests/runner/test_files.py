"""We write only what is ours."""

import ast
import json
import shutil
from pathlib import Path

import pytest
import torch

from runner import files
from runner.errors import InputError
from runner.records.folder import RunFolder
from tests.support.layouts import fsdp
from tests.support.resume_parts import checkpoint_names, contents, plant, released_run, resume, small
from tests.support.runs import REPOSITORY

EVERY_STEP = "trainer.checkpoint_every_n_steps=1"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))


def put(path, text="the user's"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    "name",
    [
        *("encoding.json", "samples.jsonl", "code.diff", "profile.txt", "mlflow.json", "config.yaml", "weights.pt"),
        *("weights.pt.partial", "logs/replica-0.log", ".hydra/config.yaml", "checkpoints/best.ckpt"),
        "checkpoints/shards-old/file",
    ],
)
def test_a_folder_with_a_file_in_a_runs_way_is_refused_untouched(command, name):
    put(f"mine/{name}")
    before = contents(Path("mine"))
    refusal = command("hydra.run.dir=mine", "logger=none", code=2).stderr
    assert name.removesuffix("/file") in refusal and "hydra.run.dir" in refusal
    assert contents(Path("mine")) == before


def test_a_training_file_is_not_replaced_by_samples(command, tmp_path):
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    put("samples.jsonl", f"{json.dumps(chat)}\n" * 40)
    before = contents(tmp_path)
    line = ["data=conversations", "data.path=samples.jsonl", "model=gpt", "hydra.run.dir=.", "logger=none"]
    assert "samples.jsonl" in command(*line, code=2).stderr
    assert contents(tmp_path) == before


def test_a_folder_that_was_killed_in_its_first_write_is_free(tmp_path):
    for name in (".lock", "config.yaml", "summary.json.partial"):
        put(tmp_path / name, "")
    RunFolder.create(str(tmp_path), may_rename=False).unlock()


def test_a_run_writes_only_claimed_names_and_leaves_the_users_files(train, command):
    theirs = ["notes.txt", "logs/slurm-7.log", "data/summary.json"]
    for name in theirs:
        put(f"mine/{name}")
    train(*small("trainer.max_steps=2", EVERY_STEP, "debug=profile", "hydra.run.dir=mine"))
    later = ["checkpoints/shards-old/file", "checkpoints/download.partial", "checkpoints/step-1.ckpt"]
    for name in later:
        put(f"mine/{name}")
    command("resume=mine", "trainer.max_steps=5")

    found = {name: content for name, content in contents(Path("mine")).items() if content is not False}
    assert {found.pop(name) for name in (*theirs, *later)} == {b"the user's"}
    claimed = {str(path.relative_to("mine")) for path in files.conflicting_paths(Path("mine"), files.RUN_FILES)}
    assert {name for name in found.keys() - claimed if not name.startswith(".hydra/")} == {".lock"}


def test_another_name_is_neither_written_nor_deleted(tmp_path):
    put(path := tmp_path / "train.csv")
    files.remove([path])
    with pytest.raises(PermissionError, match=r"train\.csv"):
        RunFolder(tmp_path).write("train.csv", "ours")
    assert path.read_text() == "the user's"


def test_only_a_flags_own_output_is_replaced_without_force(train, command):
    run, other = train(*small("trainer.max_steps=1")), train(*small("trainer.max_steps=2"))
    put("train.csv", "x,y\n1,2\n")
    for line, path in [
        (["evaluate", run.folder, "--predictions"], Path("train.csv")),
        (["evaluate", run.folder, "--json"], other.folder / "summary.json"),
        (["compare", run.folder, other.folder, "--csv"], Path("train.csv")),
        (["compare", run.folder, other.folder, "--html"], Path("train.csv")),
        (["runs", "--csv"], Path("train.csv")),
    ]:
        before = path.read_bytes()
        refusal = command(*line, path, code=2).stderr
        assert path.name in refusal and "--force" in refusal and path.read_bytes() == before

    line = ["--predictions", "train.csv"]
    command("evaluate", run.folder, *line, "--force")
    first = Path("train.csv").read_text()
    command("evaluate", other.folder, *line)
    assert first.startswith("row,") and Path("train.csv").read_text() != first
    command("runs", "--csv", "train.csv", code=2)
    put("train.csv", first + "labelled by hand\n")
    command("evaluate", run.folder, *line, code=2)
    assert (
        "a part of a run"
        in command("evaluate", run.folder, "--json", run.folder / "summary.json", "--force", code=2).stderr
    )


def test_a_forced_command_that_fails_gains_no_right_to_the_file(tmp_path):
    put(path := tmp_path / "train.csv")
    with pytest.raises(InputError), files.claimed_output(path, "--csv", force=True):
        raise InputError
    with pytest.raises(FileExistsError), files.claimed_output(path, "--csv", force=False):
        pass


def test_a_longer_run_keeps_each_earlier_end(train, command):
    run = train(*small("trainer.max_steps=2", EVERY_STEP))
    ends = []
    for done, steps in [(2, 6), (6, 10)]:
        kept = {name: (run.folder / name).read_bytes() for name in ("weights.pt", f"checkpoints/step-{done:09d}.ckpt")}
        ends.append({"steps": done, "fingerprint": run.fingerprint, "metrics": run.metrics})
        plant("kill", done + 2)
        resume(command, run, f"trainer.max_steps={steps}", code=1)
        assert (run.folder / "weights.pt").read_bytes() == kept["weights.pt"]
        resume(command, run)
        kept[f"weights-{done:09d}.pt"] = kept.pop("weights.pt")
        assert {name: (run.folder / name).read_bytes() for name in kept} == kept
    assert run.summary["earlier_ends"] == ends
    assert checkpoint_names(run)[1:] == [f"step-{step:09d}.ckpt" for step in (2, 6, 9, 10)]
    assert not torch.equal(
        run.weights["layers.1.weight"], torch.load(run.folder / "weights-000000006.pt")["layers.1.weight"]
    )


def test_a_released_run_keeps_its_end_too(command):
    run = released_run()
    last = (run.folder / "checkpoints/step-000000005.ckpt").read_bytes()
    resume(command, run, "trainer.max_steps=9", EVERY_STEP)
    assert (run.folder / "checkpoints/step-000000005.ckpt").read_bytes() == last


def test_a_sharded_run_that_is_not_wholly_copied_is_refused_untouched(train, command, tmp_path):
    run = train("trainer.max_steps=2", EVERY_STEP, *fsdp(2))
    newest = max(run.folder.glob("checkpoints/shards-*")).name
    for case, (left_out, named) in enumerate([("shards-*", "shards-"), ("step-*", "step-"), ("nothing", newest)]):
        copy = shutil.copytree(run.folder, tmp_path / f"copy-{case}", ignore=shutil.ignore_patterns(left_out))
        if left_out == "nothing":
            shard = copy / "checkpoints" / newest / "__1_0.distcp"
            shard.write_bytes(shard.read_bytes()[:100])
        before = contents(copy)
        refusal = command(f"resume={copy}", "trainer.max_steps=3", "strategy=single", code=2).stderr
        assert named in refusal and "Copy" in refusal and contents(copy) == before


WRITES = {"write_text", "write_bytes", "unlink", "rmdir", "rmtree", "mkdir", "makedirs", "rename", "touch", "copyfile"}
# Each with what it writes.
OWN_WRITERS = {
    "runner/internals/wandb.py": "its own temporary files",
    "plugins/loggers/wandb/logger.py": "wandb's folder for the part of the run that it has just repeated",
    "runner/records/remote/store.py": "the URL of a run's folder",
    "runner/commands/export.py": "a folder that it has found empty",
    "runner/engine/trainer/plugins.py": "the URL of a user's ModelCheckpoint",
}


def test_no_other_module_writes_or_deletes_by_itself():
    def writes(call):
        name = getattr(call.func, "attr", None)
        if "open" in (name, getattr(call.func, "id", None)):
            modes = [one.value for one in call.args if isinstance(one, ast.Constant)]
            return bool({"w", "a", "wb", "ab"} & set(modes)) and "devnull" not in ast.unparse(call)
        return name in WRITES and not ast.unparse(call).startswith(("files.", "ours("))

    sources = [path for package in ("runner", "plugins") for path in (REPOSITORY / package).rglob("*.py")]
    found = {
        str(path.relative_to(REPOSITORY))
        for path in sources
        if any(isinstance(node, ast.Call) and writes(node) for node in ast.walk(ast.parse(path.read_bytes())))
    }
    assert found <= {"runner/files.py", *OWN_WRITERS} and "runner/files.py" in found
