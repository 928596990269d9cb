"""A real daemon process, with an MJPEG camera on loopback and a simulated gimbal.

It needs the `dev` extra.
"""

import contextlib
import http.client
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import cv2
import psutil
import yaml

from firmware_app.camera.files import Frame, VideoReader
from firmware_app.geometry import Pair
from firmware_app.images import to_jpeg
from firmware_app.simulation.live import LiveRig
from firmware_app.simulation.rig import Rig, RigSpec, SimulatedScene
from firmware_app.simulation.video_scene import VideoScene
from firmware_app.simulation.world import Figure, World
from testing.scenes import create_small_spec, draw_sprite, get_street_panorama
from testing.throttle import Throttle

ImageSource = Callable[[], Iterable[Any]]  # of BGR images or JPEGs
TOKEN = "a-token-for-tests"
_MAX_POLL_S = 0.04  # of polls that sleep for 0.01 s
_STATUS_POLL_INTERVAL_S = 0.025  # under a frame interval; a poll is usually an HTTP request


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_until(
    condition: Callable[[], Any],
    timeout_s: float = 30,
    describe_state: Callable[[], object] = str,
    poll_interval_s: float = 0.01,
) -> Any:
    """Poll `condition` and return its first true result, or fail after `timeout_s`."""
    until_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < until_s, f"timed out after {timeout_s} s. {describe_state()}"
        time.sleep(poll_interval_s)
    return result


