"""A user's video as the scene in which a virtual camera pans and tilts."""

import math
from collections.abc import Iterable

import cv2
import numpy as np

from firmware_app.camera.files import Frame
from firmware_app.geometry import Box, Image, Pair
from firmware_app.simulation.mechanics import MAX_ZOOM
from firmware_app.simulation.world import CameraView

_VIDEO_HFOV_DEG = 60.0
_VIEW_FRACTION = 0.6  # of the video's width and height


class VideoScene:
    """Treats each video frame as a pinhole image, and reprojects it by a homography."""

    def __init__(self, video: Iterable[Frame], is_full_frame: bool = False) -> None:
        """The widest view covers `_VIEW_FRACTION` of the video, or all if `is_full_frame`."""
        self._frames = iter(video)
        self._frame = next(self._frames)
        self.ended = False
        height, width = self._frame.image.shape[:2]
        self._source_view = CameraView((width, height), _VIDEO_HFOV_DEG)
        self._view_fraction = 1.0 if is_full_frame else _VIEW_FRACTION
        scale = (
            min(1280 / max(width, height), 1)
            if is_full_frame
            else min(640 / max(width, height), 2 * _VIEW_FRACTION)
        )
        self.size_px = max(round(width * scale / 2) * 2, 64), max(round(height * scale / 2) * 2, 48)
        self.hfov_deg = 2 * math.degrees(
            math.atan(self._view_fraction * width / 2 / self._source_view.focal_px)
        )

    @property
    def max_angles_deg(self) -> Pair:
        """The pan and tilt limits that keep most of the view inside the video."""
        right, up = (
            math.degrees(math.atan(0.33 * side / self._source_view.focal_px))
            for side in self._source_view.size_px
        )
        return right, up

    @property
    def heights_px(self) -> Pair:
        """The heights, in video pixels, of the narrowest and the widest view."""
        widest_px = self._view_fraction * self._source_view.size_px[1]
        return widest_px / MAX_ZOOM, widest_px

    def to_direction_deg(self, point_px: Pair) -> Pair:
        """Return the azimuth and elevation of a point in the video."""
        width, height = self._source_view.size_px
        focal_px = self._source_view.focal_px
        x = point_px[0] - width / 2
        y = height / 2 - point_px[1]
        return math.degrees(math.atan2(x, focal_px)), math.degrees(
            math.atan2(y, math.hypot(x, focal_px))
        )

    def project_box(self, view: CameraView, box: Box) -> Box:
        """Return the bounding box in `view` of a box in the video."""
        corners = [
            view.project(self.to_direction_deg((x, y))) or (0, 0)
            for x in (box.x, box.x + box.w)
            for y in (box.y, box.y + box.h)
        ]
        left, top = np.min(corners, axis=0).tolist()
        right, bottom = np.max(corners, axis=0).tolist()
        return Box(left, top, right - left, bottom - top)

    def locate_view(self, view: CameraView) -> Box:
        """Return `view` in video pixels, linearized at its centre."""
        centre_px = self._source_view.project(view.orientation_deg) or (0, 0)
        patch = Box.from_centre(centre_px, (1, 1))
        return (
            Box(0, 0, *view.size_px).to_relative(self.project_box(view, patch)).to_absolute(patch)
        )

    def render(self, view: CameraView, time_s: float) -> Image:
        while self._frame.time_s < time_s and not self.ended:
            next_frame = next(self._frames, None)
            self._frame = next_frame or self._frame
            self.ended = next_frame is None
        width, height = self._source_view.size_px
        points = [(width * x, height * y) for x in (0.3, 0.7) for y in (0.3, 0.7)]
        projected = [view.project(self.to_direction_deg(point)) or point for point in points]
        warp = cv2.getPerspectiveTransform(
            np.array(points, np.float32), np.array(projected, np.float32)
        )
        return cv2.warpPerspective(self._frame.image, warp, view.size_px)

    def get_subject_deg(self, time_s: float) -> Pair | None:
        return None

    def get_subject_box(self, view: CameraView, time_s: float) -> Box | None:
        return None
