import pytest

from tests.support.runs import ddp, in_this_process

SHORT = ["logger=none", "trainer.accelerator=cpu", "trainer.max_steps=12", "trainer.log_every_n_steps=1"]
RUNS = {
    "single": [],
    "ddp": ddp(2),
    "fast": ["parity=fast"],
    "seed": ["seed=1"],
    "scaled": ["batch.size=32", "batch.slices=4", "scaling=batch_only", "scaling.factor=2"],
}


@pytest.fixture(scope="session")
def made(zygote, tmp_path_factory):
    """Real runs by name. Tests that change one work on a copy."""
    parent = tmp_path_factory.mktemp("compared")
    return {
        name: in_this_process([*SHORT, *overrides, f"hydra.run.dir={parent / name}"], parent / name).expect(0)
        for name, overrides in RUNS.items()
    }
