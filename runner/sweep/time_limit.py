"""The signal that submitit asks Slurm to send before a job's time limit."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from runner.launch.interruption import Interruption


@contextmanager
def saving_first(interruption: Interruption) -> Iterator[None]:
    """Let the run stop and save before submitit's own handler requeues the job, or gives it up, and raises."""
    warning = signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]

    def stop(number: int, _: object) -> None:
        interruption.number = interruption.number or number

    def requeue() -> None:
        """The handler's exception waits for the block's end, so that the logger can still finish."""
        if interruption.number == warning and callable(handler) and not raised:
            try:
                handler(warning, None)
            except BaseException as error:
                raised.append(error)

    raised: list[BaseException] = []
    handler, interruption.requeue = signal.signal(warning, stop), requeue
    # Slurm signals every process of the job, and this signal would kill ours. They inherit the block below, while
    # this thread, which is older than the block, takes the signal for this process.
    over = threading.Event()
    threading.Thread(target=over.wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [warning])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [warning])
        over.set()
        signal.signal(warning, handler)
    requeue()
    if raised:
        raise raised[0]