def read_peak_rss_mb(pid: int | str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1.024e-3


def get_swing_direction(time_s: float) -> Pair:
    return 25 * math.sin(0.5 * time_s), 0.0


class MjpegCamera:
    """An MJPEG server. Set `mode` to live, stalled, frozen, garbled, small or down."""

    def __init__(self, images: ImageSource) -> None:
        self.mode = "live"
        self.sent_s: list[float] = []
        camera = self

        class Handler(BaseHTTPRequestHandler):
            disable_nagle_algorithm = True

            def do_GET(self) -> None:
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(
                        b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; "
                        b"boundary=b\r\n\r\n"
                    )
                    for jpeg in camera._iter_jpegs(images):
                        part = (
                            b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
                        )
                        camera.sent_s.append(time.monotonic())
                        self.wfile.write(part % (len(jpeg), jpeg))

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._latest_client: object = None
        self.url = f"http://127.0.0.1:{self._server.server_port}/video"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def _iter_jpegs(self, images: ImageSource) -> Iterator[bytes]:
        client = object()
        self._latest_client = client
        jpeg = b""
        for index, image in enumerate(images() if self.mode != "down" else ()):
            if self.mode == "down" or self._latest_client is not client:
                return
            if self.mode != "frozen" or not jpeg:
                image = cv2.pyrDown(image) if self.mode == "small" else image
                # A real sensor never repeats a frame exactly.
                noise = (index % 2,) * 3
                jpeg = image if isinstance(image, bytes) else to_jpeg(cv2.add(image, noise))
            if self.mode != "stalled":
                yield jpeg[200:900] if self.mode == "garbled" else jpeg

    def close(self) -> None:
        self.mode = "down"
        self._server.shutdown()
        self._server.server_close()


class DaemonHarness:
    """Configures, runs and queries a daemon. Extra keyword arguments are settings sections."""

    auth_headers: ClassVar = {"Authorization": f"Bearer {TOKEN}"}

    def __init__(
        self,
        directory: Path,
        path: Callable[[float], Pair] = get_swing_direction,
        spec: RigSpec | None = None,
        world: SimulatedScene | None = None,
        images: ImageSource | None = None,
        board_speed: float | None = None,
        **sections: Any,
    ) -> None:
        """`board_speed`, or $FOLLOWCAM_BOARD_SPEED, slows the daemon to that many Pi 4s."""
        self._board_speed = board_speed or float(os.environ.get("FOLLOWCAM_BOARD_SPEED", 0))
        self._throttle: Throttle | None = None
        spec = spec or create_small_spec()
        rig = Rig(spec, world or World(get_street_panorama(), [Figure([draw_sprite()], 15, path)]))
        self.rig = rig
        rig.scene_start_s = math.inf
        self.directory = directory
        self.config = directory / "station.yaml"
        self.port = directory / "ttyHEAD"
        self.live = LiveRig(rig)
        self.received: list[tuple[float, bytes]] = []
        self.process: Any = None
        self.web_port = find_free_port()
        self.live.received = self.received
        self.plug_in()
        self.camera = MjpegCamera(images or self.live.iter_images)
        self.settings: dict[str, Any] = {
            "camera": {"source": self.camera.url, "hfov_deg": spec.hfov_deg},
            "target": {"box": list(rig.scene.get_subject_box(rig.view, 0) or ())},
            "framing": {"dead_zone": 0},
            "gimbal": spec.to_gimbal_settings(
                self.live.port if "://" in self.live.port else str(self.port)
            ),
            "web": {"port": self.web_port, "token": TOKEN},
            "state_dir": str(directory / "state"),
        } | sections
        self.settings = {name: each for name, each in self.settings.items() if each is not None}
        self.write_config()
        self._notify_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify_socket.bind(f"\0followcam-test-{self.web_port}")
        self._notify_socket.setblocking(False)

    def write_config(self) -> None:
        self.config.write_text(yaml.safe_dump(self.settings))

    def plug_in(self) -> None:
        self.port.unlink(missing_ok=True)
        self.port.symlink_to(self.live.port)

    def unplug(self) -> None:
        """Remove the serial port. The gimbal loses power too."""
        self.port.unlink(missing_ok=True)
        self.live.reset()

    def start(
        self, command: str = "run", prelude: str = "", launcher: Sequence[str] = ()
    ) -> "DaemonHarness":
        """Start the daemon. `prelude` is Python that runs first in it, to inject a fault."""
        script = f"{prelude}\nfrom firmware_app.cli.main import main\nmain()"
        systemd_environment = {
            "NOTIFY_SOCKET": f"@followcam-test-{self.web_port}",
            "WATCHDOG_USEC": "1000000",
        }
        with (self.directory / "log").open("ab") as log:
            args = [*launcher, sys.executable, "-c", script, command, "--config", str(self.config)]
            self.process = subprocess.Popen(
                args, stdout=log, stderr=log, env=os.environ | systemd_environment
            )
        self.end_throttle()
        if self._board_speed:
            self._throttle = Throttle(self.process.pid, self._board_speed)
        return self

    def end_throttle(self) -> float:
        """Restore the daemon's full speed, and return the mean duty cycle that it had."""
        throttle, self._throttle = self._throttle, None
        return throttle.close() if throttle else 1.0

    def run_cli(self, *args: object) -> subprocess.CompletedProcess[str]:
        """Run a followcam command with this daemon's config file."""
        return subprocess.run(
            [sys.executable, "-m", "firmware_app", *map(str, args), "--config", self.config],
            capture_output=True,
            text=True,
        )

    @property
    def processes(self) -> list[Any]:
        """The daemon's children, and then the daemon."""
        daemon = psutil.Process(self.process.pid)
        return [*daemon.children(), daemon]

    def kill_processes(self) -> None:
        """Kill all, as systemd does. They are stopped first, so that none sees another exit."""
        processes = self.processes
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                process.send_signal(number)
        self.process.wait()

    @property
    def log(self) -> str:
        return (self.directory / "log").read_text()

    def read_notifications(self) -> list[str]:
        """Return the sd_notify lines received since the last call."""
        received = []
        with contextlib.suppress(BlockingIOError):
            while True:
                received += self._notify_socket.recv(4096).decode().splitlines()
        return received

    def request(
        self, method: str, path: str, body: str | None = None, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes, http.client.HTTPMessage]:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.web_port, timeout=10)
        ) as connection:
            connection.request(
                method,
                path,
                body,
                self.auth_headers if headers is None else headers,
            )
            reply = connection.getresponse()
            return reply.status, reply.read(), reply.headers

    def get(self, path: str) -> Any:
        return json.loads(self.request("GET", path)[1])

    def send_command(self, do: str, **fields: object) -> int:
        """POST an operator command, and return the HTTP status code."""
        return self.request("POST", f"/api/{do}", json.dumps(fields))[0]

    @property
    def status(self) -> Any:
        try:
            return self.get("/api/status")
        except OSError:
            return {"state": "no answer", "faults": {}, "frame": 0}

    def wait_until(self, condition: Callable[[], Any], timeout_s: float = 90) -> Any:
        def check_condition() -> Any:
            assert self.process.poll() is None, self.log
            return condition()

        return wait_until(
            check_condition,
            timeout_s,
            lambda: f"{self.status}\n{self.log}",
            _STATUS_POLL_INTERVAL_S,
        )

    def wait_for_state(self, state: str) -> "DaemonHarness":
        self.wait_until(lambda: self.status["state"] == state)
        return self

    def wait_for_fault(self, component: str) -> Any:
        return self.wait_until(lambda: self.status["faults"].get(component))

    @property
    def is_moving(self) -> bool:
        """Whether a speed head's last command was a non-zero speed."""
        return any(motor.commanded_deg_s for motor in self.rig.mechanics.motors)

    def wait_until_panning(self) -> "DaemonHarness":
        self.wait_until(
            lambda: (
                abs(self.rig.mechanics.motors[0].commanded_deg_s) > 8
                and (self.rig.error_deg or 0) < 3
            )
        )
        return self

    def measure_stop_latency_s(self, fault: Callable[[], object]) -> float:
        """Time from `fault()` to the stop, less any time that this process was descheduled."""
        polls_s = [time.monotonic()]

        def poll_is_stopped() -> bool:
            polls_s.append(time.monotonic())
            return not self.is_moving

        fault()
        wait_until(poll_is_stopped, 10)
        observed_s = sum(min(end - start, _MAX_POLL_S) for start, end in pairwise(polls_s[1:]))
        return polls_s[1] - polls_s[0] + observed_s - self.rig.spec.motor_spec.command_delay_s

    def close(self) -> None:
        if self.process:
            self.end_throttle()
            self.process.kill()
            self.process.wait()
        self.camera.close()
        self.live.close()
        self._notify_socket.close()


def _loop_video(path: Path) -> Iterator[Frame]:
    offset_s = 0.0
    while True:
        for image, time_s in VideoReader(path):
            yield Frame(image, offset_s + time_s)
        offset_s += time_s


def create_video_harness(
    directory: Path, video: Path, protocol: str, **sections: Any
) -> DaemonHarness:
    """A daemon that follows a person and records, with a virtual camera inside a looped video."""
    scene = VideoScene(_loop_video(video))
    spec = RigSpec(protocol, silent=protocol == "pelco-d", size_px=scene.size_px)
    spec = replace(spec, hfov_deg=scene.hfov_deg)
    sections = {"target": {"class": "person"}, "framing": {}} | sections
    sections.setdefault("record", {"video": "always"})
    station = DaemonHarness(directory, spec=spec, world=scene, **sections)
    pan_deg, tilt_deg = scene.max_angles_deg
    station.settings["gimbal"] |= {
        "pan_limits_deg": [-pan_deg, pan_deg],
        "tilt_limits_deg": [-tilt_deg, tilt_deg],
    }
    station.write_config()
    return station
