import pytest

from benchmarks.peers.programs import Peer


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Lightning", "bare"])
def test_a_peer_trains_on_all_its_replicas_at_each_turn_and_then_ends(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with Peer(kind, [["trainer.max_steps=12"], ["model=cnn", "trainer.max_steps=11"]], 2, tmp_path) as peer:
        for job in (1, 0, 1):
            peer.step_seconds(job)
        peer.wait()

    assert peer.reported("replicas") == [2, 2, 2]
    assert len(peer.reported("step_seconds")) == 3
