import subprocess
import sys
from pathlib import Path

import pytest
from faults.user import IS_LONG


@pytest.mark.skipif(not IS_LONG, reason="It takes most of a minute. AFFSEG_LONG_TRIALS=1 runs it.")
def test_the_device_check_passes_on_the_cpu():
    """It is seldom run, and must be ready when there is a card."""
    script = Path(__file__).parents[2] / "benchmarks" / "device.py"
    command = [sys.executable, script, "--device=cpu", "--ndim=2", "--seconds=0"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| ok |") == 8
