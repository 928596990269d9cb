"""Runs a rig in real time, with its gimbal on a pseudo-terminal or on loopback."""

import contextlib
import queue
import select
import threading
import time
from collections.abc import Generator

from firmware_app.geometry import Image
from firmware_app.simulation.endpoints import Endpoint, PtyEndpoint, TcpEndpoint, UdpEndpoint
from firmware_app.simulation.onvif import OnvifEndpoint
from firmware_app.simulation.registers import REGISTER_DEVICES
from firmware_app.simulation.rig import Exposure, Rig, RigSpec


def _create_endpoint(spec: RigSpec) -> Endpoint:
    if spec.protocol == "onvif":
        return OnvifEndpoint()
    if spec.over == "tcp":
        return TcpEndpoint()
    # I2C, PWM and UVC would need kernel drivers, so their register accesses are sent over UDP.
    return UdpEndpoint() if spec.over or spec.protocol in REGISTER_DEVICES else PtyEndpoint()


class LiveRig:
    """A thread that advances a rig on the monotonic clock, and serves its endpoint."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.endpoint = _create_endpoint(rig.spec)
        self._resetting = threading.Lock()
        self.received: list[tuple[float, bytes]] | None = None  # a list collects (time_s, data)
        self.unresponsive_until_s = 0.0
        self._arrivals: queue.Queue[Exposure] = queue.Queue(1)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="simulated head", daemon=True)
        self._thread.start()

    @property
    def port(self) -> str:
        return self.endpoint.port

    def reset(self) -> None:
        """Simulate unplugging: replace the endpoint, and stop the motors."""
        with self._resetting:
            previous = self.endpoint
            self.endpoint = _create_endpoint(self.rig.spec)
            previous.close()
            self.rig.firmware.drive_axes("rate", 0, 0)

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            self._thread.join()
            self.endpoint.close()

    def iter_images(self) -> Generator[Image, None, None]:
        """Yield the camera's latest images. Scene time starts at the first call."""
        self.rig.scene_start_s = min(self.rig.scene_start_s, self.rig.mechanics.time_s)
        while not self._closing.is_set():
            with contextlib.suppress(queue.Empty):
                yield self.rig.render_exposure(self._arrivals.get(timeout=0.2))

    def _run(self) -> None:
        start_s = time.monotonic() - self.rig.mechanics.time_s
        while not self._closing.is_set():
            with contextlib.suppress(OSError, ValueError):  # closed by a concurrent reset
                select.select([self.endpoint], [], [], 0.003)
            with self._resetting, contextlib.suppress(BlockingIOError):
                self._advance_rig(time.monotonic(), start_s)

    def _advance_rig(self, now_s: float, start_s: float) -> None:
        if exposure := self.rig.run_until(now_s - start_s):
            with contextlib.suppress(queue.Empty):
                self._arrivals.get_nowait()
            self._arrivals.put(exposure)
        data = b""
        with contextlib.suppress(BlockingIOError):
            data = self.endpoint.receive()
        if now_s >= self.unresponsive_until_s:
            if data and self.received is not None:
                self.received.append((now_s, data))
            for reply in self.rig.exchange_packets(data):
                self.endpoint.send(reply)
