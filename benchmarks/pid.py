"""A PID baseline, tuned by grid search, with ground-truth angles and the true speed table."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.mechanics import Motor
from firmware_app.simulation.rig import Rig, RigSpec
from firmware_app.simulation.world import Figure, Trajectory, World

Gains = tuple[float, float, float]


def _build_speed_table(spec: RigSpec, top_code: int) -> np.ndarray:
    motor = Motor(spec.motor_spec, 180)
    speeds = []
    for code in range(top_code + 1):
        motor.apply_command("throttle", code / top_code)
        speeds.append(motor.commanded_deg_s)
    return np.array(speeds)


def follow_path(
    spec: RigSpec, path: Trajectory, gains: Gains, duration_s: float
) -> Iterator[tuple[float, float]]:
    """Yields times and pointing errors. The output is a speed, integrated for a servo."""
    rig = Rig(spec, World(None, [Figure([], 1, path)]))
    p, i, d = gains
    traits = GimbalSettings(protocol=spec.protocol, port="simulated").traits
    table = _build_speed_table(spec, max(traits.top_codes[0], 1))
    top_code = traits.top_codes[0]
    integrals = [0.0, 0.0]
    previous_errors = [0.0, 0.0]
    goals = [0.0, 0.0]
    previous_s = -1.0
    for now_s in np.arange(0, duration_s, 0.004).tolist():
        if not (exposure := rig.run_until(now_s)):
            continue
        yield now_s, rig.error_deg
        if now_s - previous_s < 0.8 / traits.command_hz:
            continue
        dt_s = min(now_s - previous_s, 0.2)
        previous_s = now_s
        for axis, (subject, camera) in enumerate(
            zip(path(exposure.capture_s), exposure.view.orientation_deg, strict=True)
        ):
            error = subject - camera
            integrals[axis] += error * dt_s
            speed = p * error + i * integrals[axis] + d * (error - previous_errors[axis]) / dt_s
            previous_errors[axis] = error
            if top_code:
                code = int(np.abs(table - abs(speed)).argmin())
                rig.mechanics.send_command(axis, "throttle", math.copysign(code / top_code, speed))
            else:
                goals[axis] += speed * dt_s
                rig.mechanics.send_command(axis, "goal", goals[axis])


def tune_gains(spec: RigSpec, paths: list[Trajectory], duration_s: float) -> Gains:
    """Minimize squared error over 315 gains scaled to the rig's delay, then 125 around the best."""
    best_cost = math.inf
    best = (0.0, 0.0, 0.0)

    def search_grid(grid) -> None:
        nonlocal best, best_cost
        for gains in grid:
            errors = (
                error for path in paths for _, error in follow_path(spec, path, gains, duration_s)
            )
            for cost in itertools.accumulate(error**2 for error in errors):
                if cost > best_cost:
                    break
            else:
                best_cost = cost
                best = gains

    rate = 1 / (
        spec.camera_delay_s + spec.motor_spec.command_delay_s + spec.motor_spec.response_s + 0.04
    )
    p_gains = rate * np.array([0.8, 0.95, 0.65, 1.1, 0.5, 1.3, 0.4, 1.5, 0.25])
    search_grid(
        itertools.product(
            p_gains.tolist(),
            [rate**2 * k for k in (0.1, 0.2, 0.05, 0.3, 0.45, 0.02, 0)],
            (0.3, 0.45, 0.6, 0.15, 0),
        )
    )
    factors = (1, 0.93, 1.07, 0.85, 1.15)
    search_grid(itertools.product(*([gain * k for k in factors] for gain in best)))
    return best
