"""The adaptive learning rate of Liu et al. (2021), which rises as the target blurs."""

from dataclasses import dataclass

import cv2

from firmware_app.geometry import Box, Image, clamp
from firmware_app.tracking.patches import extract_patch

_PATCH_PX = 48  # fixed, so that sharpness depends on blur more than on target size


def compute_tenengrad(frame: Image, box: Box) -> float:
    """Return the mean of Gx^2 + Gy^2 from Sobel in `box`, on grey levels of 0 to 255."""
    grey = cv2.cvtColor(extract_patch(frame, box, _PATCH_PX, _PATCH_PX), cv2.COLOR_BGR2GRAY)
    gx, gy = cv2.spatialGradient(grey)
    return (cv2.norm(gx, cv2.NORM_L2SQR) + cv2.norm(gy, cv2.NORM_L2SQR)) / _PATCH_PX**2


@dataclass(frozen=True)
class AdaptiveRate:
    """rate = base rate x initial sharpness / sharpness, clamped, and 0 below the cut-off."""

    min_factor: float = 0.5  # at the paper's base rate of 0.02, the range is its 0.01 to 0.1
    max_factor: float = 5.0
    cut_off: float = 0.03  # the paper's T_c = 3.0, read as a percentage of the initial sharpness

    def compute_factor(self, sharpness: float, initial_sharpness: float) -> float:
        if sharpness <= self.cut_off * initial_sharpness:
            return 0.0
        return clamp(initial_sharpness / sharpness, self.min_factor, self.max_factor)
