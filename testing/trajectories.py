"""Trajectories for a simulated subject: functions from time to azimuth and elevation in degrees."""

import math

import numpy as np

from firmware_app.geometry import Pair
from firmware_app.simulation.world import Trajectory

_RAMP_S = 2.0


def _add_ramp(path: Trajectory) -> Trajectory:
    """Scale `path` so that it starts from rest at the image centre."""

    def get_ramped_direction(time_s: float) -> Pair:
        fraction = math.sin(math.pi / 2 * min(max(time_s, 0) / _RAMP_S, 1)) ** 2
        azimuth, elevation = path(time_s)
        return fraction * azimuth, fraction * elevation

    return get_ramped_direction


def create_slalom(swing_deg: float = 25, hertz: float = 0.25) -> Trajectory:
    """A horizontal sinusoid."""
    return _add_ramp(lambda time_s: (swing_deg * math.sin(math.tau * hertz * time_s), 0.0))


def create_random_walk(seed: int, max_speed_deg_s: float = 20) -> Trajectory:
    """A smooth aperiodic trajectory: a sum of 40 random low-frequency sinusoids per axis."""
    rng = np.random.default_rng(seed)
    rates = rng.uniform(0.25, 2.2, (2, 40))
    phases = rng.uniform(0, math.tau, (2, 40))
    speeds = 1 / (1 + rates**2)
    times_s = np.arange(0, 60, 0.1)[:, None, None]
    peak_speeds = np.abs((speeds * np.cos(rates * times_s + phases)).sum(axis=2)).max(axis=0)
    amplitudes = speeds / rates * (max_speed_deg_s * np.array([1, 0.25]) / peak_speeds)[:, None]
    start = (amplitudes * np.sin(phases)).sum(axis=1)

    def get_direction(time_s: float) -> Pair:
        azimuth, elevation = (
            (amplitudes * np.sin(rates * time_s + phases)).sum(axis=1) - start
        ).tolist()
        return azimuth, elevation

    return _add_ramp(get_direction)


def create_dashes(seed: int, max_speed_deg_s: float = 35) -> Trajectory:
    """Alternates between standing still and fast smoothstep moves to random positions."""
    rng = np.random.default_rng(seed)
    positions = [np.zeros(2)] * 2
    times_s = [0.0, 1.0]
    while times_s[-1] < 600:
        position = rng.uniform((-25, -4), (25, 4))
        dash_s = max(1.5 * float(np.hypot(*(position - positions[-1]))) / max_speed_deg_s, 0.8)
        positions += [position, position]
        times_s += [times_s[-1] + dash_s, times_s[-1] + dash_s + rng.uniform(0.5, 2)]

    def get_direction(time_s: float) -> Pair:
        index, fraction = divmod(float(np.interp(time_s, times_s, range(len(times_s)))), 1)
        start = positions[int(index)]
        end = positions[min(int(index) + 1, len(positions) - 1)]
        azimuth, elevation = (start + (end - start) * fraction**2 * (3 - 2 * fraction)).tolist()
        return azimuth, elevation

    return get_direction
