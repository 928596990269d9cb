"""The trajectories of labelled subjects, as angles for a gimbal to follow."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.folds import DATASETS, list_clips
from firmware_app.geometry import Floats, Pair

_WIDTH_DEG = 50.0
_SMOOTHING_S = 0.1
_STEP_S = 1 / 120
_RAMP_S = 1.0
_MIN_DURATION_S = 2.0
_MAX_PATHS_PER_SEQUENCE = 3


class RealPath(NamedTuple):
    name: str
    fold: str
    times_s: Floats
    angles_deg: Floats  # right and up, from where it starts

    def __call__(self, time_s: float) -> Pair:
        """Ramps up to full speed over `_RAMP_S`, and then loops forwards and backwards."""
        ramp_s = min(max(time_s, 0), _RAMP_S)
        time_s = max(time_s - _RAMP_S, 0) + ramp_s**2 / 2
        last_s = self.times_s[-1]
        index, fraction = divmod((last_s - abs(time_s % (2 * last_s) - last_s)) / _STEP_S, 1)
        before, after = (
            self.angles_deg[min(int(index) + n, len(self.times_s) - 1)] for n in (0, 1)
        )
        right, up = (before + fraction * (after - before)).tolist()
        return right, up


def _find_longest_segment(boxes: Floats) -> Floats:
    edges = np.flatnonzero(np.diff(np.r_[0, ~np.isnan(boxes[:, 0]), 0])).reshape(-1, 2)
    start, end = max(edges.tolist(), key=lambda each: each[1] - each[0])
    return boxes[start:end]


@cache
def load_real_paths() -> list[RealPath]:
    """Box centres, with the image as 50 degrees wide, vertical movement halved, and smoothed."""
    paths = []
    for fold, sequence in (each for name in DATASETS for each in list_clips(name)):
        segments = sorted(
            (_find_longest_segment(each.ground_truth) for each in sequence.subjects), key=len
        )
        for boxes in segments[-_MAX_PATHS_PER_SEQUENCE:]:
            timestamps_s = np.arange(len(boxes)) / sequence.video.fps
            times_s = np.arange(0, timestamps_s[-1], _STEP_S)
            centres = (
                (boxes[:, :2] + boxes[:, 2:] / 2) * (1, -0.5) * _WIDTH_DEG / sequence.size_px[0]
            )
            angles = np.transpose([np.interp(times_s, timestamps_s, each) for each in centres.T])
            angles = cv2.GaussianBlur(
                np.ascontiguousarray(angles), (1, 0), 0, sigmaY=_SMOOTHING_S / _STEP_S
            )
            if timestamps_s[-1] >= _MIN_DURATION_S:
                paths.append(RealPath(sequence.name, fold, times_s, angles - angles[0]))
    return paths
