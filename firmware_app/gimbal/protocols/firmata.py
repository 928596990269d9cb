"""An Arduino with the stock StandardFirmata sketch and two hobby servos."""

from typing import Annotated

from pydantic import Field

from firmware_app.gimbal.protocol import Command, Pose, Traits, require_valid
from firmware_app.gimbal.servos import AxisPair, ServoOptions, ServoProtocol

_START_SYSEX = 0xF0
_END_SYSEX = 0xF7
_SERVO_CONFIG = 0x70
_ANALOG = 0xE0


def _split_7_bit(value: int) -> tuple[int, int]:
    return value & 0x7F, value >> 7


class Firmata(ServoProtocol):
    """Firmata's servo messages. There is no position feedback."""

    traits = Traits(
        "position", 57600, pan_limits_deg=(-80, 80), step_deg=0.1, reports=False, boot_s=4
    )
    header = b"\xf9"  # the version message, which it sends at boot
    # The Servo library's range. It takes values in this range as pulse widths, not degrees.
    min_us = 544
    max_us = 2400

    class Options(ServoOptions):
        pins: AxisPair[Annotated[int, Field(ge=2, le=15)]] = (2, 3)

    def greeting(self) -> list[bytes]:
        pulses = *_split_7_bit(self.min_us), *_split_7_bit(self.max_us)
        return [
            bytes([_START_SYSEX, _SERVO_CONFIG, pin, *pulses, _END_SYSEX])
            for pin in self.options.pins
        ]

    def get_probes(self) -> list[bytes]:
        return [self.header]  # a version query, for an Arduino that does not reset on open

    def move(self, command: Command) -> bytes:
        pulses = map(round, self.compute_pulses_us(command))
        return b"".join(
            bytes([_ANALOG | pin, *_split_7_bit(pulse)])
            for pin, pulse in zip(self.options.pins, pulses, strict=True)
        )

    def reply_length(self, start: bytes) -> int:
        return 3

    def read(self, reply: bytes) -> Pose | None:
        require_valid(reply[1] == 2 and reply[2] < 0x80)
        self.needs_greeting = True
        return None
