"""The plug-in interface of gimbal protocols, and encoding helpers. No I/O, no heavy imports."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from firmware_app.config.section import Section

BITS_PER_BYTE = 10  # on a serial line, with the start and stop bits
PROBE_POLL_COUNT = 3  # polls after init in which an optional query is tried
_MAX_REPLY_BYTES = 300
_ZOOM_REPEAT_COUNT = 3
_MAX_ZOOM_READING = 2.0  # digital zoom takes a VISCA camera to 1.92


class Command(NamedTuple):
    """Integer speed codes, or degrees for a position gimbal. Positive is right, up and in."""

    pan: float
    tilt: float
    zoom: int = 0  # -1, 0 or 1


class Pose(NamedTuple):
    """Pan and tilt angles in degrees, positive right and up."""

    pan_deg: float
    tilt_deg: float


@dataclass(frozen=True)
class Traits:
    """A gimbal's capabilities. Speeds are initial estimates, which calibration replaces."""

    drive: Literal["speed", "position"]
    baud: int  # without a serial line, it only limits the packet rate
    command_hz: float = 50
    pan_limits_deg: tuple[float, float] = (-150, 150)
    tilt_limits_deg: tuple[float, float] = (-40, 40)
    top_codes: tuple[int, int] = (0, 0)  # the maximum pan and tilt speed codes
    top_speed_deg_s: float = 120
    curve_power: float = 1.0  # speed = top speed x (code / top code) ^ this
    step_deg: float = 0.0  # the resolution of a position gimbal
    zooms: bool = False
    reports: bool = True  # whether any model with this protocol reports its position
    boot_s: float = 0.0  # how long it ignores input after the port opens
    zooms_in_steps: bool = False  # one step per command, so zoom is resent at command_hz


