"""USB webcams with pan and tilt controls."""

import math
from typing import Any

from firmware_app.gimbal.protocol import Command, Pose, Traits, round_and_clamp
from firmware_app.gimbal.registers import RegisterKey, RegisterProtocol, encode_write

_PAN = 0x009A0908  # this and tilt are in arc seconds, positive right and up
_TILT = 0x009A0909
_ZOOM = 0x009A090D
_PAN_SPEED = 0x009A0920
_TILT_SPEED = 0x009A0921
_ZOOM_STEPS = 80  # over the full range, at one per command
_TOP_CODE = 24


class _UvcProtocol(RegisterProtocol):
    """A register holds a V4L2 control's minimum, maximum and step, then its value."""

    transport = "uvc"
    _zoom_goal: float | None = None

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self._known_values: dict[int, int] = {}  # by control: the last valid reading or goal

    def _accept_reading(self, key: int) -> bool:
        """Whether the control's value is within its range. Some cameras return garbage."""
        minimum, maximum, _, value = self.registers[key]
        if is_valid := minimum <= value <= maximum:
            self._known_values[key] = value
        return is_valid

    def _set_goal(self, key: int, value: float) -> int:
        """Quantizes `value` to the control's step and range, and records and returns it."""
        minimum, maximum, step = self.registers[key][:3]
        goal = round_and_clamp(minimum + step * round((value - minimum) / step), minimum, maximum)
        self._known_values[key] = goal
        return goal

    def _encode_zoom(self, direction: int) -> bytes:
        """Steps the absolute zoom, so that it stops when commands cease."""
        if not (direction and (zoom := self.registers.get(_ZOOM))):
            self._zoom_goal = None
            return b""
        minimum, maximum = zoom[:2]
        if (goal := self._zoom_goal) is None:
            goal = self._known_values.get(_ZOOM, minimum)
        step = direction * (maximum - minimum) / _ZOOM_STEPS
        self._zoom_goal = min(max(goal + step, minimum), maximum)
        return encode_write(_ZOOM, self._set_goal(_ZOOM, self._zoom_goal))

    def _check_controls(self, key: int, other_key: int, other_protocol: str) -> bool:
        """Reads the zoom. Returns whether controls `key` and `key + 1` exist, or sets a fault."""
        if (zoom := self.registers[_ZOOM]) and self._accept_reading(_ZOOM):
            self.zoom_reading = (zoom[3] - zoom[0]) / max(zoom[1] - zoom[0], 1)
        alternative = other_protocol if self.registers[other_key] else "digital"
        advice = f"The camera lacks this protocol's controls. Set gimbal.protocol to {alternative}."
        self.complaint = None if self.registers[key] and self.registers[key + 1] else advice
        return self.complaint is None


class Uvc(_UvcProtocol):
    """Absolute pan and tilt controls, as on most PTZ webcams."""

    traits = Traits(
        "position", 1_000_000, 20, (-120, 120), step_deg=1.0, zooms=True, zooms_in_steps=True
    )

    @property
    def polled_registers(self) -> dict[RegisterKey, int]:
        return {_PAN_SPEED: 3, _ZOOM: 4, _PAN: 4, _TILT: 4}

    def move(self, command: Command) -> bytes:
        if not (self.registers.get(_PAN) and self.registers.get(_TILT)):
            return b""
        goals = (self._set_goal(key, 3600 * deg) for key, deg in enumerate(command[:2], _PAN))
        return encode_write(_PAN, *goals) + self._encode_zoom(command.zoom)

    def decode_pose(self) -> Pose | None:
        if not self._check_controls(_PAN, _PAN_SPEED, "uvc-speed"):
            return None
        for key in (_PAN, _TILT):
            self._accept_reading(key)
        if not {_PAN, _TILT} <= self._known_values.keys():
            return None  # so it is driven open-loop, and its goals then stand in for readings
        return Pose(self._known_values[_PAN] / 3600, self._known_values[_TILT] / 3600)


class UvcSpeed(_UvcProtocol):
    """Pan and tilt speed controls, as on Logitech's PTZ Pro."""

    traits = Traits(
        "speed",
        1_000_000,
        20,
        (-120, 120),
        (-35, 35),
        (_TOP_CODE,) * 2,
        zooms=True,
        reports=False,
        zooms_in_steps=True,
    )

    @property
    def polled_registers(self) -> dict[RegisterKey, int]:
        return {_PAN: 3, _ZOOM: 4, _PAN_SPEED: 3, _TILT_SPEED: 3}

    def move(self, command: Command) -> bytes:
        speeds = []
        for key, code in enumerate(command[:2], _PAN_SPEED):
            # Older kernels report the minimum as -1, whatever the maximum is.
            maximum = (self.registers.get(key) or (0, 0))[1]
            speed = math.ceil(min(abs(code) / _TOP_CODE, 1) * maximum)
            speeds.append(int(math.copysign(speed, code)))
        return encode_write(_PAN_SPEED, *speeds) + self._encode_zoom(command.zoom)

    def decode_pose(self) -> Pose | None:
        self._check_controls(_PAN_SPEED, _PAN, "uvc")
        return None
