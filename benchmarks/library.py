"""CPU time of `Follower.update` and of the daemon's frame, and the latency of `/api/events`."""

import contextlib
import itertools
import json
import tempfile
import time
from http.client import IncompleteRead
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import click
import numpy as np

from firmware_app import Follower
from firmware_app.camera.files import VideoReader
from firmware_app.evaluation.report import format_table
from testing.daemon_harness import TOKEN, DaemonHarness
from testing.dataset_paths import SHARED_DIRECTORY

CLIPS = {
    "One walker, 640x480": "otb/David3/video.mp4",
    "A crowd, 1920x1080": "clips/ADL-Rundle-6/video.mp4",
}
_WARM_UP_FRAMES = 30
# Runs in the daemon. Logs the loop thread's CPU time for each frame.
TIMING_PRELUDE = """
import os, time
from firmware_app.cli import main as cli
os.environ.update(cli.ENVIRONMENT)
from firmware_app.service.loop import FrameLoop
run_iteration, out = FrameLoop.run_iteration, open("{directory}/costs", "w", buffering=1)
def run_timed(self, faults):
    start_s, frames = time.thread_time(), self._runtime.frame_count
    run_iteration(self, faults)
    if self._runtime.frame_count > frames: print(time.thread_time() - start_s, file=out)
FrameLoop.run_iteration = run_timed
from firmware_app.status import Status
serialize = Status.serialize_subject
Status.serialize_subject = lambda self: {{"decided_s": time.monotonic()}} | serialize(self)
"""


def measure_update_ms(clip: Path) -> float:
    costs_s = []
    with Follower("person") as follower:
        start_s = time.monotonic()
        for image, time_s in VideoReader(clip):
            time.sleep(max(start_s + time_s - time.monotonic(), 0))
            before_s = time.thread_time()
            follower.update(image, time_s)
            costs_s.append(time.thread_time() - before_s)
    return 1e3 * np.mean(costs_s[_WARM_UP_FRAMES:])


def measure_daemon_ms(clip: Path) -> tuple[float, np.ndarray]:
    """The CPU time of a frame, and the age of each event from its frame and from its decision."""
    sections = {"camera": {"source": str(clip)}, "target": {"class": "person"}, "gimbal": None}
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(DaemonHarness(Path(directory), **sections)) as daemon,
    ):
        daemon.live.close()  # no gimbal is driven
        daemon.start(prelude=TIMING_PRELUDE.format(directory=directory)).wait_until(
            lambda: daemon.status["frame"]
        )
        url = f"http://127.0.0.1:{daemon.web_port}/api/events?token={TOKEN}"
        ages_s = []
        with (
            build_opener(ProxyHandler({})).open(url) as stream,
            contextlib.suppress(IncompleteRead),
        ):
            for line in itertools.filterfalse(bytes.isspace, stream):
                now_s = time.monotonic()
                event = json.loads(line[6:])
                ages_s.append((now_s - event["time_s"], now_s - event["decided_s"]))
        costs_s = np.loadtxt(Path(directory, "costs"))
    return 1e3 * costs_s[_WARM_UP_FRAMES:].mean(), 1e3 * np.array(ages_s[_WARM_UP_FRAMES:])


@click.command(help=__doc__)
def main() -> None:
    rows = []
    for name, clip in CLIPS.items():
        update_ms = measure_update_ms(SHARED_DIRECTORY / "data" / clip)
        frame_ms, ages_ms = measure_daemon_ms(SHARED_DIRECTORY / "data" / clip)
        ages = ("{:.1f} / {:.1f}".format(*np.percentile(each, [50, 99])) for each in ages_ms.T)
        rows.append([name, f"{update_ms:.2f}", f"{frame_ms:.2f}", *ages, str(len(ages_ms))])
    heading = ["", "`update`, CPU ms", "The daemon's frame", "Frame to client, ms: median / 99th"]
    print(format_table([*heading, "From the decision", "Events"], rows))


if __name__ == "__main__":
    main()
