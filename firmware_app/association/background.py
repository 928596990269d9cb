"""Template matching against the background that was around the target at an earlier time."""

import cv2

from firmware_app.association.frames import RegisteredFrame
from firmware_app.geometry import Box, Image, ImageTransform, clamp, get_image_bounds
from firmware_app.tracking.patches import extract_antialiased_patch

_TARGET_SIDE_PX = 12
_REGION_SIDES = 14
_SEARCH_RADIUS_PX = 36  # for camera motion that was not measured


def _extract_patch(frame: RegisteredFrame, world_box: Box, scale: float) -> Image:
    size_px = (max(round(side * scale), 1) for side in world_box.size)
    return extract_antialiased_patch(frame.image, frame.to_image(world_box), *size_px)


class BackgroundModel:
    """A reduced image of the surroundings of `box`."""

    def __init__(self, frame: RegisteredFrame, box: Box) -> None:
        region = Box.from_centre(box.centre, (_REGION_SIDES * box.side,) * 2)
        region = frame.to_world(region.clamp_to(frame.bounds.scale_by(1.1)))
        self._scale = scale = _TARGET_SIDE_PX / frame.to_world(box).side
        self._to_model = ImageTransform((-scale * region.x, -scale * region.y), scale).transform_box
        self._image = _extract_patch(frame, region, scale)
        self._target_box = self._to_model(frame.to_world(box))

    def compute_similarity(self, frame: RegisteredFrame, box: Box) -> float:
        """The best correlation of `box` with the background near it, outside the target."""
        box = frame.to_world(box)
        w, h = (clamp(side * self._scale, 5, 60) / self._scale for side in box.size)
        template = _extract_patch(frame, Box.from_centre(box.centre, (w, h)), self._scale)
        rows, columns = template.shape[:2]
        size_px = columns + 2 * _SEARCH_RADIUS_PX, rows + 2 * _SEARCH_RADIUS_PX
        region = Box.from_centre(self._to_model(box).centre, size_px)
        x, y, w, h = map(int, region.intersection(get_image_bounds(self._image)))
        if w <= columns or h <= rows or template.std(axis=(0, 1)).max() < 1:
            return 0.0
        scores = cv2.matchTemplate(
            self._image[y : y + h, x : x + w], template, cv2.TM_CCOEFF_NORMED
        )
        mask = self._target_box.scale_by(1.2).translate_by(-x - columns / 2, -y - rows / 2)
        cv2.rectangle(scores, [round(value) for value in mask], (0,), cv2.FILLED)
        return float(scores.max())
