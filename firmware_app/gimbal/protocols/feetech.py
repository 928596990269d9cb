"""Feetech STS and SCS bus servos."""

import struct
from typing import Annotated, Any, Literal

from pydantic import Field

from firmware_app.config.section import CaseInsensitive
from firmware_app.gimbal.protocol import Command, Pose, Traits, require_valid, round_and_clamp
from firmware_app.gimbal.servos import BUS_READ, BusServoProtocol

_GOAL_ADDRESS = 42
_ERRORS = {1: "wrong voltage", 2: "a sensor error", 4: "heat", 8: "overcurrent", 32: "overload"}


class Feetech(BusServoProtocol):
    """Feetech's serial protocol. The STS series is little-endian, and SCS big-endian."""

    traits = Traits("position", 1_000_000, pan_limits_deg=(-120, 120), step_deg=360 / 4096)
    header = b"\xff\xff"
    span_format = "BB"
    torque_address = 40
    position_span = 56, 2

    class Options(BusServoProtocol.Options):
        series: Annotated[Literal["sts", "scs"], CaseInsensitive] = "sts"
        # The angle of the full count range, which varies among SCS servos.
        span_deg: float | None = Field(default=None, gt=0, le=360)

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self._had_torque: dict[int, bool] = {}  # by servo ID, as last read
        self._errors: dict[int, list[str]] = {}

    @property
    def _layout(self) -> tuple[str, int, float]:
        """The struct byte order, the size of the count range, and counts per degree."""
        is_sts = self.options.series == "sts"
        endian, counts, span_deg = ("<", 4096, 360) if is_sts else (">", 1024, 300)
        return endian, counts, counts / (self.options.span_deg or span_deg)

    def encode_packet(self, servo_id: int, instruction: int, data: bytes) -> bytes:
        body = bytes([servo_id, len(data) + 2, instruction]) + data
        return self.header + body + bytes([~sum(body) & 0xFF])

    def move(self, command: Command) -> bytes:
        endian, counts, per_deg = self._layout
        goals = [round_and_clamp(counts / 2 + deg * per_deg, 0, counts - 1) for deg in command[:2]]
        values = [struct.pack(f"{endian}H", count) for count in goals]
        # Torque comes second, so that a servo with torque off cannot jump to a stale goal.
        return self.encode_sync_write(_GOAL_ADDRESS, values) + self.encode_torque_on()

    def reply_bytes(self, packet: bytes) -> int:
        return 6 + packet[6] if packet[4] == BUS_READ else 0

    def reply_length(self, start: bytes) -> int:
        if len(start) < 4:
            return 4
        require_valid(start[2] in self.options.ids and start[3] in (3, 4))
        return start[3] + 4

    def read(self, reply: bytes) -> Pose | None:
        require_valid(reply == self.encode_packet(reply[2], reply[4], reply[5:-1]))
        if reply in self.queries():
            return None  # some adapters echo what is sent
        if len(reply) == 7:  # torque, which a restart switches off
            self.needs_greeting |= self._had_torque.get(reply[2], False) and not reply[5]
            self._had_torque[reply[2]] = bool(reply[5])
            return None
        endian, counts, per_deg = self._layout
        (count,) = struct.unpack(f"{endian}H", reply[5:7])
        errors = [name for bit, name in _ERRORS.items() if reply[4] & bit]
        self._record_errors(reply[2], errors + ["more than one turn"] * (count >= counts))
        if count >= counts:
            return None
        axis = self.options.ids.index(reply[2])
        return self.record_axis_angle(axis, (count - counts / 2) / per_deg)

    def _record_errors(self, servo_id: int, errors: list[str]) -> None:
        self._errors[servo_id] = errors
        messages = [
            f"Servo {servo_id} reports {' and '.join(names)}."
            for servo_id, names in self._errors.items()
            if names
        ]
        advice = "Check its supply, its load and that it is in position mode, then power-cycle it."
        self.complaint = " ".join([*messages, advice]) if messages else None
