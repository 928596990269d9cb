"""Waveshare's ESP32 pan-tilt kits."""

import json

from firmware_app.gimbal.protocol import (
    Command,
    Pose,
    Protocol,
    Traits,
    require_valid,
    round_and_clamp,
)

_MOVE = 133
_QUERY = 130
_FEEDBACK = 1001
_SERVO_STATUS = 1005
_UNREAD_DEG = 2047 * 360 / 4095  # a count of 0, which the board holds until it has read a servo


def _encode_line(**fields: int) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


class Waveshare(Protocol):
    """One JSON object per line, whose `T` is the message type."""

    # The firmware drops the fraction of a degree.
    traits = Traits("position", 115200, 30, tilt_limits_deg=(-30, 60), step_deg=1.0, boot_s=5)
    header = b"{"
    always_asked = True
    always_answers = True
    max_pose_deg = 180, 180

    _servo_missed = False  # since the last feedback

    def greeting(self) -> list[bytes]:
        """Selects the pan-tilt module, and disables self-levelling, echo and streaming."""
        return [
            _encode_line(T=4, cmd=2),
            _encode_line(T=137, s=0, y=0),
            _encode_line(T=143, cmd=0),
            _encode_line(T=131, cmd=0),
        ]

    def move(self, command: Command) -> bytes:
        pan = round_and_clamp(command.pan, -180, 180)
        tilt = round_and_clamp(command.tilt, -30, 90)
        return _encode_line(T=_MOVE, X=pan, Y=tilt, SPD=0, ACC=0)

    def queries(self) -> list[bytes]:
        return [_encode_line(T=_QUERY)]

    def reply_length(self, start: bytes) -> int:
        return start.find(b"}") + 1 or len(start) + 1

    def read(self, reply: bytes) -> Pose | None:
        fields = json.loads(reply)
        if fields.get("T") == _SERVO_STATUS and fields.get("status") == 0:
            self._servo_missed = True
            self._set_servo_fault()
        if fields.get("T") != _FEEDBACK:
            return None
        if "pan" not in fields:  # it has restarted, with no module selected
            self.needs_greeting = True
            return None
        angles = fields["pan"], fields.get("tilt")
        pan, tilt = angles
        require_valid(all(isinstance(angle, int | float) and abs(angle) <= 360 for angle in angles))
        # For a servo that it cannot read, the board repeats the last angle that it had.
        is_stale = self._servo_missed
        self._servo_missed = False
        if is_stale or min(abs(pan + _UNREAD_DEG), abs(tilt - _UNREAD_DEG)) < 0.04:
            self._set_servo_fault()
            return None
        self.complaint = None
        return Pose(pan, tilt)

    def _set_servo_fault(self) -> None:
        self.needs_greeting |= self.complaint is None
        self.complaint = (
            "The head's board is on, but a servo does not answer it. "
            "Check the servos' cables and their power supply: USB powers only the board."
        )
