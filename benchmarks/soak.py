"""Feeds the real daemon a million frames at its maximum rate, with losses and recoveries."""

import contextlib
import itertools
import math
import tempfile
import threading
import time

import click
import psutil

from benchmarks.memory import HEADING, PeakMemory, measure_process_tree
from firmware_app.framing.commands import OperatorCommand, QueuedCommand
from firmware_app.service.supervisor import Supervisor
from firmware_app.settings import Settings
from firmware_app.simulation.live import LiveRig
from firmware_app.simulation.rig import Rig, RigSpec
from firmware_app.simulation.world import CameraView
from testing.daemon_harness import find_free_port
from testing.signs import create_sign_world


@click.command(help=__doc__)
@click.option("--frames", default=1_000_000)
def main(frames: int) -> None:
    # Rendering would dominate, so the sign's path is rendered once, by a camera that lags the
    # sign, and looped. The gimbal is driven, but does not affect the image.
    world = create_sign_world()
    images = [
        world.render(CameraView((320, 240), 62, world.get_subject_deg(time_s - 0.15)), time_s)
        for time_s in (index / 60 for index in range(18 * 60))
    ]
    process = psutil.Process()
    memory = PeakMemory(process.pid)
    print(f"{HEADING}, including {sum(image.nbytes for image in images) / 1e6:.0f} MB of video")
    frame_processed = threading.Semaphore()
    state = None
    recovery_count = 0
    reported_frames = 0
    reported_cpu_s = time.process_time()

    def generate_images():
        for image in itertools.cycle(images):
            frame_processed.acquire(timeout=1)
            yield image

    def handle_update(update) -> None:
        nonlocal state, recovery_count
        frame_processed.release()
        recovery_count += (state, update.status.state) == ("recovering", "tracking")
        state = update.status.state

    def report_progress(daemon) -> bool:
        """Print a line for each tenth of the run. Returns whether the run is complete."""
        nonlocal reported_frames, reported_cpu_s
        hub = daemon.loop.hub
        hub.listeners = [handle_update]
        status = hub.latest.status
        if "head" in status.faults:  # expected, since the image ignores the gimbal
            hub.submit_command(QueuedCommand(OperatorCommand(do="resume")))
        if status.frame_count // (frames // 10) > reported_frames // (frames // 10):
            cpu_s = time.process_time() - memory.cpu_s
            frame_ms = 1e3 * (cpu_s - reported_cpu_s) / (status.frame_count - reported_frames)
            reported_frames = status.frame_count
            reported_cpu_s = cpu_s
            print(
                f"{status.frame_count} frames: {measure_process_tree(process.pid)} MB, "
                f"{process.num_threads()} threads, {process.num_fds()} files, "
                f"{frame_ms:.2f} CPU ms, {recovery_count} recoveries, "
                f"{status.detector_run_count} detector runs",
                flush=True,
            )
        return status.frame_count >= frames

    rig = Rig(RigSpec(), world)
    rig.scene_start_s = math.inf
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(LiveRig(rig)) as live:
        sections = {
            "target": {"class": "stop sign"},
            "gimbal": {"protocol": "pelco-d", "port": live.port},
            "web": {"port": find_free_port()},
            "state_dir": directory,
        }
        settings = Settings.model_validate(sections)
        Supervisor(lambda _: settings, source=generate_images).run(report_progress)
    memory.close()
    print(f"Peak: {memory.peak} MB")


if __name__ == "__main__":
    main()
