"""Each case has one fingerprint on every layout and across a resume, or is nowhere exact, for a cause that is named."""

from typing import NamedTuple

import pytest

from tests.support.devices import GPU
from tests.support.layouts import parameter_server
from tests.support.runs import ddp
from tests.support.user_code import zoo
from tests.support.user_code.parts import Plain, choice, own

# Three steps an epoch, so that the resume begins inside the second.
STEPS = ["batch.size=16", "batch.slices=4", "trainer.max_steps=8", "optimizer.lr=0.05", "trainer.timeout=60"]


class Case(NamedTuple):
    model: object = Plain
    arguments: dict = {}  # noqa: RUF012
    data: object = zoo.rows
    data_arguments: dict = {}  # noqa: RUF012
    optimizer: object = None
    callback: object = None
    more: tuple = ()
    cause: str | None = None

    def overrides(self, slicing="step"):
        found = [own("model", self.model, **self.arguments), own("data", self.data, **self.data_arguments)]
        if self.optimizer:
            found.append(own("optimizer", self.optimizer, lr=0.05))
        if self.callback:
            found.append(choice("callbacks", {"own": {"_target_": f"{zoo.__name__}.{self.callback.__name__}"}}))
        return [*found, *STEPS, f"batch.slicing={slicing}", *self.more]


def augmented(kind, **more):
    return Case(data=zoo.augmented, data_arguments={"kind": kind}, **more)


WORKERS = ("trainer.loader_workers=1",)
SOUND = {
    "batch norm and dropout": Case(zoo.Normalised),
    "spectral and weight norm": Case(zoo.Reparametrised),
    "lstm": Case(zoo.Recurrent),
    "a cache and a kept attention map": Case(zoo.Attention),
    "a kept attention map under a callback": Case(zoo.Attention, more=("callbacks=early_stopping",)),
    "a table that grows": Case(zoo.GrowingTable),
    "counters that nothing reads": Case(zoo.KeepsStatistics),
    "the global generators": Case(zoo.DrawsGlobally),
    "activation checkpointing": Case(zoo.Checkpointed),
    "a counter in a buffer": Case(zoo.Tally),
    "augmentation": augmented("global generator"),
    "cached rows": augmented("cached"),
    "memoised rows": augmented("memoised"),
    "data that reads the epoch": Case(data=zoo.Module, data_arguments={"reads_epoch": True}, more=WORKERS),
}
SERVED = {
    "a teacher by assigning data": Case(zoo.Teacher),
    "a teacher through data": Case(zoo.Teacher, {"how": "data"}),
    "a teacher that starts late": Case(zoo.Teacher, {"how": "lerp", "first_step": 3}),
    "a teacher that starts late through data": Case(zoo.Teacher, {"how": "data", "first_step": 3}),
    "weights clamped in place": Case(zoo.Clamps),
    "max_norm": Case(zoo.MaxNorm),
    "prototypes": Case(zoo.Prototypes),
    "a noisy optimizer": Case(optimizer=zoo.Langevin),
    "an optimizer's attributes": Case(optimizer=zoo.CountsItsSteps),
    "an optimizer inside another": Case(optimizer=zoo.Lookahead),
    "a hook halves the data's noise": Case(data=zoo.Module, callback=zoo.HalvesTheNoise),
    "the same with loader workers": Case(data=zoo.Module, callback=zoo.HalvesTheNoise, more=WORKERS),
    "a hook halves a global": augmented("global generator", callback=zoo.HalvesAGlobal, more=WORKERS),
    "a callback's counter": Case(callback=zoo.Decays),
}
NAMED = {
    "a module's generator": Case(zoo.OwnGenerator, cause="model.generator"),
    "a counter that ramps": Case(zoo.Ramps, cause="model.calls"),
    "a nested counter that matters late": Case(zoo.SwitchesLate, cause="model.state['progress'][0]"),
    "a counter on the class": Case(zoo.CountsOnItsClass, cause="CountsOnItsClass.count"),
    "a global generator": Case(zoo.DrawsFromAGlobal, cause="zoo.GLOBAL_GENERATOR"),
    "a queue": Case(zoo.Queue, cause="model.negatives"),
    "a scale from the first batch": Case(zoo.ScalesByItsFirstBatch, cause="model.scale"),
    "a recurrent state": Case(zoo.CarriesItsState, cause="model.hidden"),
    "an iterator": Case(zoo.HoldsAnIterator, cause="first in the output of 1;"),
    "a list that the step reads": Case(zoo.ReadsItsList, cause="self.losses"),
    "a hook reads what a step left": Case(zoo.HookReadsTheStep, cause="self.last"),
    "a data set's generator": augmented("own generator", cause="data.train.rng"),
    "rows changed in place": augmented("in place", cause="data.train.inputs"),
    "a hook swaps a layer": Case(callback=zoo.SwapsALayer, cause="model.1"),
    "a callback's copy of the model": Case(callback=zoo.Averages, cause="Averages.average"),
}
CASES = SOUND | SERVED | NAMED


def check(run, case):
    reasons = run.summary["inexact_because"]
    assert run.summary["exact"] == (case.cause is None), reasons
    assert case.cause is None or (case.cause in reasons[0] and reasons[0] in run.stdout), reasons


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_fingerprint_or_a_named_cause(train, command, name):
    case = CASES[name]
    runs = []
    for layout in ([], ddp(2), parameter_server(2, servers=2)):
        runs.append(train(*case.overrides(), *layout))
        check(runs[-1], case)
    assert "Slicing changes the objective" not in runs[0].output or name in ("a queue", "prototypes") or case.cause
    half = train(*case.overrides(), "trainer.max_steps=4")
    resumed = command(f"resume={half.folder}", "trainer.max_steps=8", folder=half.folder)
    assert resumed.summary["exact"] == (case.cause is None)
    assert case.cause or {run.fingerprint for run in runs} == {resumed.fingerprint}


STILL_NAMED = ("an iterator", "a data set's generator", "rows changed in place", "a callback's copy of the model")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_whole_step_may_keep_state(train, command, name):
    case = CASES[name]
    half = train(*case.overrides("networks"), *ddp(2), "trainer.max_steps=4")
    if name in (*STILL_NAMED, "a hook swaps a layer"):
        assert not half.summary["exact"]
    else:
        resumed = command(f"resume={half.folder}", "trainer.max_steps=8", "strategy=single", folder=half.folder)
        assert (resumed.fingerprint, resumed.summary["exact"]) == (train(*case.overrides("networks")).fingerprint, True)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_same_on_gpus_with_graphs_and_without(train, command, name):
    case = CASES[name]
    half = train(*case.overrides(), GPU, *ddp(1, 2), "trainer.max_steps=4")
    check(half, case)
    if case.cause is None:
        later = ["trainer.max_steps=8", *parameter_server(1), "trainer.devices=1"]
        resumed = command(f"resume={half.folder}", *later, folder=half.folder)
        eager = train(*case.overrides(), GPU, "trainer.graphs=false")
        assert (resumed.fingerprint, resumed.summary["exact"]) == (eager.fingerprint, True)
        assert "trainer.graphs=false" not in half.stderr + resumed.stderr


@pytest.mark.parametrize("name", ["counters that nothing reads", "a module's generator", "a data set's generator"])
def test_one_device_is_enough_to_tell(train, name):
    check(train(*CASES[name].overrides()), CASES[name])
