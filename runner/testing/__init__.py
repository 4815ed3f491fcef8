"""The contract suites: pytest base classes, one for each kind of plugin.

class TestMine(ModelContract):
    choice = "mine"
"""

import pytest

pytest.register_assert_rewrite("runner.testing.base", "runner.testing.layouts", "runner.testing.parts")
pytest.register_assert_rewrite("runner.testing.rates")

from runner.testing.layouts import ShardingContract, StrategyContract  # noqa: E402
from runner.testing.parts import DataContract, ModelContract, TaskContract  # noqa: E402
from runner.testing.rates import ScalingContract, SchedulerContract  # noqa: E402

__all__ = [
    "DataContract",
    "ModelContract",
    "ScalingContract",
    "SchedulerContract",
    "ShardingContract",
    "StrategyContract",
    "TaskContract",
]
