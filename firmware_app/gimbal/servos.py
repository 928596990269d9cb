"""Base classes for hobby servos, which take pulses, and for bus servos, which take packets."""

import struct
from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import Field

from firmware_app.config.section import CommaSeparated, Section
from firmware_app.gimbal.protocol import Command, Pose, Protocol

BUS_READ = 0x02
_BUS_SYNC_WRITE = 0x83
_BUS_BROADCAST_ID = 0xFE
_ROUNDING_US = 5.0  # one count of a PCA9685
_T = TypeVar("_T")
# The type of an option with one value for pan and one for tilt.
AxisPair = Annotated[tuple[_T, ...], CommaSeparated, Field(min_length=2, max_length=2)]
PwmChannels = AxisPair[Annotated[int, Field(ge=0, le=15)]]


class ServoOptions(Section):
    """The options of every hobby servo protocol."""

    us_per_deg: float = Field(default=10.5, ge=1, le=50)


class ServoProtocol(Protocol):
    """Two hobby servos. They have no feedback, but their driver may report its pulse widths."""

    centre_us = 1500.0
    min_us = 500.0
    max_us = 2500.0
    is_pulsing = False
    _last_pose: Pose | None = None

    def compute_pulses_us(self, command: Command) -> list[float]:
        """Returns clamped pulse widths. Never 0, which would disable a servo and drop the load."""
        unclamped_us = (self.centre_us + deg * self.options.us_per_deg for deg in command[:2])
        return [min(max(pulse_us, self.min_us), self.max_us) for pulse_us in unclamped_us]

    def decode_pulses(self, pulses_us: Sequence[float]) -> Pose | None:
        """Converts pulse widths to a pose. With both off (0), returns the last pose.

        Only a move re-enables the pulses, so there is no newer reading until then.
        """
        min_us, max_us = self.min_us - _ROUNDING_US, self.max_us + _ROUNDING_US
        if not all(pulse_us == 0 or min_us <= pulse_us <= max_us for pulse_us in pulses_us):
            return self._last_pose  # a corrupt read, or another program's output
        self.needs_greeting |= self.is_pulsing and not any(pulses_us)
        self.is_pulsing = any(pulses_us)
        if self.is_pulsing:
            offsets_us = (pulse_us and pulse_us - self.centre_us for pulse_us in pulses_us)
            self._last_pose = Pose(*(us / self.options.us_per_deg for us in offsets_us))
        return self._last_pose


class BusServoProtocol(Protocol):
    """Two servos on a half-duplex bus, with the instructions that Dynamixel and Feetech share."""

    always_asked = True
    always_answers = True
    span_format: str  # the struct format of a register's address and length
    torque_address: int
    position_span: tuple[int, int]  # the address and length of the present position

    class Options(Section):
        ids: AxisPair[Annotated[int, Field(ge=0, le=252)]] = (1, 2)

    def encode_packet(self, servo_id: int, instruction: int, data: bytes) -> bytes:
        raise NotImplementedError

    def encode_sync_write(self, address: int, values: list[bytes]) -> bytes:
        """Encodes one broadcast that writes `values` to the pan and tilt servos."""
        span = struct.pack(self.span_format, address, len(values[0]))
        pairs = zip(self.options.ids, values, strict=True)
        data = b"".join(bytes([servo_id]) + value for servo_id, value in pairs)
        return self.encode_packet(_BUS_BROADCAST_ID, _BUS_SYNC_WRITE, span + data)

    def encode_torque_on(self) -> bytes:
        return self.encode_sync_write(self.torque_address, [b"\x01"] * 2)

    def queries(self) -> list[bytes]:
        return [
            self.encode_packet(servo_id, BUS_READ, struct.pack(self.span_format, *span))
            for span in ((self.torque_address, 1), self.position_span)
            for servo_id in self.options.ids
        ]
