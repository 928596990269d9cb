"""The suite's xdist scheduler, on a generated project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TEST_MODULE = """
import os, pathlib, pytest

@pytest.mark.parametrize("index", range({test_count}))
def test_record_policy(index):
    path = pathlib.Path(__file__).with_name(f"{{index}}.policy")
    path.write_text(str(os.sched_getscheduler(0)))
"""


@pytest.mark.parametrize(
    ("simulated_count", "real_time_count", "uses_background_worker"),
    [(2, 20, True), (1, 1, False), (0, 4, False)],
)
def test_all_tests_run_and_only_simulated_ones_at_idle_priority(
    tmp_path, simulated_count, real_time_count, uses_background_worker
):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    for name, test_count in (("control", simulated_count), ("service", real_time_count)):
        (directory := tmp_path / "tests" / name).mkdir(parents=True)
        if test_count:
            (directory / f"test_{name}.py").write_text(TEST_MODULE.format(test_count=test_count))
    command = [sys.executable, "-m", "pytest", "-n3", "--dist=loadgroup", "--basetemp=temporary"]
    command += ["-p", "xdist.plugin", "-p", "pytest_timeout"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    simulated, real_time = (
        [int(path.read_text()) for path in tmp_path.glob(f"tests/{name}/*.policy")]
        for name in ("control", "service")
    )
    assert real_time == [os.SCHED_OTHER] * real_time_count
    assert len(simulated) == simulated_count
    assert (os.SCHED_IDLE in simulated) == uses_background_worker
