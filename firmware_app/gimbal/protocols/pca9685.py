"""NXP's PCA9685, on the common 16-channel servo boards."""

import struct

from firmware_app.config.section import I2cAddress
from firmware_app.gimbal.protocol import Command, Pose, Traits
from firmware_app.gimbal.registers import RegisterKey, RegisterProtocol, encode_write
from firmware_app.gimbal.servos import PwmChannels, ServoOptions, ServoProtocol

_MODE = 0x00
_CHANNELS = 0x06
_PRESCALER = 0xFE
_SLEEP = 0x10
_AUTO_INCREMENT = 0x20
_RESTART = 0x80
_OFF = 0x1000
_PRESCALE_50_HZ = 121
_COUNT_US = (_PRESCALE_50_HZ + 1) / 25


def _encode_channel(address: int, off_count: int) -> bytes:
    return encode_write(address, *struct.pack("<2H", 0, off_count))


class Pca9685(RegisterProtocol, ServoProtocol):
    """Two channels of the I2C PWM controller, at 50 Hz with 12-bit counts."""

    traits = Traits("position", 1_000_000, pan_limits_deg=(-80, 80), step_deg=_COUNT_US / 10.5)
    transport = "i2c"
    default_port = "/dev/i2c-1"

    class Options(ServoOptions):
        address: I2cAddress = 0x40
        channels: PwmChannels = (0, 1)

    _is_configured: bool | None = None  # None until it has been read

    @property
    def _addresses(self) -> list[int]:
        return [_CHANNELS + 4 * channel for channel in self.options.channels]

    @property
    def polled_registers(self) -> dict[RegisterKey, int]:
        return {_MODE: 1, _PRESCALER: 1, **dict.fromkeys(self._addresses, 4)}

    def greeting(self) -> list[bytes]:
        """Sets the prescaler only if necessary, since that needs sleep mode, which stops PWM."""
        if self._is_configured is not False:
            return []
        writes = (_MODE, _SLEEP), (_PRESCALER, _PRESCALE_50_HZ), (_MODE, _AUTO_INCREMENT)
        wake = b"".join(encode_write(*write) for write in writes)
        # Counts that were set for another frequency would make the servos jump.
        off = b"".join(_encode_channel(address, _OFF) for address in self._addresses)
        return [wake + off, encode_write(_MODE, _AUTO_INCREMENT | _RESTART)]

    def move(self, command: Command) -> bytes:
        counts = (round(pulse_us / _COUNT_US) for pulse_us in self.compute_pulses_us(command))
        pairs = zip(self._addresses, counts, strict=True) if self._is_configured else ()
        return b"".join(_encode_channel(address, count) for address, count in pairs)

    def decode_pose(self) -> Pose | None:
        mode, prescaler, *channels = (bytes(self.registers[key]) for key in self.polled_registers)
        was_configured = self._is_configured
        is_awake = mode[0] & (_SLEEP | _AUTO_INCREMENT) == _AUTO_INCREMENT
        self._is_configured = is_awake and prescaler[0] == _PRESCALE_50_HZ
        self.needs_greeting |= not self._is_configured
        self.needs_repeat |= self._is_configured and not was_configured
        counts = (struct.unpack("<2H", channel) for channel in channels)
        pulses_us = [(off - on) % 4096 * _COUNT_US * (off < _OFF) for on, off in counts]
        return self.decode_pulses(pulses_us if self._is_configured else [0, 0])
