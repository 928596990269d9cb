"""BaseCam SimpleBGC, for brushless gimbals."""

import struct

from pydantic import Field

from firmware_app.config.section import Section
from firmware_app.gimbal.protocol import (
    Command,
    Pose,
    Protocol,
    Traits,
    compute_crc16,
    require_valid,
    wrap_angle_deg,
)

_CONTROL = 67
_GET_ANGLES = 73
_GET_FRAME_ANGLES = 61
_BOARD_INFO = 86
_FIRST_32_BIT_BOARD = 30
_HAS_ENCODERS = 4
_NO_CONTROL = 0
_SPEED_MODE = 1
_ANGLE_UNIT_DEG = 360 / 16384
_SPEED_UNIT_DEG_S = 0.1220740379
_TOP_CODE = 1000


class SimpleBgc(Protocol):
    """The Serial API in speed mode, for 8-bit and 32-bit controllers."""

    traits = Traits(
        "speed", 115200, top_codes=(_TOP_CODE,) * 2, top_speed_deg_s=_TOP_CODE * _SPEED_UNIT_DEG_S
    )
    always_asked = True
    max_pose_deg = 180, 180

    class Options(Section):
        # All firmware supports version 1. Version 2 has a CRC instead of a checksum.
        version: int = Field(default=1, ge=1, le=2)

    _is_8_bit: bool | None = None  # None until the board info reply
    _has_encoders = False

    def _encode_frame(self, opcode: int, payload: bytes = b"") -> bytes:
        body = bytes([opcode, len(payload), (opcode + len(payload)) % 256]) + payload
        if self.options.version == 1:
            return b">" + body + bytes([sum(payload) % 256])
        return b"$" + body + struct.pack("<H", compute_crc16(body, 0x8005, lsb_first=True))

    def _encode_control(
        self, mode: int, pitch: int = 0, yaw: int = 0, is_critical: bool = False
    ) -> bytes:
        """Encodes CMD_CONTROL. An 8-bit controller takes one mode byte for all axes.

        While the controller type is unknown, an `is_critical` message is sent in both formats.
        """
        speeds = struct.pack("<6h", 0, 0, pitch, 0, yaw, 0)
        may_be_8_bit = self._is_8_bit is None and self.options.version == 1
        message = b""
        if not self._is_8_bit:
            message += self._encode_frame(_CONTROL, bytes([_NO_CONTROL, mode, mode]) + speeds)
        if self._is_8_bit or (is_critical and may_be_8_bit):
            message += self._encode_frame(_CONTROL, bytes([mode]) + speeds)
        return message

    def greeting(self) -> list[bytes]:
        return [self._encode_frame(_BOARD_INFO)]

    def move(self, command: Command) -> bytes:
        pan, tilt = self.clamp_speed_codes(command)
        return self._encode_control(_SPEED_MODE, pitch=-tilt, yaw=pan)

    def stop(self) -> bytes:
        return self._encode_control(_SPEED_MODE, is_critical=True)

    def release(self) -> bytes:
        return self._encode_control(_NO_CONTROL, is_critical=True)

    def queries(self) -> list[bytes]:
        """Queries yaw relative to the base if there are encoders, since the gyro's yaw drifts."""
        return [self._encode_frame(_GET_FRAME_ANGLES if self._has_encoders else _GET_ANGLES)]

    def reply_length(self, start: bytes) -> int:
        require_valid(start[0] == b">$"[self.options.version - 1])
        if len(start) < 4:
            return 4
        require_valid((start[1] + start[2]) % 256 == start[3])
        return 4 + start[2] + int(self.options.version)

    def read(self, reply: bytes) -> Pose | None:
        payload = reply[4 : 4 + reply[2]]
        require_valid(reply == self._encode_frame(reply[1], payload))
        match reply[1], len(payload):
            case opcode, length if opcode == _BOARD_INFO and length >= 6:
                self._is_8_bit = payload[0] < _FIRST_32_BIT_BOARD
                self._has_encoders = bool(payload[4] & _HAS_ENCODERS)
                return None
            case opcode, 54 if opcode == _GET_FRAME_ANGLES:
                pitch, yaw = struct.unpack("<18xh16x4xi10x", payload)
            case opcode, 18 if opcode == _GET_ANGLES:
                _roll, pitch, yaw = struct.unpack("<9h", payload)[::3]
            case _:
                return None
        return Pose(wrap_angle_deg(yaw * _ANGLE_UNIT_DEG), -pitch * _ANGLE_UNIT_DEG)
