import pytest
import torch

from tests.support.runs import ddp
from tests.support.user_code.faulty.diagnosis_parts import SERVER, SMALL, Line, Root, part, rows

STEPS = [*SMALL, "trainer.max_steps=4", "trainer.checkpoint_every_n_steps=1"]
LAYOUTS = [
    pytest.param(ddp(2), id="ddp"),
    pytest.param([*ddp(2), "parity=fast"], id="fast", marks=pytest.mark.slow),
    pytest.param([*SERVER, "strategy.servers=2"], id="servers"),
]


def assert_stopped_at_the_second_step(result, layout):
    # A parameter server gives a slice to whichever worker is free.
    assert ("in slice 1 on replica 1," if "strategy=ddp" in layout else "in slice 1 on ") in result.stderr
    assert "the training rows 12, 13, 14, 15.\n" in result.stderr
    assert result.stderr.count("is not finite") == 1
    saved = [torch.load(path, weights_only=True) for path in result.folder.rglob("*.ckpt")]
    assert {checkpoint["global_step"] for checkpoint in saved} == {1}
    assert all(tensor.isfinite().all() for checkpoint in saved for tensor in checkpoint["state_dict"].values())
    assert not (result.folder / "weights.pt").exists()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_with_a_nan_loss_stops_every_process(train, layout):
    result = train(*layout, *STEPS, *part("data", rows, marked=13), *part("model", Line), code=1)
    assert "The loss is not finite (nan) at step 2" in result.stderr
    assert_stopped_at_the_second_step(result, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_nan_gradient_under_a_finite_loss_is_traced_to_its_slice(train, layout):
    result = train(*layout, *STEPS, *part("data", rows, marked=13, mark=0), *part("model", Root), code=1)
    assert "The gradient of scale is not finite at step 2" in result.stderr
    assert_stopped_at_the_second_step(result, layout)


@pytest.mark.slow
def test_an_asynchronous_run_names_the_rows_too(train):
    data = part("data", rows, marked=13, mark=0)
    result = train(*SERVER, "strategy.mode=async", *STEPS, *data, *part("model", Root), code=1)
    assert "The gradient of scale is not finite" in result.stderr
    assert "the training rows 12, 13, 14, 15.\n" in result.stderr


@pytest.mark.slow
def test_a_nan_is_not_restarted(train):
    data = part("data", rows, marked=13)
    result = train(*STEPS, "trainer.max_restarts=2", *data, *part("model", Line), code=1)
    assert result.stderr.count("is not finite") == 1
