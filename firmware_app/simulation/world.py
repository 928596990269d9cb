"""Renders a panorama with animated sprites, as seen by a camera on a pan-tilt gimbal."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cv2
import numpy as np

from firmware_app.geometry import Box, Floats, Image, Pair

Trajectory = Callable[[float], Pair]  # from time_s to azimuth and elevation in degrees
_MESH_PX = 16


class CameraView(NamedTuple):
    """A camera's intrinsics, orientation and angular rate during one exposure."""

    size_px: tuple[int, int]
    hfov_deg: float
    orientation_deg: Pair = (0.0, 0.0)
    angular_rate_deg_s: Pair = (0.0, 0.0)
    zoom: float = 1.0
    exposure_s: float = 1 / 100
    fisheye: float = 0.0  # from a pinhole at 0 to an equidistant lens at 1

    def compute_radius(self, angle_rad: Floats | float) -> Any:
        """Return the image radius, in focal lengths, of a ray `angle_rad` off the axis."""
        return (1 - self.fisheye) * np.tan(angle_rad) + self.fisheye * angle_rad

    @property
    def focal_px(self) -> float:
        return (
            self.zoom
            * self.size_px[0]
            / 2
            / float(self.compute_radius(math.radians(self.hfov_deg) / 2))
        )

    def project(self, direction_deg: Pair) -> Pair | None:
        """Project (azimuth, elevation) to pixels. Return None beyond about 78 degrees off axis."""
        azimuth = math.radians(direction_deg[0] - self.orientation_deg[0])
        elevation = math.radians(direction_deg[1])
        tilt = math.radians(self.orientation_deg[1])
        x = math.cos(elevation) * math.sin(azimuth)
        y = math.sin(elevation)
        z = math.cos(elevation) * math.cos(azimuth)
        y, z = y * math.cos(tilt) - z * math.sin(tilt), z * math.cos(tilt) + y * math.sin(tilt)
        if z < 0.2:
            return None
        off_axis = math.hypot(x, y) + 1e-12
        scale = self.focal_px * float(self.compute_radius(math.atan2(off_axis, z))) / off_axis
        return self.size_px[0] / 2 + x * scale, self.size_px[1] / 2 - y * scale


@dataclass
class Figure:
    """An animated sprite that moves along a trajectory."""

    images: list[Image]  # BGRA, animated forwards and backwards at 15 fps
    height_deg: float
    path: Trajectory

    def get_image(self, time_s: float) -> Image:
        count = len(self.images)
        index = int(time_s * 15) % (2 * count)
        return self.images[min(index, 2 * count - 1 - index)]

    def project_box(self, view: CameraView, time_s: float) -> Box | None:
        centre = view.project(self.path(time_s))
        rows, columns = self.get_image(time_s).shape[:2]
        height_px = 2 * view.focal_px * math.tan(math.radians(self.height_deg) / 2)
        return centre and Box.from_centre(centre, (height_px * columns / rows, height_px))


class _Background(NamedTuple):
    """A rendered background, with its cache key."""

    panorama: Image
    view: CameraView
    image: Image


