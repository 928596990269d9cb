"""Calibrates, follows and records with a real daemon at board speed, inside real video."""

import collections
import contextlib
import signal
import tempfile
import time
from pathlib import Path

import av
import click
import numpy as np

from firmware_app.evaluation.report import format_table
from testing.daemon_harness import DaemonHarness, create_video_harness
from testing.dataset_paths import SHARED_DIRECTORY

VIDEOS = {"pelco-d": "lecture.mp4", "visca": "PETS09-S2L1/video.mp4", "maestro": "hall.mp4"}
# Runs in the daemon, and logs when each step of the frame loop ended and how long it took.
STEP_TIMER = """
import os
from firmware_app.cli import main as cli
os.environ.update(cli.ENVIRONMENT)
from firmware_app.service.faults import OverloadMonitor
steps, record_step = open({path!r}, "w", buffering=1), OverloadMonitor.record_step
def record_and_log(self, duration_s, now_s):
    print(now_s, duration_s, file=steps)
    record_step(self, duration_s, now_s)
OverloadMonitor.record_step = record_and_log
"""


class Observer:
    """Polls a daemon's status, and groups the samples by the phase of the run."""

    def __init__(self, harness: DaemonHarness) -> None:
        self._harness = harness
        self.samples = collections.defaultdict(list)  # by phase
        self.intervals_s = collections.defaultdict(list)  # by phase

    def observe_until(self, phase: str, is_done) -> None:
        """Poll until `is_done(status, elapsed_s)`."""
        start_s = time.monotonic()
        while True:
            time.sleep(0.25)
            self.samples[phase].append(status := self._harness.status)
            if is_done(status, time.monotonic() - start_s):
                break
        self.intervals_s[phase].append((start_s, time.monotonic()))

    def observe_for(self, phase: str, duration_s: float) -> None:
        self.observe_until(phase, lambda _, elapsed_s: elapsed_s > duration_s)

    def summarize_phase(self, phase: str, steps: np.ndarray) -> list[str]:
        intervals_s = np.array(self.intervals_s[phase])
        ends_s = steps[:, :1]
        is_inside = ((ends_s > intervals_s[:, 0]) & (ends_s < intervals_s[:, 1])).any(axis=1)
        durations_ms = 1e3 * steps[is_inside, 1]
        total_s = np.diff(intervals_s).sum()
        samples = self.samples[phase]
        faults = collections.Counter(name for status in samples for name in status["faults"])
        return [
            phase,
            f"{total_s:.0f}",
            f"{np.median([status['fps'] for status in samples]):.1f}",
            "{:.0f} / {:.0f} / {:.0f}".format(*np.percentile(durations_ms, [50, 99, 100])),
            f"{np.mean([status['state'] == 'tracking' for status in samples]):.0%}",
            ", ".join(f"{name} {count / len(samples):.0%}" for name, count in faults.items()),
        ]


def run_calibration(harness: DaemonHarness, observer: Observer) -> bool:
    harness.send_command("calibrate")
    harness.wait_for_state("calibrating")
    observer.observe_until("calibrating", lambda status, _: status["state"] != "calibrating")
    if error := harness.status["calibration_error"]:
        print(error)
    return harness.status["calibration"] == "done"


def measure_recorded_s(directory: Path) -> float:
    """The decodable duration of the continuous recording, which excludes the clips of visits."""
    total_s = 0.0
    for path in directory.glob("*.mp4"):
        if not path.with_suffix(".json").exists():
            with av.open(path) as container:
                total_s += np.ptp([frame.time for frame in container.decode(video=0)])
    return total_s


def run_protocol(
    protocol: str, calibration_count: int, follow_s: float, board_speed: float
) -> None:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        directory = Path(name)
        video = SHARED_DIRECTORY / "data/clips" / VIDEOS[protocol]
        harness = create_video_harness(directory, video, protocol, board_speed=board_speed)
        stack.callback(harness.close)
        harness.start(prelude=STEP_TIMER.format(path=str(directory / "steps")))
        harness.wait_until(lambda: harness.status.get("connected") and harness.status["frame"] > 10)
        start_s = time.monotonic()
        observer = Observer(harness)
        observer.observe_for("uncalibrated", 5)
        success_count = sum(run_calibration(harness, observer) for _ in range(calibration_count))
        observer.observe_for("following", follow_s)
        for sign in (1, -1):
            harness.process.send_signal(signal.SIGHUP)
            observer.observe_for("reloading", 4)
            harness.rig.mechanics.motors[0].displace_shaft(15 * sign)
            observer.observe_for("relocalizing", 4)
        run_s = time.monotonic() - start_s
        duty_cycle = harness.end_throttle()
        harness.process.terminate()
        harness.process.wait()
        steps = np.loadtxt(directory / "steps")
        recorded_s = measure_recorded_s(directory / "state/recordings")
        print(
            f"\n{protocol} in {video.name}, at a mean duty cycle of {duty_cycle:.0%}: "
            f"{success_count} of {calibration_count} calibrations succeeded, and "
            f"{recorded_s:.0f} s were recorded in {run_s:.0f} s.\n"
        )
        heading = ["Phase", "s", "fps", "Step, ms: median / 99th / max", "Tracking", "Faults"]
        rows = [observer.summarize_phase(phase, steps) for phase in observer.samples]
        print(format_table(heading, rows))
        if any(status["faults"] for samples in observer.samples.values() for status in samples):
            print(harness.log)


@click.command(help=__doc__)
@click.option(
    "--protocol", "protocols", type=click.Choice(VIDEOS), multiple=True, default=[*VIDEOS]
)
@click.option("--calibrations", default=7, help="For each head.")
@click.option("--seconds", default=300.0, help="Of following, for each head.")
@click.option("--board-speed", default=1.0, help="As a multiple of a Raspberry Pi 4's.")
def main(protocols: list[str], calibrations: int, seconds: float, board_speed: float) -> None:
    for protocol in protocols:
        run_protocol(protocol, calibrations, seconds, board_speed)


if __name__ == "__main__":
    main()
