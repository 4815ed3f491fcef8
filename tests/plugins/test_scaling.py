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
    "linear": Recipe(40, 8, 2.0, 0.5, warmup_steps=100),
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
