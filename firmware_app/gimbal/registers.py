"""Protocols that access registers instead of a byte stream: I2C, PWM and V4L2 controls.

Their messages are JSON lines, which a `RegisterTransport` executes.
"""

import json
from typing import Any

from firmware_app.gimbal.protocol import Pose, Protocol, require_valid

RegisterKey = int | str


def encode_write(key: RegisterKey, *values: int) -> bytes:
    return f"{json.dumps(['put', key, values])}\n".encode()


def encode_read(key: RegisterKey, count: int = 1) -> bytes:
    return f"{json.dumps(['get', key, count])}\n".encode()


class RegisterProtocol(Protocol):
    """Reads `polled_registers` at each poll, and decodes the pose from their values."""

    header = b"["
    always_asked = True

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self.registers: dict[RegisterKey, list[int]] = {}  # last read; [] if nonexistent

    @property
    def polled_registers(self) -> dict[RegisterKey, int]:
        """The number of values to read at each poll, by register key."""
        raise NotImplementedError

    def decode_pose(self) -> Pose | None:
        """Returns the pose in `registers`. It is called after the last read of a poll."""
        raise NotImplementedError

    def get_probes(self) -> list[bytes]:
        return []  # the init sequence writes registers

    def queries(self) -> list[bytes]:
        return [b"".join(encode_read(*item) for item in self.polled_registers.items())]

    def reply_length(self, start: bytes) -> int:
        return start.find(b"\n") + 1 or len(start) + 1

    def read(self, reply: bytes) -> Pose | None:
        polled = self.polled_registers
        match json.loads(reply):
            case [int() | str() as key, [*values]] if key in polled:
                require_valid(len(values) in (0, polled[key]) and {*map(type, values)} <= {int})
                self.registers[key] = values
                polled = self.polled_registers  # it may depend on the value just read
                is_last = key == [*polled][-1] and polled.keys() <= self.registers.keys()
                return self.decode_pose() if is_last else None
        raise ValueError("corrupt reply")
