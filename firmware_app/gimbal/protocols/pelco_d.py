"""Pelco-D, for CCTV gimbals on RS-485."""

from pydantic import Field

from firmware_app.config.section import Section
from firmware_app.gimbal.protocol import (
    PROBE_POLL_COUNT,
    Command,
    Pose,
    Protocol,
    Traits,
    require_valid,
    wrap_angle_deg,
)

_PAN_RIGHT = 0x02
_PAN_LEFT = 0x04
_TILT_UP = 0x08
_TILT_DOWN = 0x10
_ZOOM_IN = 0x20
_ZOOM_OUT = 0x40
_QUERY_PAN = 0x51
_QUERY_TILT = 0x53
_PAN_REPLY = 0x59
_TILT_REPLY = 0x5B
_QUERY_ZOOM = 0x55
_ZOOM_REPLY = 0x5D
_MAX_ZOOM_COUNT = 0xFFFF
_STALLED_POLLS = 3


class PelcoD(Protocol):
    """Seven-byte frames with an additive checksum. A move continues until a stop."""

    traits = Traits("speed", 9600, command_hz=15, top_codes=(63, 63), curve_power=1.5, zooms=True)
    header = b"\xff"

    class Options(Section):
        address: int = Field(default=1, ge=0, le=255)
        middle_deg: float = Field(default=0, ge=-360, le=360)  # the pan reported in mid-travel

    _has_feedback = False
    _zooming_out = False
    _zoom_attempts = 0
    _stalled_polls = 0
    _zoom_count: int | None = None
    _widest_count: int | None = None

    def _encode_frame(self, opcode: int, data1: int = 0, data2: int = 0) -> bytes:
        body = bytes([self.options.address, 0, opcode, data1, data2])
        return self.header + body + bytes([sum(body) % 256])

    def greeting(self) -> list[bytes]:
        self._zoom_attempts = PROBE_POLL_COUNT
        return []

    def move(self, command: Command) -> bytes:
        pan, tilt = self.clamp_speed_codes(command)
        # A direction bit with speed 0 creeps, so an axis at rest has neither of its bits.
        opcode = _PAN_RIGHT * (pan > 0) | _PAN_LEFT * (pan < 0)
        opcode |= _TILT_UP * (tilt > 0) | _TILT_DOWN * (tilt < 0)
        opcode |= _ZOOM_IN * (command.zoom > 0) | _ZOOM_OUT * (command.zoom < 0)
        self._zooming_out = command.zoom < 0
        return self._encode_frame(opcode, abs(pan), abs(tilt))

    def queries(self) -> list[bytes]:
        polls_zoom = self._zoom_count is not None or self._zoom_attempts > 0
        self._zoom_attempts -= 1
        opcodes = [_QUERY_ZOOM] * (self._has_feedback and polls_zoom) + [_QUERY_PAN, _QUERY_TILT]
        return [self._encode_frame(opcode) for opcode in opcodes]

    def reply_bytes(self, packet: bytes) -> int:
        return 7 if packet[3] in (_QUERY_PAN, _QUERY_TILT, _QUERY_ZOOM) else 4

    def reply_length(self, start: bytes) -> int:
        return 7  # the four-byte acknowledgements fail the check, and are skipped as noise

    def read(self, reply: bytes) -> Pose | None:
        value = int.from_bytes(reply[4:6], "big")
        require_valid(reply[1] == self.options.address and sum(reply[1:6]) % 256 == reply[6])
        if reply[3] == _ZOOM_REPLY:
            self._read_zoom(value)
            return None
        require_valid(reply[3] in (_PAN_REPLY, _TILT_REPLY) and value < 36000)
        self._has_feedback = True
        if reply[3] == _PAN_REPLY:
            return self.record_axis_angle(0, wrap_angle_deg(value / 100 - self.options.middle_deg))
        return self.record_axis_angle(1, -wrap_angle_deg(value / 100))

    def _read_zoom(self, count: int) -> None:
        """Normalizes `count`. The count at 1x depends on the lens: it is where zoom-out stalls."""
        stalled = self._zooming_out and count == self._zoom_count
        self._zoom_count = count
        self._stalled_polls = self._stalled_polls + 1 if stalled else 0
        if self._widest_count is not None and count < self._widest_count:
            self._widest_count = None  # the zoom had only stalled
        if self._widest_count is None and (count == 0 or self._stalled_polls >= _STALLED_POLLS):
            self._widest_count = count
        if (widest := self._widest_count) is not None:
            self.zoom_reading = (count - widest) / max(_MAX_ZOOM_COUNT - widest, 1)
