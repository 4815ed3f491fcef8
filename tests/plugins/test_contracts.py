"""The built-in choices pass the suites that plugin authors inherit, and faulty parts fail them."""

import itertools

import pytest
from torch import nn

from runner import testing
from tests.support.plugin_parts import choices


def each(*names):
    @pytest.fixture(autouse=True, params=names)
    def choose(self, request):
        self.choice = request.param

    return choose


class TestModels(testing.ModelContract):
    choose = each("linear", "mlp", "cnn", "resnet")


class TestDigits(testing.DataContract):
    choice = "digits"


class TestPoints(testing.DataContract):
    choice = "points"


class TestClassification(testing.TaskContract):
    choice = "classification"


class TestRegression(testing.TaskContract):
    choice, overrides = "regression", ("data=points",)


class TestScaling(testing.ScalingContract):
    choose = each(*choices("scaling"))


class TestSchedulers(testing.SchedulerContract):
    choose = each(*choices("scheduler"))


@pytest.mark.slow
class TestSharding(testing.ShardingContract):
    choose = each("auto", "data", "off")


@pytest.mark.slow
class TestStrategies(testing.StrategyContract):
    choose = each(*choices("strategy"))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.calls = 0

    def forward(self, rows):
        self.calls += 1
        return super().forward(rows.flatten(1)) / self.calls


def decaying():
    calls = itertools.count(1)
    return lambda step: 1 / next(calls)


@pytest.mark.parametrize(
    ("suite", "choice", "target", "test"),
    [
        (testing.ModelContract, "mlp", "Counting", "test_the_state_dict_holds_all_that_training_changes"),
        (testing.SchedulerContract, "constant", "decaying", "test_depends_on_the_step_alone"),
    ],
)
def test_hidden_state_fails_the_suite(suite, choice, target, test):
    contract = suite()
    contract.choice, contract.overrides = choice, [f"{suite.group}._target_={__name__}.{target}"]
    with pytest.raises(AssertionError):
        getattr(contract, test)()
