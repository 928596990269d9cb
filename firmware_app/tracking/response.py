"""Analysis of a response map: sub-sample peak position and peak sharpness."""

import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.geometry import Floats


@compile_kernel
def interpolate_peak(before: float, centre: float, after: float) -> float:
    """Return the offset, within half a sample, of the vertex of a parabola through 3 samples."""
    curvature = before - 2 * centre + after
    return min(max(0.5 * (before - after) / curvature, -0.5), 0.5) if curvature < -1e-9 else 0.0


@compile_kernel
def refine_peak(response: Floats, column: int, row: int) -> tuple[float, float]:
    """Return the peak's sub-sample offset from the map's centre, by parabolic interpolation."""
    size = len(response)
    centre = response[row, column]
    dx = interpolate_peak(response[row, column - 1], centre, response[row, (column + 1) % size])
    dy = interpolate_peak(response[row - 1, column], centre, response[(row + 1) % size, column])
    return column + dx - size // 2, row + dy - size // 2


@compile_kernel
def compute_apce(response: Floats, minimum: float, maximum: float) -> float:
    """Average peak-to-correlation energy: (max - min)^2 / mean((F - min)^2)."""
    values = response.reshape(-1)
    floor = np.float32(minimum)
    energy = np.float32(0.0)
    for i in range(values.size):
        energy += (values[i] - floor) ** 2
    return float((maximum - minimum) ** 2 / (energy / values.size + 1e-12))


@compile_kernel
def accumulate_response(
    total: Floats, response: Floats, colour: Floats, gate: float, weight: float, fraction: float
) -> None:
    """Add `fraction * (response + colour * (gate * response + weight))` to `total`."""
    out = total.reshape(-1)
    values = response.reshape(-1)
    scores = colour.reshape(-1)
    f32 = np.float32
    for i in range(out.size):
        out[i] += f32(fraction) * (values[i] + scores[i] * (f32(gate) * values[i] + f32(weight)))