class Protocol:
    """Encodes commands and decodes replies. Subclasses must define `traits` and `move`."""

    traits: Traits
    header: ClassVar[bytes] = b""  # the prefix of every reply
    always_asked: ClassVar[bool] = False  # if false, polls back off until the first pose
    always_answers: ClassVar[bool] = False  # if true, the gimbal is not moved unless it replies
    reply_wait_s: ClassVar[float] = 0.01  # time allowed for a reply to begin
    turnaround_s: ClassVar[float] = 0.0  # time after a reply in which the gimbal cannot receive
    # The largest absolute pan and tilt that can be reported. Other poses are discarded.
    max_pose_deg: ClassVar[tuple[float, float]] = math.inf, math.inf
    transport: ClassVar[str] = "serial"  # unless the port is udp:// or tcp://
    default_port: ClassVar[str] = ""
    is_networked = False  # the port is udp:// or tcp://
    has_invalid_pose = False  # the latest pose was outside max_pose_deg
    _zoom_direction = 0
    _zoom_repeats = 0

    class Options(Section):
        """The protocol's own settings, from `gimbal.options`."""

    def __init__(self, options: Any = None) -> None:
        self.options: Any = options or self.Options()
        # `read` sets these, for what a reply contains besides a pose.
        self.needs_greeting = False  # the gimbal has restarted
        self.needs_repeat = False  # the gimbal rejected the last move or stop
        self.zoom_reading: float | None = None  # 0.0 at the widest, about 1 at the narrowest
        self.complaint: str | None = None  # a fault message, with advice for the user
        self.has_replied = False
        self._buffer = bytearray()
        self._angles_deg: dict[int, float] = {}

    @property
    def network_ports(self) -> dict[str, int]:
        """Default port numbers, by scheme ("udp" or "tcp")."""
        return {}

    def get_reply_port(self, remote_port: int) -> int:
        """Returns the local UDP port that replies may go to regardless of source port, or 0."""
        return 0

    def move(self, command: Command) -> bytes:
        """Encodes `command` as a message."""
        raise NotImplementedError

    def stop(self) -> bytes:
        """Encodes a stop. It is empty for a position gimbal, whose goal is never far ahead."""
        return self.move(Command(0, 0)) if self.traits.drive == "speed" else b""

    def encode_idle(self) -> bytes:
        """Encodes the message that is sent every few seconds after a prolonged stop."""
        return self.stop()

    def release(self) -> bytes:
        """Encodes the message that returns control to other inputs, after the last stop."""
        return b""

    def get_probes(self) -> list[bytes]:
        """Returns the init sequence for `doctor`. It must not energize a motor."""
        return self.greeting()

    def packets(self, message: bytes) -> list[bytes]:
        """Splits `message` into packets, each of which is a separate write or datagram."""
        return [message] if message else []

    def reply_bytes(self, packet: bytes) -> int:
        """Returns the length of the reply to `packet`, which must end before the next write."""
        return 0

    def greeting(self) -> list[bytes]:
        """Returns the init sequence. Its messages must be idempotent and cause no motion."""
        return []

    def queries(self) -> list[bytes]:
        """Returns the zoom and position queries. Each is sent separately, for half-duplex."""
        return []

    def reply_length(self, start: bytes) -> int:
        """Returns the length of the reply at `start`: more than `len(start)` if incomplete."""
        return 1

    def read(self, reply: bytes) -> Pose | None:
        """Decodes one reply, and returns its pose if any. Raises ValueError if it is corrupt."""
        return None

    def parse_replies(self, data: bytes) -> list[Pose]:
        """Buffers `data`, skips noise, and returns the valid poses of all complete replies."""
        buffer = self._buffer
        poses = []
        buffer += data
        while buffer:
            start = buffer.find(self.header)
            if start < 0:
                del buffer[: max(len(buffer) - len(self.header) + 1, 0)]
                break
            del buffer[:start]
            try:
                length = self.reply_length(bytes(buffer[:_MAX_REPLY_BYTES]))
                require_valid(0 < length <= _MAX_REPLY_BYTES)
                if length > len(buffer):
                    break
                pose = self.read(bytes(buffer[:length]))
                self.has_replied = True
            except ValueError:
                length = 1  # resynchronize: a valid reply may begin at the next byte
                pose = None
            del buffer[:length]
            if pose:
                self.has_invalid_pose = not all(
                    math.isfinite(angle_deg) and abs(angle_deg) <= max_deg
                    for angle_deg, max_deg in zip(pose, self.max_pose_deg, strict=True)
                )
                poses += [] if self.has_invalid_pose else [pose]
        if not 0 <= (self.zoom_reading or 0) <= _MAX_ZOOM_READING:
            self.zoom_reading = None
        return poses

    def discard_partial_reply(self) -> None:
        """Clears the receive buffer, whose reply will not be completed."""
        self._buffer.clear()

    def clamp_speed_codes(self, command: Command) -> tuple[int, int]:
        """Returns the pan and tilt of `command` as integers within `traits.top_codes`."""
        max_pan, max_tilt = self.traits.top_codes
        pan = round_and_clamp(command.pan, -max_pan, max_pan)
        return pan, round_and_clamp(command.tilt, -max_tilt, max_tilt)

    def should_send_zoom(self, direction: int) -> bool:
        """Whether to include zoom in a move: true for a few calls after `direction` changes."""
        if direction != self._zoom_direction:
            self._zoom_direction = direction
            self._zoom_repeats = _ZOOM_REPEAT_COUNT
        self._zoom_repeats -= 1
        return self._zoom_repeats >= 0

    def repeat_zoom(self, rounds: int = 1) -> None:
        """Restarts the count of `should_send_zoom`, multiplied by `rounds`."""
        self._zoom_repeats = rounds * _ZOOM_REPEAT_COUNT

    def record_axis_angle(self, axis: int, angle_deg: float) -> Pose | None:
        """Stores a pan (`axis` 0) or tilt (1) reading. Returns the pose when tilt follows pan."""
        self._angles_deg[axis] = angle_deg
        if axis == 0 or 0 not in self._angles_deg:
            return None
        return Pose(self._angles_deg.pop(0), angle_deg)


def require_valid(condition: object) -> None:
    """Rejects the reply being decoded unless `condition` is true."""
    if not condition:
        raise ValueError("corrupt reply")


def round_and_clamp(value: float, low: int, high: int) -> int:
    return min(max(round(value), low), high)


def wrap_angle_deg(angle_deg: float) -> float:
    """Wraps an angle to [-180, 180)."""
    return (angle_deg + 180) % 360 - 180


def compute_crc16(data: bytes, polynomial: int, initial: int = 0, lsb_first: bool = False) -> int:
    """Computes a bitwise CRC-16. `lsb_first` reflects the input; the result is not reflected."""
    crc = initial
    for byte in data:
        crc ^= (reverse_bits(byte, 8) if lsb_first else byte) << 8
        for _ in range(8):
            crc = ((crc << 1) ^ (polynomial if crc & 0x8000 else 0)) & 0xFFFF
    return crc


def reverse_bits(value: int, bits: int) -> int:
    return int(f"{value:0{bits}b}"[::-1], 2)
