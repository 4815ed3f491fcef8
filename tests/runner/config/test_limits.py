"""Absurd sizes are refused at once, and large real ones are planned."""

from pathlib import Path

import pytest

TRILLION = 10**12
SIZES = {
    f"strategy=ddp parity=fast trainer.nodes={TRILLION}": "the 100,000 replicas",
    f"strategy=ddp scaling=linear trainer.devices={TRILLION}": "the 100,000 replicas",
    f"batch.size={TRILLION} batch.slices={TRILLION}": "the 1,000,000 slices",
    "scaling=linear scaling.factor=100000 batch.slices=64": "Lower batch.slices or scaling.factor",
    f"scaling=sqrt scaling.factor={10**400}": "less than or equal to 100000",
    f"sharding=off sharding.orders={TRILLION}": "less than or equal to 100000",
    f"strategy=parameter_server strategy.servers={TRILLION}": "less than or equal to 1024",
    f"trainer.threads={TRILLION}": "less than or equal to 1024",
    f"trainer.loader_workers={TRILLION}": "less than or equal to 1024",
    f"model.hidden=[{TRILLION}]": "less than or equal to 10000000",
    f"model=resnet model.blocks={TRILLION}": "less than or equal to 10000",
    f"-m seed=range({TRILLION})": "the 100,000 jobs",
    f"-m seed=shuffle(range({TRILLION}))": "the 100,000 jobs",
    "-m seed=range(1000) batch.size=range(8,1000)": "the 100,000 jobs",
    "-m seed=range(0)": "has no values",
    f"+x={'[' * 3000}{']' * 3000}": "64 levels deep",
    f"+{'a.' * 70}a=1": "64 levels deep",
    f"+{'a' * 3000}=1": "cannot be read",
}


def tower(first, level):
    """Twelve settings, each of which repeats the one before nine times."""
    return "\n".join([f"a0: {first}", *(f"a{n + 1}: {level(n)}" for n in range(11))])


FILES = {
    "deep lists": ("x: " + "[" * 5000 + "]" * 5000, "Line 2 of"),
    "deep mappings": ("\n".join(f"{' ' * n}a:" for n in range(2000)), "64 levels deep"),
    "deep by aliases": (tower("&a0 1", lambda n: f"&a{n + 1} {'[' * 9}*a{n}{']' * 9}"), "64 levels deep"),
    "aliases": (tower("&a0 [1]", lambda n: f"&a{n + 1} [{f'*a{n},' * 9}]"), "aliases repeat"),
    "merges": (tower("&a0 {k: 1}", lambda n: f"&a{n + 1} {{<<: [{f'*a{n},' * 9}]}}"), "aliases repeat"),
    "an alias in itself": ("a: &a [*a]", "puts *a inside itself"),
    "interpolated text": (tower("x", lambda n: f"${{a{n}}}" * 9), "5,000 interpolations"),
    "interpolated lists": (tower([1] * 99, lambda n: [f"${{a{n}}}"] * 9), "5,000 interpolations"),
    "a circle of values": ("a: ${b}\nb: ${a}", "Recursive interpolation"),
    "a circle of mappings": ("a: {x: '${b}'}\nb: {y: '${a}'}", "break the cycle"),
    "a circle of defaults": ("defaults: [mine]", "break the cycle"),
}


def recipe(text):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    return "experiment=mine"


@pytest.mark.parametrize("line", SIZES, ids=lambda line: line[:60])
def test_an_absurd_size_is_refused_with_its_limit(command, tmp_path, line):
    result = command(*line.split(), code=2)

    assert SIZES[line] in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_unfolds_without_end_is_refused(command, name):
    text, message = FILES[name]
    result = command("plan", recipe(text), code=2)

    assert message in result.stderr
    assert len(result.stderr) < 500


def test_everyday_aliases_and_interpolations_are_served(train):
    text = "base: &base {size: 32}\nbatch: {<<: *base, slices: '${cut}'}\ncut: 4\nx: " + "[" * 30 + "]" * 30
    summary = train(recipe(text), "trainer.max_steps=1").summary

    assert (summary["global_batch"], summary["slices"]) == (32, 4)


def test_a_timeout_longer_than_clocks_count_means_no_timeout(train):
    assert train("trainer.timeout=1e300", "strategy=ddp", "trainer.nodes=2", "trainer.max_steps=1").fingerprint


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trainer.nodes=128 trainer.devices=8 scaling=linear", "replicas 0-1023 slices 0-8191, 8 each 64 rows each"),
        (
            "trainer.nodes=10000 batch.slices=15000 batch.size=30001",
            "replica 0 slices 0-1 5 rows replicas 1-4999 slices 2-9999, 2 each 4 rows each "
            "replicas 5000-9999 slices 10000-14999, 1 each 2 rows each",
        ),
        ("trainer.nodes=10000 parity=fast", "replicas 64-9999 no slice 0 rows each"),
        # 1,257 rows in 100,000 orders leave 125,700,000 - 19 × 6,400,000 for the last batch.
        ("trainer.nodes=100000 scaling=batch_only sharding=off", "last batch has 4,100,000 rows"),
    ],
)
def test_a_large_layout_is_planned_on_one_screen(command, line, expected):
    output = command("plan", "strategy=ddp", *line.split()).stdout

    assert expected in " ".join(output.split())
    assert len(output.splitlines()) < 20
