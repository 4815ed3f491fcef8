import pytest

from tests.support.devices import GPU
from tests.support.user_code import graph_parts
from tests.support.user_code.parts import own

# 150 rows end an epoch with 22, in 2 slices.
STEPS = [
    "batch.size=64",
    "batch.slices=8",
    "batch.slicing=step",
    "trainer.max_steps=14",
    "trainer.log_every_n_steps=1",
    "optimizer=adam",
    "optimizer.lr=0.01",
]


@pytest.fixture
def graphed(train):
    """Trains a model on a GPU with graphs, as by default, and with each slice's whole step in one."""

    def graphed(model, *overrides, code=0, data=None, **arguments):
        rows = own("data", graph_parts.rows, **(data or {}))
        return train(own("model", model, **arguments), rows, GPU, *STEPS, *overrides, code=code)

    return graphed
