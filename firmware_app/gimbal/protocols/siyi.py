"""SIYI gimbal cameras such as the A8 mini."""

import struct
from binascii import crc_hqx

from firmware_app.gimbal.protocol import (
    Command,
    Pose,
    Protocol,
    Traits,
    require_valid,
    wrap_angle_deg,
)

_RATE = 0x07
_ATTITUDE = 0x0D
_ZOOM = 0x05
_ZOOM_LEVEL = 0x18
_CONFIGURATION = 0x0A
_MAX_ZOOM = 180  # a ZR30's optical and digital zoom together
_STANDING = 2  # on its base, which SIYI calls upside down; 1 is hanging, and 0 unknown


class Siyi(Protocol):
    """The SIYI SDK protocol, with CRC-16/XMODEM, over serial or UDP."""

    traits = Traits(
        "speed", 115200, 30, (-130, 130), (-85, 20), (100, 100), top_speed_deg_s=90, zooms=True
    )
    header = b"\x55\x66"
    always_asked = True
    max_pose_deg = 360, 180

    _mounting = 0
    _zoom_repeats = 3  # it may have been left zooming
    _zoom_level: bytes | None = None

    @property
    def network_ports(self) -> dict[str, int]:
        return {"udp": 37260}

    def _encode_frame(self, opcode: int, data: bytes = b"") -> bytes:
        body = self.header + struct.pack("<BHHB", 1, len(data), 0, opcode) + data
        return body + struct.pack("<H", crc_hqx(body, 0))

    def move(self, command: Command) -> bytes:
        rates = self.clamp_speed_codes(command)
        message = self._encode_frame(_RATE, struct.pack("bb", *rates))
        if self.should_send_zoom(command.zoom):  # every zoom command triggers autofocus
            message += self._encode_frame(_ZOOM, struct.pack("b", command.zoom))
        return message

    def packets(self, message: bytes) -> list[bytes]:
        length = self.reply_length(message)
        return [message[:length], *self.packets(message[length:])] if message else []

    def queries(self) -> list[bytes]:
        return [self._encode_frame(opcode) for opcode in (_CONFIGURATION, _ZOOM_LEVEL, _ATTITUDE)]

    def reply_length(self, start: bytes) -> int:
        size = int.from_bytes(start[3:5], "little")
        require_valid(size <= 32)
        return size + 10

    def read(self, reply: bytes) -> Pose | None:
        require_valid(crc_hqx(reply[:-2], 0) == int.from_bytes(reply[-2:], "little"))
        opcode = reply[7]
        data = reply[8:-2]
        if opcode == _CONFIGURATION and len(data) >= 6:
            self._mounting = data[5]
        elif opcode == _ZOOM_LEVEL and len(data) >= 2 and 0 < data[0] <= _MAX_ZOOM and data[1] < 10:
            if self._zoom_level not in (None, data) and not self._zoom_direction:
                self.repeat_zoom()  # the zoom stop may have been lost
            self._zoom_level = data
            # 1 at an A8's 6x, and little more at a ZR30's 30x.
            self.zoom_reading = 1.2 * (1 - 1 / (data[0] + data[1] / 10))
        elif opcode == _ATTITUDE and len(data) >= 12:
            yaw, pitch = (tenths / 10 for tenths in struct.unpack_from("<2h", data))
            require_valid(abs(pitch) <= 360)  # before it is wrapped
            is_standing = self._mounting == _STANDING if self._mounting else abs(pitch) > 90
            # Hanging, it reports yaw positive to the left. Standing, it reports level as 180.
            return Pose(yaw, -wrap_angle_deg(pitch + 180)) if is_standing else Pose(-yaw, pitch)
        return None
