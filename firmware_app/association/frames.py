"""Frames, registered to world coordinates.

World coordinates are angles, in pixels of the first frame. Camera rotation and zoom do not change
them.
"""

import math
from bisect import bisect
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from firmware_app.camera.files import Frame
from firmware_app.geometry import IDENTITY_TRANSFORM, Image, ImageTransform, get_image_bounds
from firmware_app.tracking.patches import extract_antialiased_patch, extract_patch

_MAX_HISTORY_LENGTH = 6
_MIN_CHANGE_LEVELS = 20
_MIN_JUMP_LEVELS = 5
_MIN_JUMP_RATIO = 1.5


@dataclass(eq=False)
class RegisteredFrame:
    """An image, with the transform from world coordinates to its pixels."""

    image: Image
    time_s: float
    transform: ImageTransform = IDENTITY_TRANSFORM

    def __post_init__(self) -> None:
        self.bounds = get_image_bounds(self.image)
        self.to_image = self.transform.transform_box
        self.to_world = self.transform.inverse.transform_box

    @cached_property
    def thumbnail(self) -> Image:
        return extract_antialiased_patch(self.image, self.bounds, 48, 36)

    @cached_property
    def is_blank(self) -> bool:
        return bool(np.ptp(self.thumbnail) < 8)

    def differs_from(self, other: "RegisteredFrame") -> bool:
        """Whether any part of the image has changed."""
        return cv2.norm(self.thumbnail, other.thumbnail, cv2.NORM_INF) > _MIN_CHANGE_LEVELS

    @cached_property
    def illumination(self) -> tuple[float, ...]:
        """Logarithms of the mean blue, green and red, and of the range of chroma."""
        samples = extract_patch(self.image, self.bounds, 16, 12)
        chromas = np.sort(cv2.cvtColor(samples, cv2.COLOR_BGR2YCrCb).reshape(-1, 3)[:, 1:], axis=0)
        chroma_range = int((chromas[-32] - chromas[32]).sum()) / 2  # without the outer sixths
        return *(math.log(mean + 8) for mean in cv2.mean(samples)[:3]), math.log1p(chroma_range)


class FrameRegistry:
    """Accumulates the camera's motion, and retains it so that a past frame can be registered."""

    def __init__(self) -> None:
        self._transforms = deque([(0.0, IDENTITY_TRANSFORM)], maxlen=2000)

    def register_frame(self, frame: Frame, transform: ImageTransform) -> RegisteredFrame:
        """`transform` is the background's motion since the previous frame."""
        self._transforms.append((frame.time_s, self._transforms[-1][1].compose_with(transform)))
        return RegisteredFrame(*frame, self._transforms[-1][1])

    def register_past_frame(self, frame: Frame) -> RegisteredFrame:
        index = bisect(self._transforms, frame.time_s, key=lambda entry: entry[0])
        return RegisteredFrame(*frame, self._transforms[max(index - 1, 0)][1])


def is_discontinuous(frames: Sequence[RegisteredFrame]) -> bool:
    """Whether most of the last image changed by a measured rotation, or else by a jolt."""
    *earlier, last = (
        float(np.median(cv2.absdiff(a.thumbnail, b.thumbnail))) for a, b in pairwise(frames)
    )
    has_rotated = frames[-1].transform != frames[-2].transform
    # Constant unmeasured motion, as of a hand-held camera, is no jolt.
    baseline = 0 if has_rotated else min(earlier, default=0)
    return last > max(_MIN_JUMP_LEVELS, _MIN_JUMP_RATIO * baseline)


def extend_history(history: list[RegisteredFrame], frame: RegisteredFrame) -> None:
    """Append `frame`, and retain the first, the last and a few evenly spaced frames between."""
    if not history or frame.time_s > history[-1].time_s:
        history.append(frame)
    while len(history) > _MAX_HISTORY_LENGTH:
        inner = range(1, len(history) - 1)
        del history[min(inner, key=lambda i: history[i + 1].time_s - history[i - 1].time_s)]
