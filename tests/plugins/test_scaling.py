import pytest

from runner.config.build import build
from runner.contracts import Recipe
from tests.support.runs import ddp
from tests.support.user_code.plugin_parts import choices

RULES = choices("scaling")
BASE = Recipe(size=10, slices=2, lr=0.5, warmup_from=0.5)
BY_FOUR = {
    "fixed": BASE,
    "batch_only": Recipe(40, 8, 0.5, 0.5),
    "linear": Recipe(40, 8, 2.0, 0.5),
    "sqrt": Recipe(40, 8, 1.0, 0.5),
}


@pytest.mark.parametrize("name", RULES)
def test_arithmetic(name):
    assert build("scaling", RULES[name] | {"factor": 1}).apply(BASE) == BASE
    assert build("scaling", RULES[name] | {"factor": 4}).apply(BASE) == BY_FOUR[name]


@pytest.mark.parametrize(
    ("rule", "rates"),
    [
        (["scaling=linear", "scaling.warmup_steps=2"], [0.1, 0.2, 0.3, 0.3]),
        pytest.param(["scaling=sqrt"], [0.1 * 3**0.5] * 4, marks=pytest.mark.slow),
        pytest.param(["scaling=batch_only"], [0.1] * 4, marks=pytest.mark.slow),
    ],
)
def test_the_factor_replays_three_replicas_on_one(train, rule, rates):
    settings = [*rule, "trainer.max_steps=4", "trainer.log_every_n_steps=1"]
    three, replay = train(*settings, *ddp(3)), train(*settings, "scaling.factor=3")
    assert three.fingerprint == replay.fingerprint
    assert (three.config["scaling"]["factor"], three.summary["global_batch"]) == (3, 192)
    assert [record["lr"] for record in three.records] == pytest.approx(rates)


def test_an_unset_warm_up_is_a_tenth_of_the_run_and_stays_when_the_run_is_made_longer(train, command):
    run = train("scaling=linear", "trainer.nodes=3", "trainer.max_steps=29", "trainer.log_every_n_steps=1")
    # One device has the factor that three would have.
    assert (run.config["scaling"]["factor"], run.config["scaling"]["warmup_steps"]) == (3, 2)
    assert [record["lr"] for record in run.records[:4]] == pytest.approx([0.1, 0.2, 0.3, 0.3])
    longer = command(f"resume={run.folder}", "trainer.max_steps=40", folder=run.folder)
    assert longer.config["scaling"]["warmup_steps"] == 2
    assert build("scaling", RULES["linear"] | {"factor": 3}).for_length(5000) == {"warmup_steps": 100}
