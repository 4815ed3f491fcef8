import subprocess
import sys

import pytest

from tests.support.runs import REPOSITORY


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")
def test_a_few_seeded_faults_change_nothing():
    command = [sys.executable, "-m", "benchmarks.soak", "--faults", "6", "--store-faults", "1", "--jobs", "1"]
    soak = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=600, check=False)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert "7 of 7 faults landed" in soak.stdout
