"""Detects an image that stays identical while the gimbal is commanded to rotate."""

import math

_MIN_DURATION_S = 0.25
_MIN_ROTATION_DEG = 1.0
_DELAY_TOLERANCE_S = 0.12  # by which a rotation may appear later than the model predicts


class FreezeDetector:
    """A compressed still scene also repeats exactly, so only a repeat during a rotation counts."""

    def __init__(self) -> None:
        self._hidden_deg = 0.0  # predicted rotation since the image last changed
        self._changed_s = -math.inf
        self.start_s = -math.inf  # of that rotation
        self.is_frozen = False

    def add_frame(self, time_s: float, is_repeat: bool, predicted_deg: float) -> None:
        """`predicted_deg` is the commanded rotation since the previous frame."""
        if not is_repeat:
            self._changed_s = time_s
            self._hidden_deg = 0.0
        if not self._hidden_deg:
            self.start_s = time_s
        self._hidden_deg += predicted_deg * is_repeat
        deadline_s = max(self._changed_s + _MIN_DURATION_S, self.start_s + _DELAY_TOLERANCE_S)
        self.is_frozen = time_s > deadline_s and self._hidden_deg > _MIN_ROTATION_DEG

    def reset(self) -> None:
        self._hidden_deg = 0.0
        self.is_frozen = False
