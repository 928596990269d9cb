"""The detector's timeouts, on a fake clock."""

import threading
from types import SimpleNamespace

import pytest

from firmware_app.detection import worker
from testing.daemon_harness import wait_until


@pytest.mark.parametrize(
    ("step_s", "step_count", "cpu_step_s", "expected"),
    [
        (0.1, 140, 0, None),
        (0.1, 160, 0, "has been blocked"),
        (0.1, 160, 0.001, "processor is overloaded"),
        (60, 1, 0, None),  # the whole process was stopped
    ],
)
def test_a_long_run_is_reported_by_its_cause(monkeypatch, step_s, step_count, cpu_step_s, expected):
    clock = SimpleNamespace(now_s=1.0, cpu_s=0.0, pthread_getcpuclockid=lambda _: 0)
    clock.monotonic = lambda: clock.now_s
    clock.clock_gettime = lambda _: clock.cpu_s
    monkeypatch.setattr(worker, "time", clock)
    started, released = threading.Event(), threading.Event()
    detector = SimpleNamespace(process_request=lambda _: started.set() or released.wait())
    runner = worker.DetectorWorker(detector)
    runner.start()
    runner.submit_request(runner, SimpleNamespace(trigger="acquire"))
    started.wait()
    for _ in range(step_count):
        clock.now_s += step_s
        clock.cpu_s += cpu_step_s
        fault = runner.fault
    released.set()
    runner.close()
    assert expected in fault if expected else fault is None
    wait_until(lambda: runner.run_counts)
    assert runner.fault is None
