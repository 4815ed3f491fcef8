"""Python's private names."""

import atexit
import sys
import threading


def finish_interpreter() -> None:
    """What happens when a script ends, in a process that must live on: threads are joined, and exit handlers run."""
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(JOIN_SECONDS)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()


# A pool's idle threads never end by themselves.
JOIN_SECONDS = 1
