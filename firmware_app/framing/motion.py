"""Whether an object has moved, or has changed its pose."""

import math

import cv2

from firmware_app.association.frames import RegisteredFrame
from firmware_app.geometry import Box, Image
from firmware_app.tracking.patches import extract_antialiased_patch

_MIN_DISPLACEMENT = 0.3  # as a fraction of the box's size
_SAME_POSE_CORRELATION = 0.88


def has_moved(before: Box, after: Box) -> bool:
    """Opposite edges must shift in the same direction, so that partial occlusion does not count."""
    shifts = []
    for axis in (0, 1):
        near = after[axis] - before[axis]
        far = near + after[axis + 2] - before[axis + 2]
        shifts.append(min(abs(near), abs(far)) * (near * far > 0))
    # A subject that approaches along the optical axis grows in both dimensions instead.
    has_grown = min(after.w / before.w, after.h / before.h) > 1 + 2 * _MIN_DISPLACEMENT
    return math.hypot(*shifts) > _MIN_DISPLACEMENT * before.side or has_grown


def extract_pose_patch(frame: RegisteredFrame, box: Box) -> Image:
    return extract_antialiased_patch(frame.image, box.scale_by(0.9), 12, 24)


def has_pose_changed(before: Image, after: Image) -> bool:
    correlation = cv2.matchTemplate(after, before, cv2.TM_CCOEFF_NORMED)[0, 0]
    return bool(correlation < _SAME_POSE_CORRELATION)


class StationaryDetector:
    """Records when a target last moved, and whether it ever has, which excludes a poster."""

    def __init__(self, frame: RegisteredFrame, box: Box) -> None:
        self.moved_s = frame.time_s
        self.has_ever_moved = False  # a change of appearance counts too
        self._anchor_box = frame.to_world(box)
        self._template = extract_pose_patch(frame, box)

    def update(self, frame: RegisteredFrame, box: Box) -> None:
        if has_moved(self._anchor_box, world_box := frame.to_world(box)):
            self._anchor_box = world_box
            self.moved_s = frame.time_s
            self.has_ever_moved = True
        if not self.has_ever_moved:
            self.has_ever_moved = has_pose_changed(self._template, extract_pose_patch(frame, box))
