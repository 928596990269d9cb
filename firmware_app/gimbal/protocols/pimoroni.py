"""Pimoroni's Pan-Tilt HAT."""

import struct

from pydantic import Field

from firmware_app.config.section import I2cAddress
from firmware_app.gimbal.protocol import Command, Pose, Traits
from firmware_app.gimbal.registers import RegisterKey, RegisterProtocol, encode_write
from firmware_app.gimbal.servos import ServoOptions, ServoProtocol

_CONFIG = 0x00
_PULSES = (0x01, 0x03)
_SERVO_BITS = 0b11  # the higher bits are for lights


class Pimoroni(RegisterProtocol, ServoProtocol):
    """The HAT's I2C registers: enable bits, and two pulse widths in microseconds."""

    traits = Traits("position", 1_000_000, pan_limits_deg=(-80, 80), step_deg=0.1)
    transport = "i2c"
    default_port = "/dev/i2c-1"
    centre_us = 1450
    min_us = 575
    max_us = 2325

    class Options(ServoOptions):
        address: I2cAddress = 0x15
        us_per_deg: float = Field(default=1750 / 180, ge=1, le=50)

    @property
    def polled_registers(self) -> dict[RegisterKey, int]:
        return {_CONFIG: 1, **dict.fromkeys(_PULSES, 2)}

    def move(self, command: Command) -> bytes:
        pairs = zip(_PULSES, self.compute_pulses_us(command), strict=True)
        message = b"".join(encode_write(key, *struct.pack("<H", round(us))) for key, us in pairs)
        (config,) = self.registers.get(_CONFIG, [0])
        # Enabled after the pulse widths, so that the servos cannot jump to stale ones.
        if config & _SERVO_BITS != _SERVO_BITS:
            message += encode_write(_CONFIG, config | _SERVO_BITS)
        return message

    def decode_pose(self) -> Pose | None:
        (config,) = self.registers[_CONFIG]
        pulses_us = (int.from_bytes(bytes(self.registers[key]), "little") for key in _PULSES)
        return self.decode_pulses([us * (config >> bit & 1) for bit, us in enumerate(pulses_us)])
