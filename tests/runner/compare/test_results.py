"""The table by what was swept, against pandas and scipy on the runs' own files."""

import json
import shutil
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import yaml
from PIL import Image
from scipy import stats

from runner.compare import charts
from runner.compare.answer import critical_t
from runner.compare.results import Results
from runner.compare.runs import load
from tests.runner.compare.conftest import SHORT
from tests.support.runs import in_this_process

GRID = ["scaling=batch_only,linear", "strategy=single,ddp", "seed=0,1", "trainer.nodes=2", "trainer.max_steps=12"]
KEYS = ["scaling", "strategy"]


@pytest.fixture(scope="module")
def swept(zygote, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept") / "sweep"
    settings = ["logger=none", "trainer.accelerator=cpu", "trainer.validate_every_n_steps=2", "optimizer.lr=0.4"]
    in_this_process(["-m", *GRID, *settings, f"hydra.sweep.dir={folder}"], folder).expect(0)
    return folder


@pytest.fixture(scope="module")
def frames(swept):
    """One row for each run, and one for each line of its history."""
    runs, logs = [], []
    for path in sorted(swept.glob("*/summary.json")):
        summary = json.loads(path.read_text())
        labels = {key: summary["choices"][key] for key in KEYS} | {"job": path.parent.name}
        runs.append(labels | summary["metrics"] | {"speed": summary["samples"] / summary["seconds"]})
        logs.append(pd.read_json(path.with_name("metrics.jsonl"), lines=True, precise_float=True).assign(**labels))
    return pd.DataFrame(runs), pd.concat(logs, ignore_index=True)


@pytest.fixture
def table(command, swept):
    def table(*options):
        command("compare", swept, "--table", "table.csv", *options)
        return pd.read_csv("table.csv").set_index(KEYS)

    return table


def assert_close(ours, expected):
    # The formulas differ only in rounding.
    assert ours.sort_index().to_numpy() == pytest.approx(expected.sort_index().to_numpy(), rel=1e-9)


@pytest.fixture
def invent(made, command):
    """Copies of a real run, with these overrides and validation accuracies. Returns the comparison."""

    def invent(scores, *options):
        source = made["single"]
        for number, (overrides, score) in enumerate(scores):
            folder = Path(f"sweep/{number}")
            folder.mkdir(parents=True)
            seed = int(overrides[-1].removeprefix("seed="))
            changes = {"overrides": overrides, "fingerprint": f"{overrides}{score}", "metrics": {"val/accuracy": score}}
            (folder / "summary.json").write_text(json.dumps(source.summary | changes))
            (folder / "config.yaml").write_text(yaml.safe_dump(source.config | {"seed": seed}))
            shutil.copy(source.folder / "metrics.jsonl", folder)
        command("compare", "sweep", "--json", "out.json", *options)
        return json.loads(Path("out.json").read_text())

    return invent


def test_means_spreads_and_speeds(table, frames):
    (runs, logs), found = frames, table()
    by_setting = runs.groupby(KEYS)

    assert list(found.columns[:4]) == ["count", "failed", "val/accuracy mean", "val/accuracy std"]
    assert found["val/accuracy mean"].is_monotonic_decreasing and set(found["count"]) == {2}
    for metric, part in product(("val/accuracy", "val/loss", "test/f1"), ("mean", "std")):
        assert_close(found[f"{metric} {part}"], by_setting[metric].agg(part))
    speeds = by_setting["speed"].mean()
    speedups = speeds / speeds.xs("single", level="strategy")
    assert_close(found["rows_per_second"], speeds)
    assert_close(found["speedup"], speedups)
    assert_close(found["efficiency"], speedups / [1 + (strategy == "ddp") for _, strategy in speedups.index])
    spans = logs.groupby("job")["seconds"].diff().fillna(logs["seconds"])
    totals = logs.assign(span=spans, waited=spans * logs["waiting_share"]).groupby([*KEYS, "job"]).sum()
    assert_close(found["waiting_share"], (totals["waited"] / totals["span"]).groupby(KEYS).mean())


def test_best_weights(table, frames):
    logs, found = frames[1], table("--weights", "best")
    best = logs.loc[logs.groupby("job")["val/accuracy"].idxmax()]

    assert (best["step"] < 12).any()
    for metric in ("val/accuracy", "val/loss"):
        assert_close(found[f"{metric} mean"], best.groupby(KEYS)[metric].mean())
    assert not any(column.startswith("test/") for column in found)


@pytest.mark.parametrize(
    ("target", "query"),
    [("val/accuracy=0.5", "`val/accuracy`>=0.5"), ("val/loss=2", "`val/loss`<=2"), ("val/f1=0.4", "`val/f1`>=0.4")],
)
def test_target(table, frames, target, query):
    first = frames[1].query(query).groupby([*KEYS, "job"])[["step", "seconds"]].first()
    found = table("--target", target)

    assert found["reached"].sum() == len(first) > 0
    assert_close(found[["steps_to_target", "seconds_to_target"]].dropna(), first.groupby(KEYS).mean())


def test_the_chart_has_one_mean_curve_for_settings_with_equal_weights(swept, frames):
    lines = charts.curves(Results(load([swept])), "val/loss", "step").lines
    expected = frames[1].query("strategy == 'ddp'").groupby(["scaling", "step"])["val/loss"].agg(["mean", "std"])

    assert {line.label for line in lines} == {"scaling=batch_only", "scaling=linear"}
    for line in lines:
        drawn = pd.DataFrame({"mean": line.mean, "std": line.std}, line.x)
        assert_close(drawn, expected.loc[line.label.removeprefix("scaling=")])


def test_the_answer_names_the_rule_and_says_that_the_strategy_did_not_matter(command, swept, frames):
    means = frames[0].groupby("scaling")["val/accuracy"].mean()
    text = command("compare", swept).stdout

    may_be_noise = "within the seeds' noise" in text
    assert f"scaling={means.idxmax()} {'has the best mean' if may_be_noise else 'is best'}" in text
    assert f"scaling={means.idxmax()} leads" in text and f"by {means.max() - means.min():.2g}" in text
    assert "strategy made no difference" in text
    speeds = frames[0].groupby(KEYS)["speed"].mean()[means.idxmax()]
    assert f"strategy=ddp ran at {speeds['ddp'] / speeds['single']:.2f}×" in text


def test_the_answer_tells_an_asynchronous_server_from_its_strategy(command, train, made):
    server = [*SHORT, "strategy=parameter_server", "trainer.nodes=2"]
    sync, stale = (train(*server, f"strategy.mode={mode}").folder for mode in ("sync", "async"))

    assert (
        "Except with strategy.mode=async, strategy made no"
        in command("compare", made["single"].folder, sync, stale).stdout
    )
    runs = load([made["single"].folder, stale])
    assert {row.labels["strategy.mode"] for row in Results(runs).settings} == {"", "async"}


def test_a_shared_curve_names_both_layouts(made):
    (line,) = charts.curves(Results(load([made["single"].folder, made["ddp"].folder])), "train/loss", "step").lines

    assert "strategy=single" in line.label and "strategy=ddp" in line.label


def test_a_leader_within_the_noise_is_also_set_against_one_that_it_clearly_leads(invent):
    rows = {"best": (0.91, 0.92, 0.93), "near": (0.89, 0.92, 0.93), "far": (0.7, 0.7, 0.7)}
    found = invent([([f"+a={a}", f"seed={seed}"], row[seed]) for a, row in rows.items() for seed in range(3)])

    assert "near" in found["answer"][1] and "far by 0.22" in found["answer"][2]
    assert found["results"][2]["val/accuracy std"] == 0


@pytest.mark.parametrize("others", [[0.89, 0.90, 0.92], [0.86, 0.88, 0.89], [0.5, 0.6, 0.55]])
def test_noise_is_told_as_by_a_t_test(invent, others):
    best = [0.91, 0.92, 0.93]
    scores = [([f"+a={a}", f"seed={seed}"], row[seed]) for a, row in enumerate((best, others)) for seed in range(3)]

    headline, margin, *_ = invent(scores)["answer"]
    assert ("noise" in margin) == ("is best" not in headline) == (stats.ttest_ind(best, others).pvalue > 0.05)
    assert [critical_t(n) for n in (2, 4, 30)] == pytest.approx(stats.t.ppf(0.975, [2, 4, 30]), rel=0.01)


@pytest.mark.parametrize("diverged", [None, float("nan")])
def test_a_copy_counts_once_and_a_diverged_seed_as_failed(invent, diverged):
    steady = [(["+a=steady", f"seed={seed}"], score) for seed, score in ((0, 0.6), (0, 0.6), (1, 0.8))]
    found = invent([(["+a=risky", "seed=0"], 0.99), (["+a=risky", "seed=1"], diverged), *steady])["results"]

    assert [(row["a"], row["count"], row["failed"]) for row in found] == [("steady", 2, 0), ("risky", 1, 1)]
    assert found[0]["val/accuracy mean"] == pytest.approx(0.7)


def test_runs_that_were_typed_alike_and_differ_are_told_apart(made):
    one, other = load([made["single"].folder, made["seed"].folder])
    other.settings["optimizer.momentum"] = 0.125

    assert [row.labels["optimizer.momentum"] for row in Results([one, other]).settings].count("0.125") == 1


def test_seeds_that_ran_other_code_are_not_averaged(made):
    runs = load([made["single"].folder, made["seed"].folder])
    assert len(Results(runs).settings) == 1
    for run, code in zip(runs, "ab", strict=True):
        run.summary["sources"] = {"net": {"file": "net.py", "hash": code}}

    assert {row.name for row in Results(runs).settings} == {"net.py (hash)=a", "net.py (hash)=b"}


def test_a_numeric_key_gets_the_metric_against_its_values(invent):
    invent([([f"+lr={lr}", "seed=0"], score) for lr, score in (("0.1", 0.7), ("1e-3", 0.5), ("0.01", 0.9))])
    (line,) = charts.against_key(Results(load(["sweep"])), "lr").lines

    assert (line.x, line.mean) == ((0.001, 0.01, 0.1), (0.5, 0.9, 0.7))


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("t.csv", b"'=a_b|$\\x$<b>,1,0,0.9,"),
        ("t.md", rb"| =a_b\|\$\\x\$\<b\> | 1 | 0 | 0.9 | - |"),
        ("t.tex", rb"=a\_b\textbar{}\$\textbackslash{}x\$\textless{}b\textgreater{} & 1 & 0 & 0.9 & - \\"),
        ("f.svg", rb"a==a_b|$\x$&lt;b&gt;</text>"),
        ("f.pdf", b"%PDF"),
        ("f.png", b"PNG"),
    ],
)
def test_values_stay_text_in_each_format(invent, file, expected):
    flag = "--table" if file.startswith("t") else "--figure"
    invent([([r"+a==a_b|$\x$<b>", "seed=0"], 0.9), (["+a=plain", "seed=0"], 0.5)], flag, file)

    assert expected in Path(file).read_bytes()
    assert not file.endswith("png") or Image.open(file).width > 1000
