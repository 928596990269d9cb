"""Slows a process and its children to a Raspberry Pi 4's speed, with SIGSTOP and SIGCONT.

Board speed is the duty cycle at which one update of `cv2.TrackerVit` takes 49 ms, opencv_zoo's
figure for that board. It simulates the processor's speed only, and not its caches, disk or cores.
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import deque

import psutil

_PERIOD_S = 0.01
_RESCAN_PERIODS = 50  # between searches for new children
_BOARD_UPDATE_S = 0.049
_PROBE_PERIOD_S = 1.0
_PROBE_COUNT = 5


class Throttle:
    """Runs in a process of its own, so that the simulator's threads cannot delay its signals."""

    def __init__(self, pid: int, board_speed: float) -> None:
        """Returns once process `pid` runs at `board_speed` times the board's speed."""
        from testing.dataset_paths import SHARED_DIRECTORY

        network = SHARED_DIRECTORY / "peers/object_tracking_vittrack_2023sep.onnx"
        self._process = subprocess.Popen(
            [sys.executable, "-I", __file__, str(pid), str(board_speed), network],
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENCV_LOG_LEVEL": "ERROR"},
        )
        assert self._process.stdout
        assert self._process.stdout.readline(), f"cannot run {network}"

    def close(self) -> float:
        """Restore full speed, and return the mean duty cycle."""
        self._process.terminate()
        return float(self._process.communicate()[0])


class _SpeedProbe:
    """Keeps timing the tracker, since a shared host's speed changes by the minute."""

    def __init__(self, network: str, board_speed: float) -> None:
        import cv2
        import numpy as np

        cv2.setNumThreads(1)
        parameters = cv2.TrackerVit.Params()
        parameters.net = network
        self._tracker = cv2.TrackerVit.create(parameters)
        self._image = np.random.default_rng(0).integers(0, 255, (480, 640, 3), np.uint8)
        self._board_speed = board_speed
        self._durations_s: deque[float] = deque(maxlen=_PROBE_COUNT)
        self.duty_cycles: list[float] = []
        for _ in range(2 * _PROBE_COUNT):  # the first half are warm-up runs
            self._time_update()
        del self.duty_cycles[:-1]
        threading.Thread(target=self._run, daemon=True).start()

    def _time_update(self) -> None:
        self._tracker.init(self._image, (280, 160, 80, 160))
        start_s = time.thread_time()
        self._tracker.update(self._image)
        self._durations_s.append(time.thread_time() - start_s)
        duty_cycle = statistics.median_low(self._durations_s) / _BOARD_UPDATE_S
        self.duty_cycles.append(min(self._board_speed * duty_cycle, 1.0))

    def _run(self) -> None:
        while True:
            time.sleep(_PROBE_PERIOD_S)
            self._time_update()


def _send_signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _run_duty_cycle(root: psutil.Process, probe: _SpeedProbe) -> None:
    """Sleeps overshoot, so each stop lasts until the mean duty cycle is exact."""
    pids: list[int] = []
    owed_stop_s = 0.0
    try:
        while root.status() != psutil.STATUS_ZOMBIE:
            pids = [root.pid, *(child.pid for child in root.children(recursive=True))]
            duty_cycle = probe.duty_cycles[-1]
            for _ in range(_RESCAN_PERIODS):
                continued_s = time.monotonic()
                _send_signal(pids, signal.SIGCONT)
                time.sleep(duty_cycle * _PERIOD_S)
                _send_signal(pids, signal.SIGSTOP)
                stopped_s = time.monotonic()
                owed_stop_s += (stopped_s - continued_s) * (1 / duty_cycle - 1)
                time.sleep(min(max(owed_stop_s, 0), 2 * _PERIOD_S))
                owed_stop_s -= time.monotonic() - stopped_s
    finally:
        _send_signal(pids, signal.SIGCONT)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    speed_probe = _SpeedProbe(sys.argv[3], float(sys.argv[2]))
    with contextlib.suppress(PermissionError):
        os.nice(-10)  # for this thread alone
    print("ready", flush=True)
    with contextlib.suppress(psutil.NoSuchProcess, SystemExit):
        _run_duty_cycle(psutil.Process(int(sys.argv[1])), speed_probe)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(statistics.mean(speed_probe.duty_cycles), flush=True)
    os._exit(0)  # the probe's thread may be inside OpenCV
