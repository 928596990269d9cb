"""A simulated camera on a gimbal in a scene. The caller advances its clock."""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from firmware_app.geometry import Box, Image, Pair
from firmware_app.gimbal.protocol import wrap_angle_deg
from firmware_app.gimbal.registry import BUILT_IN_PROTOCOLS
from firmware_app.simulation.firmware import FirmwareEmulator
from firmware_app.simulation.mechanics import Mechanics, MotorSpec
from firmware_app.simulation.onvif import PASSWORD, USERNAME
from firmware_app.simulation.world import CameraView


class SimulatedScene(Protocol):
    """What a rig's camera renders, with the ground truth of the subject if it is known."""

    def render(self, view: CameraView, time_s: float) -> Image: ...
    def get_subject_deg(self, time_s: float) -> Pair | None: ...
    def get_subject_box(self, view: CameraView, time_s: float) -> Box | None: ...


@dataclass(frozen=True)
class RigSpec:
    """The parameters of a rig's gimbal, camera and network."""

    protocol: str = "pelco-d"
    motor_spec: MotorSpec = field(default_factory=MotorSpec)
    silent: bool = True
    size_px: tuple[int, int] = (640, 480)
    hfov_deg: float = 62.0
    fisheye: float = 0.0
    fps: float = 30.0
    camera_delay_s: float = 0.1
    jitter_s: float = 0.004  # one standard deviation of the camera's delay
    frame_drop_rate: float = 0.02
    over: str = ""  # udp, tcp, or sony for UDP with its header
    packet_loss_rate: float = 0.0  # in each direction
    packet_delay_rate: float = 0.0  # the fraction delayed by up to 0.3 s, and so reordered

    def to_gimbal_settings(self, port: str | None = None) -> dict[str, Any]:
        """Return the `gimbal` settings that connect to this rig."""
        options = {"framing": "sony"} if self.over == "sony" else {}
        if self.protocol == "onvif":
            options = {"username": USERNAME, "password": PASSWORD}
            port = port or "http://simulated"
        port = port or ("udp://simulated:1" if self.over else "simulated")
        return {"protocol": self.protocol, "port": port, "options": options}


# Every simulated gimbal, as (RigSpec.protocol, RigSpec.over).
GIMBAL_VARIANTS = [(name, "") for name in BUILT_IN_PROTOCOLS]
GIMBAL_VARIANTS += [("visca", "udp"), ("visca", "sony"), ("visca", "tcp"), ("siyi", "udp")]


class Exposure(NamedTuple):
    """A frame before rendering: the camera's view, and its capture and arrival times."""

    view: CameraView
    capture_s: float
    arrival_s: float


class Rig:
    """Combines the mechanics, firmware and scene, with camera latency and packet loss."""

    def __init__(self, spec: RigSpec, scene: SimulatedScene, seed: int = 0) -> None:
        self.spec = spec
        self.scene = scene
        self.mechanics = Mechanics(spec.motor_spec)
        self.firmware = FirmwareEmulator(spec.protocol, self.mechanics, spec.silent, spec.over)
        self.scene_start_s = 0.0  # scene time stays at 0 until then
        self.crop = 1.0  # a digital zoom factor that the gimbal does not report
        self._camera_rng = np.random.default_rng(seed)
        self._exposures: deque[Exposure] = deque()
        self._exposure_count = 0
        self._network_rng = np.random.default_rng([seed, 1])
        self._in_flight: list[tuple[float, bool, bytes]] = []  # heap of (arrival_s, is_reply, data)

    @property
    def view(self) -> CameraView:
        spec = self.spec
        mechanics = self.mechanics
        pose = mechanics.view_deg, mechanics.view_deg_s, mechanics.zoom * self.crop
        return CameraView(spec.size_px, spec.hfov_deg, *pose, 0.4 / spec.fps, spec.fisheye)

    def to_scene_time_s(self, time_s: float) -> float:
        return max(time_s - self.scene_start_s, 0.0)

    @property
    def error_deg(self) -> float | None:
        """The current angle from the image centre to the subject."""
        subject = self.scene.get_subject_deg(self.to_scene_time_s(self.mechanics.time_s))
        pan_deg, tilt_deg = self.mechanics.view_deg
        return subject and math.hypot(wrap_angle_deg(subject[0] - pan_deg), subject[1] - tilt_deg)

    def run_until(self, time_s: float) -> Exposure | None:
        """Advance to `time_s`, and return the latest exposure that arrived since the last call."""
        spec = self.spec
        while (capture_s := self._exposure_count / spec.fps) <= time_s:
            self._exposure_count += 1
            self.mechanics.run_until(capture_s)
            delay_s = max(spec.camera_delay_s + self._camera_rng.normal(0, spec.jitter_s), 0)
            if self._camera_rng.random() >= spec.frame_drop_rate:
                self._exposures.append(Exposure(self.view, capture_s, capture_s + delay_s))
        self.mechanics.run_until(time_s)
        arrived = None
        while self._exposures and self._exposures[0].arrival_s <= time_s:
            arrived = self._exposures.popleft()
        return arrived

    def exchange_packets(self, packet: bytes) -> list[bytes]:
        """Send `packet` over the simulated network, and return the replies that have arrived."""
        self._enqueue_packet(packet, is_reply=False)
        replies = []
        while self._in_flight and self._in_flight[0][0] <= self.mechanics.time_s:
            _, is_reply, data = heapq.heappop(self._in_flight)
            if is_reply:
                replies.append(data)
            else:
                self._enqueue_packet(self.firmware.handle_bytes(data), is_reply=True)
        return replies

    def _enqueue_packet(self, data: bytes, is_reply: bool) -> None:
        if data and (draw := self._network_rng.random()) >= self.spec.packet_loss_rate:
            delay_s = self._network_rng.uniform(0, 0.3) * (1 - draw < self.spec.packet_delay_rate)
            heapq.heappush(self._in_flight, (self.mechanics.time_s + delay_s, is_reply, data))

    def render_exposure(self, exposure: Exposure) -> Image:
        return self.scene.render(exposure.view, self.to_scene_time_s(exposure.capture_s))

    def get_subject_box(self, exposure: Exposure) -> Box | None:
        return self.scene.get_subject_box(exposure.view, self.to_scene_time_s(exposure.capture_s))
