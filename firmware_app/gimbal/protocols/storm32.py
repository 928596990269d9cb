"""STorM32 controllers, for brushless gimbals."""

import math
import struct

from firmware_app.gimbal.protocol import (
    PROBE_POLL_COUNT,
    Command,
    Pose,
    Protocol,
    Traits,
    compute_crc16,
    require_valid,
    reverse_bits,
)

_SET_ANGLES = 0x11
_READ_FIELDS = 0x06
_GYRO_ANGLES = b"\x20\x00"
_BASE_ANGLES = b"\x00\x10"  # only newer firmware has them


def _encode_frame(start: bytes, opcode: int, payload: bytes) -> bytes:
    body = bytes([len(payload), opcode]) + payload
    crc = reverse_bits(compute_crc16(body, 0x1021, 0xFFFF, lsb_first=True), 16)
    return start + body + struct.pack("<H", crc)


class Storm32(Protocol):
    """STorM32 RC commands, with CRC-16/MCRF4XX. Its angles are positive left and down."""

    traits = Traits("position", 115200, command_hz=30, pan_limits_deg=(-90, 90), step_deg=0.01)
    header = b"\xfb"
    always_asked = True
    max_pose_deg = 180, 180

    _probe_attempts = 0
    _has_base_angles = False

    def greeting(self) -> list[bytes]:
        self._probe_attempts = PROBE_POLL_COUNT
        return []

    def move(self, command: Command) -> bytes:
        payload = struct.pack("<3f2x", 0 - command.tilt, 0, 0 - command.pan)
        return _encode_frame(b"\xfa", _SET_ANGLES, payload)

    def queries(self) -> list[bytes]:
        """Prefers angles relative to the base, as goals are, since the gyro's yaw drifts."""
        self._probe_attempts -= 1
        fields = [_BASE_ANGLES] * (self._has_base_angles or self._probe_attempts >= 0)
        fields += [_GYRO_ANGLES] * (not self._has_base_angles)
        return [_encode_frame(b"\xfa", _READ_FIELDS, field) for field in fields]

    def reply_length(self, start: bytes) -> int:
        require_valid(len(start) < 2 or start[1] <= 18)  # the longest queried payload
        return start[1] + 5 if len(start) > 1 else 2

    def read(self, reply: bytes) -> Pose | None:
        payload = reply[3:-2]
        require_valid(reply == _encode_frame(self.header, reply[2], payload))
        signature = reply[2], payload[:2], len(payload)
        if signature == (_READ_FIELDS, _BASE_ANGLES, 18):
            pitch_deg, _, yaw_deg = struct.unpack("<6x3f", payload)
            require_valid(math.isfinite(pitch_deg + yaw_deg))
            self._has_base_angles = True
            return Pose(-yaw_deg, -pitch_deg)
        if signature != (_READ_FIELDS, _GYRO_ANGLES, 8) or self._has_base_angles:
            return None
        pitch, _roll, yaw = struct.unpack("<3h", payload[2:])
        return Pose(-yaw / 100, -pitch / 100)
