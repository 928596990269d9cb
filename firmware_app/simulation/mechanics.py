"""The motor dynamics of a simulated gimbal. It shares no code with the controller's model."""

import math
from collections import deque
from dataclasses import dataclass

from firmware_app.geometry import Pair

_TICK_S = 0.002
MAX_ZOOM = 6.0


@dataclass(frozen=True)
class MotorSpec:
    """A gimbal's mechanical parameters. The defaults have a cheap one's imperfections."""

    top_speed_deg_s: float = 120.0
    curve: float = 3.0  # 0 is a straight speed table; higher is more nearly exponential
    min_speed_deg_s: float = 0.3
    response_s: float = 0.05
    acceleration_deg_s2: float = 700.0
    backlash_deg: float = 0.3
    servo_speed_deg_s: float = 250.0
    servo_dead_band_deg: float = 0.2
    servo_gain: float = 1.08
    jitter_deg: float = 0.0  # the amplitude of the camera's vibration
    command_delay_s: float = 0.02
    stops_deg: Pair = (175.0, 60.0)
    signs: tuple[int, int] = (1, 1)
    swapped: bool = False


class Motor:
    """One axis, with lag, acceleration limit, end stops, and backlash from shaft to camera."""

    def __init__(self, spec: MotorSpec, stop_deg: float) -> None:
        self._spec = spec
        self._stop_deg = stop_deg
        self.shaft_deg = 0.0
        self.angle_deg = 0.0
        self.speed_deg_s = 0.0
        self.commanded_deg_s = 0.0
        self.goal_deg: float | None = None
        self.hit_stop = False

    def apply_command(self, kind: str, value: float) -> None:
        """`kind` is "goal" (degrees), "rate" (degrees per second) or "throttle" (-1 to 1)."""
        spec = self._spec
        self.goal_deg = value * spec.servo_gain if kind == "goal" else None
        if kind == "throttle" and value:
            fraction = (
                math.expm1(spec.curve * abs(value)) / math.expm1(spec.curve)
                if spec.curve
                else abs(value)
            )
            value = math.copysign(
                spec.min_speed_deg_s + fraction * (spec.top_speed_deg_s - spec.min_speed_deg_s),
                value,
            )
        self.commanded_deg_s = 0.0 if kind == "goal" else value

    def displace_shaft(self, deg: float) -> None:
        """Rotate the shaft by `deg` instantly, as by hand."""
        self.shaft_deg = max(-self._stop_deg, min(self.shaft_deg + deg, self._stop_deg))
        self.angle_deg = self.shaft_deg

    def tick(self) -> None:
        """Integrate one time step, by the semi-implicit Euler method."""
        spec = self._spec
        if self.goal_deg is None:
            acceleration = (self.commanded_deg_s - self.speed_deg_s) / spec.response_s
        else:
            # A spring-damper, with no spring force inside the dead band.
            error_deg = self.goal_deg - self.shaft_deg
            is_driven = abs(error_deg) > spec.servo_dead_band_deg
            desired_deg_s = error_deg / spec.response_s if is_driven else 0.0
            desired_deg_s = max(-spec.servo_speed_deg_s, min(desired_deg_s, spec.servo_speed_deg_s))
            acceleration = (desired_deg_s - self.speed_deg_s) * 3 / spec.response_s
        max_acceleration = spec.acceleration_deg_s2 * (1 if self.goal_deg is None else 5)
        self.speed_deg_s += max(-max_acceleration, min(acceleration, max_acceleration)) * _TICK_S
        self.shaft_deg += self.speed_deg_s * _TICK_S
        if abs(self.shaft_deg) > self._stop_deg:
            self.shaft_deg = math.copysign(self._stop_deg, self.shaft_deg)
            self.speed_deg_s = 0.0
            self.hit_stop = True
        slack_deg = self.shaft_deg - self.angle_deg
        if abs(slack_deg) > spec.backlash_deg / 2:
            self.angle_deg = self.shaft_deg - math.copysign(spec.backlash_deg / 2, slack_deg)


class Mechanics:
    """The pan and tilt motors and the zoom, behind a command delay."""

    def __init__(self, motor_spec: MotorSpec, start_s: float = 0.0) -> None:
        self.motor_spec = motor_spec
        self.time_s = start_s
        self.motors = [Motor(motor_spec, stop_deg) for stop_deg in motor_spec.stops_deg]
        self.zoom = 1.0
        self.zoom_direction = 0
        self.jammed = False
        self.timeout_s = math.inf  # when the last command expires and the motors stop
        self._homing_until_s = -math.inf
        self._commands: deque[tuple[float, int, str, float]] = deque()

    def send_command(self, axis: int, kind: str, value: float) -> None:
        self._commands.append((self.time_s + self.motor_spec.command_delay_s, axis, kind, value))

    def set_orientation(self, direction_deg: Pair) -> None:
        for motor, angle_deg in zip(self.motors, direction_deg, strict=True):
            motor.shaft_deg = angle_deg
            motor.angle_deg = angle_deg

    def start_homing(self, duration_s: float) -> None:
        """As after a power cut: drive to zero and ignore commands for `duration_s`."""
        self._homing_until_s = self.time_s + duration_s
        self.zoom_direction = 0

    def run_until(self, time_s: float) -> None:
        while self.time_s + _TICK_S <= time_s:
            self.time_s += _TICK_S
            while self._commands and self._commands[0][0] <= self.time_s:
                _, axis, kind, value = self._commands.popleft()
                self.motors[axis].apply_command(kind, value)
            if self.time_s >= self.timeout_s:
                self.timeout_s = math.inf
                self.zoom_direction = 0
                for motor in self.motors:
                    motor.apply_command("rate", 0)
            if self.time_s < self._homing_until_s:
                for motor in self.motors:
                    is_last_tick = self.time_s + 2 * _TICK_S >= self._homing_until_s
                    motor.apply_command(
                        "rate", max(-80, min(-5 * motor.shaft_deg, 80)) * (not is_last_tick)
                    )
            for motor in () if self.jammed else self.motors:
                motor.tick()
            if self.zoom_direction:
                self.zoom = max(
                    1.0, min(self.zoom * 1.6 ** (self.zoom_direction * _TICK_S), MAX_ZOOM)
                )

    def _apply_mounting(self, pan: float, tilt: float) -> Pair:
        pan = pan * self.motor_spec.signs[0]
        tilt = tilt * self.motor_spec.signs[1]
        return (tilt, pan) if self.motor_spec.swapped else (pan, tilt)

    @property
    def view_deg(self) -> Pair:
        """The camera's ground-truth orientation, positive right and up."""
        jitters = (
            math.sin(rate * self.time_s + 2 * math.sin(0.37 * rate * self.time_s))
            for rate in (23, 17)
        )
        pan, tilt = (
            motor.angle_deg + self.motor_spec.jitter_deg * jitter
            for motor, jitter in zip(self.motors, jitters, strict=True)
        )
        return self._apply_mounting(pan, tilt)

    @property
    def view_deg_s(self) -> Pair:
        return self._apply_mounting(
            *(motor.speed_deg_s * (not self.jammed) for motor in self.motors)
        )
