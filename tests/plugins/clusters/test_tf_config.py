"""What TF_CONFIG may say. Nothing here trains."""

import pytest

from runner.plugins.clusters.tf_config import read
from tests.support.stand_ins.clusters import free_addresses, tf_config

A, B, C = free_addresses(3)
LISTED = {"ps": [A], "worker": [B, C]}
SERVED = "strategy=parameter_server"

REFUSALS = {
    "evaluator": (tf_config({**LISTED, "evaluator": ["127.0.0.1:1"]}, "evaluator"), [SERVED], "an evaluator"),
    "bad JSON": ("{'cluster': 1}", [SERVED], "TF_CONFIG is not valid JSON"),
    "no object": ("[]", [SERVED], 'no "cluster" object'),
    "index too high": (tf_config(LISTED, "worker", 2), [SERVED], "index 2, which is out of range"),
    "negative index": (tf_config(LISTED, "worker", -1), [SERVED], "index -1, which is out of range"),
    "unlisted role": (tf_config(LISTED, "chief"), [SERVED], "type 'chief'"),
    "misspelt role": (tf_config({"ps": [A], "workers": [B]}, "ps"), [SERVED], "unknown role workers"),
    "listed twice": (tf_config({"ps": [A], "worker": [B, A]}, "ps"), [SERVED], f"{A} twice, for ps 0 and worker 1"),
    "no port": (tf_config({"ps": [A], "worker": ["localhost"]}, "ps"), [SERVED], "worker 0 the address 'localhost'"),
    "no worker": (tf_config({"ps": [A]}, "ps"), [SERVED], "lists no worker"),
    "nodes": (tf_config(LISTED, "ps"), [SERVED, "trainer.nodes=3"], "trainer.nodes=3 is set, and TF_CONFIG gives 2"),
    "one node": (tf_config(LISTED, "worker"), [SERVED, "trainer.nodes=1"], "trainer.nodes=1 is set"),
    "servers": (tf_config(LISTED, "ps"), [SERVED, "strategy.servers=2"], "strategy.servers=2 is set"),
    "servers for ddp": (tf_config(LISTED, "ps"), ["strategy=ddp"], "Set strategy=parameter_server"),
    "port": (tf_config(LISTED, "ps"), [SERVED, "cluster.port=70000"], "cluster.port"),
}


@pytest.mark.parametrize(("text", "overrides", "named"), REFUSALS.values(), ids=REFUSALS)
def test_a_wrong_description_is_refused_by_name(train, monkeypatch, text, overrides, named):
    monkeypatch.setenv("TF_CONFIG", text)
    refused = train(*overrides, "trainer.timeout=5", code=2)
    assert named in refused.stderr
    assert not refused.folder.exists()


@pytest.mark.parametrize("text", ["", " ", "{}"])
def test_an_empty_description_is_no_cluster(text):
    assert read({"TF_CONFIG": text}, {}) is None


def test_servers_come_first_and_the_chief_is_a_worker():
    placement = read({"TF_CONFIG": tf_config({"worker": [A], "chief": [B], "ps": [C]}, "worker")}, {})
    assert placement.tasks == [f"ps 0 at {C}", f"chief 0 at {B}", f"worker 0 at {A}"]
    assert placement.index == 2
    assert placement.counts == {"trainer.nodes": 2, "strategy.servers": 1}
    assert placement.bind == "127.0.0.1"