@dataclass
class World:
    """A `SimulatedScene` of figures in front of a panorama."""

    panorama: Image  # equirectangular, 360 degrees wide; replace it, rather than edit in place
    figures: list[Figure] = field(default_factory=list)  # back to front; the first is the subject
    _background: _Background | None = field(default=None, init=False, repr=False)

    def get_subject_deg(self, time_s: float) -> Pair | None:
        return self.figures[0].path(time_s)

    def get_subject_box(self, view: CameraView, time_s: float) -> Box | None:
        return self.figures[0].project_box(view, time_s)

    def render(self, view: CameraView, time_s: float) -> Image:
        frame = _apply_motion_blur(self._get_background(view), view, (0.0, 0.0))
        for figure in self.figures:
            if box := figure.project_box(view, time_s):
                x0, y0 = figure.path(time_s)
                x1, y1 = figure.path(time_s + 0.01)
                _blend_sprite(
                    frame, figure.get_image(time_s), box, view, ((x1 - x0) * 100, (y1 - y0) * 100)
                )
        return frame

    def _get_background(self, view: CameraView) -> Image:
        """Return a copy of the background, which is cached while the camera is stationary."""
        panorama = self.panorama
        cached = self._background
        view = view._replace(angular_rate_deg_s=(0.0, 0.0))  # only the blur depends on it
        if cached is None or cached.panorama is not panorama or cached.view != view:
            cached = self._background = _Background(panorama, view, self._render_background(view))
        return cached.image.copy()

    def _render_background(self, view: CameraView) -> Image:
        """Trace rays on a coarse mesh, and interpolate the sampling map between them."""
        width, height = view.size_px
        columns = width // _MESH_PX + 3
        rows = height // _MESH_PX + 3
        x = ((np.arange(columns) - 0.5) * _MESH_PX - width / 2) / view.focal_px
        y = (height / 2 - (np.arange(rows)[:, None] - 0.5) * _MESH_PX) / view.focal_px
        if view.fisheye:
            radii = np.hypot(x, y) + 1e-12
            angles = np.linspace(0, 1.55, 200)
            undistortion = np.tan(np.interp(radii, view.compute_radius(angles), angles)) / radii
            x = x * undistortion
            y = y * undistortion
        tilt = math.radians(view.orientation_deg[1])
        up = y * math.cos(tilt) + math.sin(tilt)
        forward = math.cos(tilt) - y * math.sin(tilt)
        px_per_rad = self.panorama.shape[1] / math.tau
        map_x = (
            np.arctan2(x, forward) + math.radians((view.orientation_deg[0] + 180) % 360)
        ) * px_per_rad
        map_y = self.panorama.shape[0] / 2 - np.arctan2(up, np.hypot(x, forward)) * px_per_rad
        full_size = columns * _MESH_PX, rows * _MESH_PX
        inside = slice(_MESH_PX, _MESH_PX + height), slice(_MESH_PX, _MESH_PX + width)
        map_x, map_y = (
            cv2.resize(mesh.astype(np.float32), full_size)[inside] for mesh in (map_x, map_y)
        )
        return cv2.remap(self.panorama, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)


def _apply_motion_blur(image: Image, view: CameraView, object_deg_s: Pair) -> Image:
    """Box-blur by the object's motion relative to the camera during the exposure."""
    px_per_deg_s = math.radians(view.exposure_s) * view.focal_px
    dx, dy = (
        round(abs(object_rate - camera_rate) * px_per_deg_s / 2)
        for object_rate, camera_rate in zip(object_deg_s, view.angular_rate_deg_s, strict=True)
    )
    return cv2.blur(image, (2 * dx + 1, 2 * dy + 1)) if dx or dy else image


def _blend_sprite(
    frame: Image, image: Image, box: Box, view: CameraView, object_deg_s: Pair
) -> None:
    """Alpha-blend the BGRA `image` into `frame` at `box`, with motion blur."""
    padded_box = Box(box.x - 12, box.y - 12, box.w + 24, box.h + 24)  # a margin for the blur
    left, top, width, height = map(int, padded_box.intersection(Box(0, 0, *view.size_px)))
    if width and height:
        scale = box.h / image.shape[0]
        while scale < 0.5:
            image = cv2.pyrDown(image)
            scale = scale * 2
        offset_px = (scale - 1) / 2
        transform: Floats = np.array(
            [[scale, 0, box.x - left + offset_px], [0, scale, box.y - top + offset_px]]
        )
        warped = _apply_motion_blur(
            cv2.warpAffine(image, transform, (width, height)), view, object_deg_s
        )
        alpha = warped[:, :, 3].astype(np.float32) / 255
        region = frame[top : top + height, left : left + width]
        region[:] = cv2.blendLinear(
            cv2.cvtColor(warped, cv2.COLOR_BGRA2BGR), region, alpha, 1 - alpha
        )
