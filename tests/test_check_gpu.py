import time

import pytest

from benchmarks.gpu.check import LOG_VARIABLE, run_tests

TESTS = """
import os, time, pytest

pytestmark = pytest.mark.check_gpu

def test_fails():
    assert 1 == 2, "other bits"

def test_crashes():
    os._exit(7)

def test_hangs():
    time.sleep(600)

def test_skips():
    pytest.skip("needs more")

def test_passes():
    pass
"""


@pytest.mark.slow
def test_the_check_goes_on_after_a_failure_a_crash_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setenv(LOG_VARIABLE, "")  # So that it is taken back.
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_broken.py").write_text("import absent_module")

    found = run_tests(sorted(tmp_path.glob("test_*.py")), tmp_path, time.time() + 300, max_test_seconds=15)

    assert {test.rpartition("::")[2]: outcome for test, (outcome, _) in found.items()} == {
        "test_broken.py": "failed",
        "test_fails": "failed",
        "test_crashes": "crashed with exit status 7",
        "test_hangs": "ran out of time",
        "test_skips": "skipped: needs more",
        "test_passes": "passed",
    }
    assert "other bits" in found["test_some.py::test_fails"][1]
