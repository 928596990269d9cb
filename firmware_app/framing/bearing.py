"""The subject's bearing and angular size relative to the camera, and their rates."""

import math
from typing import NamedTuple

from firmware_app.estimation.lens import Lens
from firmware_app.geometry import Box, Pair

_SMOOTHING_S = 0.15, 0.15, 0.5, 0.5  # longer for the size, which is coarsely quantized


class Bearing(NamedTuple):
    """Pairs are (right, up) from the optical axis, or (width, height). None with no subject."""

    bearing_deg: Pair | None = None
    size_deg: Pair | None = None
    bearing_rate_deg_s: Pair | None = None
    size_rate_deg_s: Pair | None = None


class BearingEstimator:
    """Converts boxes to angles, and differentiates them through a first-order low-pass filter."""

    def __init__(self) -> None:
        self._previous: tuple[int, float, tuple[float, ...]] | None = None  # ID, time and angles
        self._rates_deg_s = [0.0] * 4

    def update(self, time_s: float, lens: Lens, box: Box | None, subject_id: int) -> Bearing:
        previous = self._previous
        self._previous = None
        if box is None:
            return Bearing()
        x, y = box.centre
        left, right = (lens.to_angles((edge, y))[0] for edge in (box.x, box.x + box.w))
        top, bottom = (lens.to_angles((x, edge))[1] for edge in (box.y, box.y + box.h))
        angles_deg = (*lens.to_angles(box.centre), right - left, top - bottom)
        self._previous = subject_id, time_s, angles_deg
        if previous is None or previous[0] != subject_id:
            self._rates_deg_s = [0.0] * 4
        elif (dt_s := time_s - previous[1]) > 0:
            rows = zip(self._rates_deg_s, angles_deg, previous[2], _SMOOTHING_S, strict=True)
            self._rates_deg_s = [
                rate - math.expm1(-dt_s / smoothing_s) * ((new_deg - old_deg) / dt_s - rate)
                for rate, new_deg, old_deg, smoothing_s in rows
            ]
        x_rate, y_rate, w_rate, h_rate = self._rates_deg_s
        return Bearing(angles_deg[:2], angles_deg[2:], (x_rate, y_rate), (w_rate, h_rate))
