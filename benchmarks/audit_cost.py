"""The share of 1,000 steps that goes to the audit: python -m benchmarks.audit_cost

Two whole runs differ by more than the share itself, so the audit's own calls are timed inside one run.
"""

import sys
import time
from collections.abc import Callable
from functools import wraps
from itertools import product
from typing import Any

from benchmarks.common import records, runs, show_heading, show_row, summary, verdict
from benchmarks.speed import workloads
from runner.plugins.strategies import Single

STEPS = 1000
LARGEST_SHARE = 0.01


class Timed(Single):
    """Adds to the summary the seconds of the audits, and of the checks at every step."""

    def run(self, experiment: Any) -> None:
        from runner.engine import SlicedStrategy, fit
        from runner.engine.audit.auditor import Auditor
        from runner.engine.step.mutations import ParameterMutations

        self._seconds, self._depth = {"audit_seconds": 0.0, "check_seconds": 0.0}, 0
        Auditor._audit = self._timing(Auditor._audit, "audit_seconds")
        checks = (ParameterMutations, "_watch"), (ParameterMutations, "_check"), (Auditor, "_note_changes")
        for owner, name in checks:
            setattr(owner, name, self._timing(getattr(owner, name), "check_seconds"))
        strategy = SlicedStrategy(experiment)
        strategy.summary = lambda: self._seconds
        fit(strategy)

    def _timing(self, function: Callable[..., Any], key: str) -> Callable[..., Any]:
        @wraps(function)
        def timed(*arguments: Any) -> Any:
            self._depth, began = self._depth + 1, time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self._depth -= 1
                self._seconds[key] += 0 if self._depth else time.perf_counter() - began

        return timed


class Guarded(Timed):
    """Has the model checked at every step, as one of a user's own classes is."""

    def run(self, experiment: Any) -> None:
        experiment.slice_runner.auditing.__self__._may_write = True
        super().run(experiment)


def main() -> int:
    shares = []
    show_heading("Model", "1,000 steps (s)", "Audits", "Checks at every step")
    with runs() as train:
        for name, kind in product(("MLP", "CNN"), ("built in", "a user's")):
            job = [*workloads()[name][:-1], f"trainer.max_steps={STEPS}", "debug.eval_slices=1"]
            folder = train(
                *job, f"strategy._target_=benchmarks.audit_cost.{'Timed' if kind == 'built in' else 'Guarded'}"
            )
            seconds = records(folder)[-1]["seconds"]
            parts = [summary(folder)[key] / seconds for key in ("audit_seconds", "check_seconds")]
            shares.append(sum(parts))
            show_row([f"{name}, {kind}", f"{seconds:.1f}", *(f"{part:.2%}" for part in parts)])
    return verdict(max(shares) < LARGEST_SHARE, f"an audit that costs under {LARGEST_SHARE:.0%}")


if __name__ == "__main__":
    sys.exit(main())
