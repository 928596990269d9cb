"""Estimates barrel distortion as the value with which one rotation explains all point tracks."""

import cv2
import numpy as np

from firmware_app.estimation.lens import Lens
from firmware_app.estimation.odometry.registration import (
    Thumbnail,
    estimate_shift_px,
    fit_rotation,
    track_points,
)

_CANDIDATES = np.arange(0, 1.45, 0.05).round(2).tolist()
_MAX_CORNERS = 200
_MIN_CORNERS = 30
_TOLERANCE_PX = 0.5
_MAX_COST_RATIO = 0.8


def fit_barrel(
    pairs: list[tuple[Thumbnail, Thumbnail]], hfov_deg: float, current_barrel: float
) -> float:
    """Grid search on frames a few degrees apart. `current_barrel` stays unless clearly beaten."""
    tracks = []
    for before, after in pairs:
        corners = cv2.goodFeaturesToTrack(before.grey, _MAX_CORNERS, 0.02, 6, blockSize=7)
        if corners is not None:
            shift_px = estimate_shift_px(before.grey, after.grey)
            tracks.append(track_points(before.grey, after.grey, corners[:, 0], shift_px)[:2])
    tracks = [track for track in tracks if len(track[0]) >= _MIN_CORNERS]

    def compute_cost(barrel: float) -> float:
        lens = Lens.from_hfov(*pairs[0][0].lens[:2], hfov_deg, barrel)
        residuals = (fit_rotation(lens, *track, _TOLERANCE_PX)[1] for track in tracks)
        return sum(float(np.minimum(each, _TOLERANCE_PX).mean()) for each in residuals)

    best: float = min(_CANDIDATES, key=compute_cost)
    is_better = compute_cost(best) < _MAX_COST_RATIO * compute_cost(current_barrel)
    return best if is_better else current_barrel
