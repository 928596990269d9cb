"""The whole daemon's memory, CPU, latency and start-up, following a person over MJPEG."""

import contextlib
import math
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks.memory import HEADING, PeakMemory
from firmware_app.evaluation.report import format_table
from firmware_app.simulation.drawing import draw_hedge
from firmware_app.simulation.rig import RigSpec
from firmware_app.simulation.world import Figure
from testing import trajectories
from testing.daemon_harness import TOKEN, DaemonHarness
from testing.people import create_person_world

# Runs in the daemon, and logs the time from a frame's arrival to the write of each new command.
LATENCY_TIMER = """
import os, threading, time
from firmware_app.cli import main as cli
os.environ.update(cli.ENVIRONMENT)
from firmware_app.gimbal.protocol_session import ProtocolSession
from firmware_app.service.supervisor import Supervisor
log, arrival_s = open("{directory}/latency", "w", buffering=1), [0.0]
set_command, get_next_packet = ProtocolSession.set_command, ProtocolSession.get_next_packet
activate_daemon = Supervisor._activate_daemon
def set_timed_command(self, command, now_s):
    if command != self._command: self.frame_arrival_s = arrival_s[0]
    set_command(self, command, now_s)
def get_timed_packet(self, now_s):
    previous, packet = self._sent_command, get_next_packet(self, now_s)
    if previous and self._sent_command and self._sent_command != previous:
        print(time.monotonic() - self.frame_arrival_s, file=log)
    return packet
def keep_detector_busy(daemon):
    from firmware_app.association.frames import RegisteredFrame
    from firmware_app.association.scheduler import create_request
    from firmware_app.detection.detector import EmbeddingQuery
    worker = daemon._worker
    while True:
        time.sleep(0.005)
        capture, pipeline = daemon.loop.hub.latest.capture, daemon.loop.pipeline
        if pipeline and (target := pipeline.target_manager.target) and worker._requests.empty():
            request = create_request(RegisteredFrame(*capture.frame), "periodic")
            worker.submit_request(daemon, request._replace(query=EmbeddingQuery((), target.box, 3)))
def activate_timed_daemon(self, daemon):
    read_capture = daemon.camera.read_capture
    def read_timed_capture(timeout_s):
        if capture := read_capture(timeout_s): arrival_s[0] = capture.time_s
        return capture
    daemon.camera.read_capture = read_timed_capture
    if {is_busy}: threading.Thread(target=keep_detector_busy, args=[daemon], daemon=True).start()
    activate_daemon(self, daemon)
ProtocolSession.set_command, ProtocolSession.get_next_packet = set_timed_command, get_timed_packet
Supervisor._activate_daemon = activate_timed_daemon
"""
VIEWER = (
    "import socket, sys; s = socket.socket(fileno=int(sys.argv[1]))\nwhile s.recv(1 << 20): pass"
)
CASES = {
    "640x480": {},
    "640x480, detector always busy": {"is_busy": True},
    "640x480, occluded every few seconds": {"is_occluded": True},
    "640x480, recording, 5 viewers, 1 stalled": {"viewer_count": 5},
    "1920x1080": {"size_px": (1920, 1080)},
    "640x480, a first start that compiles": {"is_cache_empty": True},
}


def connect_viewer(harness: DaemonHarness, stack: contextlib.ExitStack, is_stalled: bool) -> None:
    viewer = stack.enter_context(socket.create_connection(("127.0.0.1", harness.web_port)))
    viewer.sendall(f"GET /api/stream.mjpg?token={TOKEN} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    if not is_stalled:
        stack.callback(
            subprocess.Popen(
                [sys.executable, "-c", VIEWER, str(viewer.fileno())], pass_fds=[viewer.fileno()]
            ).kill
        )


def measure_case(
    seconds: float,
    size_px=(640, 480),
    is_busy=False,
    viewer_count=0,
    is_occluded=False,
    is_cache_empty=False,
) -> list[str]:
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        world = create_person_world(trajectories.create_slalom(15, 0.15), 18)
        if is_occluded:
            world.figures.append(Figure([draw_hedge()], 21, lambda t: (70 * math.cos(0.6 * t), -2)))
        record = {"video": "always" if viewer_count else "off"}
        harness = DaemonHarness(
            Path(directory),
            spec=RigSpec(size_px=size_px, frame_drop_rate=0),
            world=world,
            target={"class": "person"},
            record=record,
        )
        stack.callback(harness.close)
        launcher = ["env", f"NUMBA_CACHE_DIR={directory}/empty"] if is_cache_empty else []
        start_s = time.monotonic()
        harness.start(
            prelude=LATENCY_TIMER.format(directory=directory, is_busy=is_busy), launcher=launcher
        )
        memory = stack.enter_context(contextlib.closing(PeakMemory(harness.process.pid)))
        harness.wait_until(lambda: harness.status["state"] == "tracking", timeout_s=900)
        started_s = time.monotonic() - start_s
        processes = harness.processes
        for index in range(viewer_count):
            connect_viewer(harness, stack, is_stalled=index == 0)
        time.sleep(1)
        before = harness.status
        _ = [process.cpu_percent() for process in processes]
        time.sleep(seconds)
        cpu = sum(process.cpu_percent() for process in processes)
        after = harness.status
        latencies_ms = 1e3 * np.loadtxt(Path(directory, "latency"))[15:]
        memory.close()
        harness.wait_until_panning().kill_processes()
        stop_s = harness.measure_stop_latency_s(
            lambda: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "firmware_app", "stop", "-c", harness.config]
                )
            )
        )
        frames, dropped, runs = (
            after[key] - before[key] for key in ("frame", "dropped", "detector_runs")
        )
        percentiles = "{:.1f} / {:.1f}".format(*np.percentile(latencies_ms, [50, 99]))
        return [
            str(memory.peak),
            f"{cpu:.0f}%",
            percentiles,
            str(runs),
            f"{dropped} of {frames + dropped}",
            f"{started_s:.1f}",
            f"{stop_s:.2f}",
        ]


@click.command(help=__doc__)
@click.option("--seconds", default=30.0)
@click.option("--cases", default=len(CASES), help="Run only this many cases.")
@click.option("--only", default="", help="Run only the cases whose name contains this.")
def main(seconds: float, cases: int, only: str) -> None:
    # So that no other case compiles.
    subprocess.run([sys.executable, "-m", "firmware_app.service.warm_up"], check=True)
    heading = [
        "30 fps",
        f"Peak {HEADING}",
        "Of a core",
        "Frame to write, ms: median / 99th",
        "Detector runs",
        "Dropped",
        "Start to tracking, s",
        "`stop`, s",
    ]
    selected = [(name, case) for name, case in list(CASES.items())[:cases] if only in name]
    print(
        format_table(heading, [[name, *measure_case(seconds, **case)] for name, case in selected])
    )


if __name__ == "__main__":
    main()
