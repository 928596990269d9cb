"""Detects a camera that keeps sending one frame. A working sensor's noise never repeats."""

import cv2
import numpy as np

from firmware_app.camera.raw_image import RawImage
from firmware_app.geometry import Image

FROZEN_FAULT = "The camera keeps sending the same frame. Restart it, or check its input."
_FROZEN_AFTER_S = 5.0
_MAX_FRAME_INTERVAL_S = 1.0  # a longer one is a stall, of the camera or of this process
_GRID_SIDE_COUNT = 48
_MAX_CODING_ERROR = 24  # by which an encoder may refine a keyframe in the frames after it
_MIN_CONTRAST = 24  # below this, a covered lens or a dark room may have no noise left


class FreezeDetector:
    """Compares a sparse pixel grid with a reference, and reports 5 s without a change."""

    def __init__(self) -> None:
        self._reference: Image = np.empty(0, np.uint8)
        self._previous_s = 0.0
        self._unchanged_s = 0.0
        self._is_frozen = False

    def check_frame(self, image: RawImage, time_s: float) -> bool:
        """Process a frame that arrived at `time_s`, and return whether the camera is frozen."""
        plane = image.planes[0]
        step_px = max(max(image.size_px) // _GRID_SIDE_COUNT, 1)
        grid = plane[::step_px, ::step_px].copy()
        self._unchanged_s += min(time_s - self._previous_s, _MAX_FRAME_INTERVAL_S)
        self._previous_s = time_s
        tolerance = _MAX_CODING_ERROR if image.is_predicted else 0
        reference = self._reference
        if grid.shape != reference.shape or cv2.norm(grid, reference, cv2.NORM_INF) > tolerance:
            self._reference = grid
            self._unchanged_s = 0.0
            self._is_frozen = False
        # On a still scene a predicted frame can be an exact copy, but a keyframe has new noise.
        elif self._unchanged_s >= _FROZEN_AFTER_S and not (image.is_predicted or self._is_frozen):
            low, high = np.percentile(grid, (5, 95), axis=(0, 1))
            self._is_frozen = bool(np.max(high - low) >= _MIN_CONTRAST)
            self._unchanged_s = 0.0
        return self._is_frozen
