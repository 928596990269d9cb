"""The dynamics of one gimbal axis, from commands to degrees of image rotation."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.geometry import Floats
from firmware_app.gimbal.protocol import Traits

_STEP_S = 0.004
_CURVE_KNOTS = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 0.19, 0.27, 0.37, 0.5, 0.65, 0.82, 1.0)
SHAFT_DEG, SPEED_DEG_S, CAMERA_DEG = range(3)  # the state of an axis


@dataclass(frozen=True)
class AxisModel:
    """Dead time, a first-order lag, an acceleration limit and backlash. Field names are stored."""

    delay_s: float = 0.2  # from a command to its first effect on the image
    lag_s: float = 0.06  # the time constant of its speed, or of a servo's position
    acceleration_deg_s2: float = 1000.0
    backlash_deg: float = 0.0
    # A speed-driven axis has a speed curve. A position-driven one uses the last three fields.
    codes: tuple[int, ...] = ()
    speeds_deg_s: tuple[float, ...] = ()
    gain: float = 1.0  # degrees of image rotation per degree commanded
    dead_band_deg: float = 0.0
    top_speed_deg_s: float = 300.0

    @classmethod
    def from_traits(cls, traits: Traits, axis: int) -> "AxisModel":
        """The protocol's default model, for an uncalibrated axis."""
        if traits.drive == "position":
            return cls(delay_s=0.15)
        top = traits.top_codes[axis]
        codes = sorted({max(round(top * fraction), 1) for fraction in _CURVE_KNOTS})
        speeds = (traits.top_speed_deg_s * (code / top) ** traits.curve_power for code in codes)
        return cls(codes=tuple(codes), speeds_deg_s=tuple(speeds))

    @cached_property
    def _speed_table(self) -> Floats:
        """The speed of every code. Between knots it is a power law, and below them a line."""
        codes = np.arange(1, self.codes[-1] + 1)
        speeds = np.exp(np.interp(np.log(codes), np.log(self.codes), np.log(self.speeds_deg_s)))
        return np.append(0.0, speeds * np.minimum(codes / self.codes[0], 1))

    @cached_property
    def _dynamics(self) -> tuple[float, ...]:
        values = (self.lag_s, self.acceleration_deg_s2, self.backlash_deg, self.dead_band_deg)
        return tuple(map(float, (*values, 0 if self.codes else self.top_speed_deg_s)))

    @property
    def max_speed_deg_s(self) -> float:
        return max(self.speeds_deg_s) if self.codes else self.top_speed_deg_s

    def compute_demand(self, commands: Floats) -> Floats:
        """The steady-state speeds (deg/s) or positions (deg) of `commands`."""
        if not self.codes:
            return commands * self.gain
        # Calibration tries codes beyond those that the previous one reached.
        magnitudes = self._speed_table.take(np.abs(commands).astype(int), mode="clip")
        speeds: Floats = np.sign(commands) * magnitudes
        return speeds

    def find_code(self, speed_deg_s: float) -> int:
        """The signed code whose speed is nearest to `speed_deg_s`."""
        magnitude = np.abs(self._speed_table - abs(speed_deg_s)).argmin()
        return int(math.copysign(magnitude, speed_deg_s))

    def advance_state(self, state: Floats, command: float, duration_s: float) -> None:
        demand = float(self.compute_demand(np.asarray(command)))
        _integrate_dynamics(state, demand, min(duration_s, 5.0), self._dynamics)

    def simulate_angles(self, sent_s: Floats, commands: Floats, frame_times_s: Floats) -> Floats:
        """The camera's angle in the frames at `frame_times_s`, from rest at the first command."""
        demands = self.compute_demand(commands)
        state = np.zeros(3) if self.codes else np.array([demands[0], 0.0, demands[0]])
        times_s = frame_times_s - self.delay_s
        return _simulate_angles(state, sent_s, demands, times_s, self._dynamics)


@compile_kernel
def _integrate_dynamics(
    state: Floats, demand: float, duration_s: float, dynamics: tuple[float, ...]
) -> None:
    """Advance `state` in place by Euler steps. `servo_top_speed` is 0 for a speed-driven axis."""
    lag_s, acceleration, backlash, dead_band, servo_top_speed = dynamics
    shaft = state[0]
    speed = state[1]
    camera = state[2]
    while duration_s > 0:
        step_s = min(duration_s, _STEP_S)
        duration_s -= step_s
        if servo_top_speed:
            error = max(abs(demand - shaft) - dead_band, 0.0)
            desired = min(
                error / (lag_s + _STEP_S), servo_top_speed, math.sqrt(2 * acceleration * error)
            )
            change = math.copysign(desired, demand - shaft) - speed
        else:
            change = (demand - speed) * step_s / (lag_s + _STEP_S)
        speed += min(max(change, -acceleration * step_s), acceleration * step_s)
        shaft += speed * step_s
        camera = min(max(camera, shaft - backlash / 2), shaft + backlash / 2)
    state[0] = shaft
    state[1] = speed
    state[2] = camera


@compile_kernel
def _simulate_angles(
    state: Floats, sent_s: Floats, demands: Floats, times_s: Floats, dynamics: tuple[float, ...]
) -> Floats:
    angles = np.empty(len(times_s))
    now_s = sent_s[0]
    index = 0
    for i in range(len(times_s)):
        while index + 1 < len(sent_s) and sent_s[index + 1] <= times_s[i]:
            _integrate_dynamics(state, demands[index], sent_s[index + 1] - now_s, dynamics)
            index += 1
            now_s = sent_s[index]
        _integrate_dynamics(state, demands[index], times_s[i] - now_s, dynamics)
        now_s = max(now_s, times_s[i])
        angles[i] = state[CAMERA_DEG]
    return angles
