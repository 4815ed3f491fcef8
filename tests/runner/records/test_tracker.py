import threading

from runner.contracts import RunInfo
from runner.records.tracker import Tracker
from tests.support.runs import DEADLINE

ASKED, RELEASED = threading.Event(), threading.Event()


class Stuck:
    def publish_table(self, run, header, rows):
        ASKED.set()
        RELEASED.wait(DEADLINE)
        return "published"


def test_a_hurried_user_does_not_wait_for_the_sweeps_table(tmp_path):
    tracker = Tracker({"_target_": f"{__name__}.Stuck"}, print)
    line = tracker.publish_table(RunInfo("id", tmp_path, {}, "name", "single"), ["job"], [[0]], hurried=ASKED.is_set)
    RELEASED.set()
    assert ASKED.is_set() and line is None
