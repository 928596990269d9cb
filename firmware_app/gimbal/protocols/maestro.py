"""Pololu Maestro, for hobby servos."""

from typing import Annotated

from pydantic import Field

from firmware_app.gimbal.protocol import Command, Pose, Traits, require_valid
from firmware_app.gimbal.servos import AxisPair, ServoOptions, ServoProtocol

_SET_TARGET = 0x84
_GET_POSITION = 0x90
_DETECT_BAUD = 0xAA
_COUNTS_PER_US = 4


class Maestro(ServoProtocol):
    """The compact protocol, or the Pololu protocol if `device` is set."""

    # The limits are those of the Maestro's factory pulse range, 992 to 2000 microseconds.
    traits = Traits("position", 9600, pan_limits_deg=(-47, 47), step_deg=0.025)
    always_asked = True

    class Options(ServoOptions):
        channels: AxisPair[Annotated[int, Field(ge=0, le=23)]] = (0, 1)
        device: int | None = Field(default=None, ge=0, le=127)  # for the UART: 12 from the factory

    def _encode_frame(self, opcode: int, *data: int) -> bytes:
        if self.options.device is None:
            return bytes([opcode, *data])
        return bytes([_DETECT_BAUD, self.options.device, opcode & 0x7F, *data])

    def move(self, command: Command) -> bytes:
        targets = (round(_COUNTS_PER_US * pulse_us) for pulse_us in self.compute_pulses_us(command))
        return b"".join(
            self._encode_frame(_SET_TARGET, channel, target & 0x7F, target >> 7)
            for channel, target in zip(self.options.channels, targets, strict=True)
        )

    def queries(self) -> list[bytes]:
        self.discard_partial_reply()  # or pan could be read as tilt
        frames = (self._encode_frame(_GET_POSITION, channel) for channel in self.options.channels)
        return [b"".join(frames)]

    def reply_length(self, start: bytes) -> int:
        return 4

    def read(self, reply: bytes) -> Pose | None:
        halves = reply[:2], reply[2:]
        pulses_us = [int.from_bytes(half, "little") / _COUNTS_PER_US for half in halves]
        # Replies have no framing, so only their range shows that they are aligned.
        require_valid(all(us == 0 or self.min_us <= us <= self.max_us for us in pulses_us))
        return self.decode_pulses(pulses_us)
