"""The layouts that a case runs on. A further strategy is added here."""

import pytest

from tests.support.runs import ddp


def parameter_server(workers, servers=1):
    return ["strategy=parameter_server", f"trainer.nodes={workers}", f"strategy.servers={servers}"]


def fsdp(replicas):
    return ["strategy=fsdp", f"trainer.nodes={replicas}"]


def layouts(replicas):
    """Each strategy's overrides for `replicas` processes that compute slices, as pytest parameters."""
    return [
        pytest.param(["strategy=single"], id="single", marks=pytest.mark.slow),
        pytest.param(ddp(replicas), id=f"ddp-{replicas}"),
        pytest.param([*ddp(replicas), "parity=fast"], id=f"ddp-fast-{replicas}", marks=pytest.mark.slow),
        pytest.param(fsdp(replicas), id=f"fsdp-{replicas}", marks=pytest.mark.slow),
        pytest.param(parameter_server(replicas, servers=2), id=f"servers-2x{replicas}", marks=pytest.mark.slow),
    ]


def on_layouts(replicas):
    """Runs a test once for each layout, which it takes as the argument `layout`."""
    return pytest.mark.parametrize("layout", layouts(replicas))
