"""The memory of a process and all its descendants, in MB."""

import contextlib
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil


class MemoryUsage(NamedTuple):
    pss_mb: float = 0.0
    anonymous_mb: float = 0.0
    # PSS splits a library's pages with every process that maps it, the simulated camera included.
    # This counts them whole, and once, as on a board that runs nothing else.
    standalone_mb: float = 0.0

    def __str__(self) -> str:
        return "{:.0f} / {:.0f} / {:.0f}".format(*self)


HEADING = "MB: PSS / anonymous / standalone"


def _read_rollup_mb(process: psutil.Process) -> dict[str, float]:
    text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return {name: int(kb) * 1.024e-3 for name, kb in re.findall(r"(\w+): +(\d+) kB", text)}


def measure_process_tree(pid: int) -> MemoryUsage:
    rollups = []
    parent = psutil.Process(pid)
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.Error, OSError):  # it has just ended
            # Until its exec, a child shows its parent's own memory.
            if process is parent or process.cmdline() != process.parent().cmdline():
                rollups += filter(None, [_read_rollup_mb(process)])
    anonymous_mb = sum(each["Anonymous"] for each in rollups)
    files_mb = max((each["Rss"] - each["Anonymous"] for each in rollups), default=0)
    return MemoryUsage(sum(each["Pss"] for each in rollups), anonymous_mb, anonymous_mb + files_mb)


class PeakMemory:
    """Samples from now until it is closed, since the kernel records no peak of these values."""

    def __init__(self, pid: int, interval_s: float = 0.05) -> None:
        self.peak = MemoryUsage()
        self._closing = threading.Event()
        self.cpu_s = 0.0  # spent on sampling
        self._thread = threading.Thread(target=self._run, args=(pid, interval_s), daemon=True)
        self._thread.start()

    def _run(self, pid: int, interval_s: float) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while not self._closing.wait(interval_s):
                self.peak = MemoryUsage(*map(max, self.peak, measure_process_tree(pid)))
                self.cpu_s = time.thread_time()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
