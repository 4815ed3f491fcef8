"""A seeded property test: models with unusual parameters train as in a plain loop, under every optimizer in torch."""

import inspect
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tests.support.oracle import batches
from tests.support.runs import ddp
from tests.support.user_code import parts
from tests.support.user_code.drawn_models import FEATURES, SCHEDULERS, STEPS, Drawn
from tests.support.user_code.parts import own


def subclasses(module, base):
    found = {name: kind for name, kind in vars(module).items() if inspect.isclass(kind) and issubclass(kind, base)}
    return {name: kind for name, kind in found.items() if kind is not base and not name.startswith("_")}


def unserved_by_torch(optimizer, form):
    """The features on which plain PyTorch raises, or gives no defined result."""
    # A fused kernel takes no complex tensor, and walks through memory as if a tensor had no gaps.
    found = {"complex", "strided"} if form == "fused" else set()
    found |= {"complex", "empty"} if optimizer in ("Adafactor", "Muon") else set()
    # LBFGS views each gradient as a vector.
    return found | ({"overlapping", "transposed", "channels_last"} if optimizer == "LBFGS" else set())


def drawn_cases():
    schedulers, draws = itertools.cycle(SCHEDULERS), random.Random(0)
    for name, kind in subclasses(torch.optim, torch.optim.Optimizer).items():
        for form in (None, *(form for form in ("foreach", "fused") if form in inspect.signature(kind).parameters)):
            features = draws.sample([one for one in FEATURES if one not in unserved_by_torch(name, form)], 6)
            features += {"SparseAdam": ["sparse"]}.get(name, ["channels_last"] * (form == "fused"))
            case = {"features": list(dict.fromkeys(features)), "optimizer": name, "form": form}
            is_quick = (name, form) in (("Adam", "fused"), ("SparseAdam", None))
            marks = () if is_quick else pytest.mark.slow
            yield pytest.param(case | {"scheduler": next(schedulers)}, id=f"{name}-{form}", marks=marks)


def plain_loop(case):
    torch.manual_seed(0)
    model = Drawn(**case)
    if "sparse" in case["features"] and case["optimizer"] != "SparseAdam":  # Most optimizers take no sparse gradient.
        model.sparse_part.sparse = False
    optimizer, scheduler = model.optimizer_and_scheduler()
    for step, (inputs, targets) in enumerate(batches(parts.points()["train"], 16, STEPS)):

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs.double()), targets)
            loss.backward()
            return loss

        optimizer.step(closure)
        scheduler.step(*[step // 2] * isinstance(scheduler, ReduceLROnPlateau))
    return dict(model.state_dict())


def test_every_scheduler_and_feature_is_drawn():
    cases = [one.values[0] for one in drawn_cases()]
    assert {case["scheduler"] for case in cases} == subclasses(torch.optim.lr_scheduler, LRScheduler).keys()
    assert {feature for case in cases for feature in case["features"]} == set(FEATURES)


@pytest.mark.parametrize("case", list(drawn_cases()))
def test_as_a_plain_loop(train, case):
    experiment = [own("model", Drawn, **case), own("data", parts.points), "trainer.precision=64", "batch.size=16"]
    experiment += ["batch.shuffle=false", "batch.slices=4", f"trainer.max_steps={STEPS}"]
    expected = plain_loop(case)
    for slicing in ("step", "networks"):
        one, two = (train(*experiment, f"batch.slicing={slicing}", *layout) for layout in ([], ddp(2)))
        # In float64 the two differ only in the order of sums, which an adaptive optimizer magnifies a little.
        torch.testing.assert_close(dict(one.weights), expected, rtol=0, atol=1e-9)
        assert (one.fingerprint, one.summary["exact"]) == (two.fingerprint, True), one.summary["inexact_because"]
