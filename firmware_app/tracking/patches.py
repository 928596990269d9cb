"""Extracts fixed-size patches from a frame, at a cost independent of the frame's size."""

import cv2
import numpy as np

from firmware_app.geometry import Box, Image

_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


def extract_patch(frame: Image, region: Box, width_px: int, height_px: int) -> Image:
    """Resample `region` bilinearly to a BGR patch, replicating the frame's border."""
    step_x = region.w / width_px
    step_y = region.h / height_px
    to_frame = np.array(
        [[step_x, 0.0, region.x + step_x / 2 - 0.5], [0.0, step_y, region.y + step_y / 2 - 0.5]]
    )
    patch = cv2.warpAffine(
        frame, to_frame, (width_px, height_px), flags=_FLAGS, borderMode=cv2.BORDER_REPLICATE
    )
    return as_bgr(patch)


def as_bgr(image: Image) -> Image:
    if image.ndim == 2:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    return cv2.cvtColor(image, cv2.COLOR_BGRA2BGR) if image.shape[2] == 4 else image


def extract_antialiased_patch(frame: Image, region: Box, width_px: int, height_px: int) -> Image:
    """Resample as `extract_patch` does, with 2x2 supersampling against aliasing."""
    oversampled = extract_patch(frame, region, 2 * width_px, 2 * height_px)
    return cv2.resize(oversampled, (width_px, height_px), interpolation=cv2.INTER_AREA)


def resample_region(frame: Image, region: Box, width_px: int, height_px: int) -> Image:
    """Resample `region`, with antialiasing if it is reduced by more than 1.5 times."""
    extract = extract_antialiased_patch if region.w > 1.5 * width_px else extract_patch
    return extract(frame, region, width_px, height_px)
