"""The camera model. Angles are degrees right and up from the image's centre."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from firmware_app.geometry import Floats, ImageTransform, Pair, clamp


class Rotation(NamedTuple):
    """The camera's rotation between two frames, and the ratio of their focal lengths."""

    right_deg: float
    up_deg: float
    zoom: float = 1.0
    roll_deg: float = 0.0  # of the scene, clockwise


class Lens(NamedTuple):
    """A radial projection: radius = focal x tan(k x angle) / k, with k^2 = 1 - barrel.

    A `barrel` of 0 is rectilinear, and 1 is an equidistant fisheye.
    """

    width_px: int
    height_px: int
    focal_px: float
    barrel: float = 0.0

    @classmethod
    def from_hfov(
        cls, width_px: int, height_px: int, hfov_deg: float, barrel: float = 0.0
    ) -> "Lens":
        unit = cls(width_px, height_px, 1.0, barrel)
        return unit.with_zoom(width_px / 2 / float(unit._to_radius_px(math.radians(hfov_deg / 2))))

    def with_zoom(self, factor: float) -> "Lens":
        return self._replace(focal_px=self.focal_px * factor)

    @property
    def _k(self) -> float:
        """The magnitude of k, which is imaginary for a `barrel` above 1."""
        return max(math.sqrt(abs(1 - self.barrel)), 1e-6)

    def _to_radius_px(self, angle_rad: Floats | float) -> Floats:
        k = self._k
        curve = np.tan if self.barrel < 1 else np.tanh
        return np.asarray(self.focal_px / k * curve(k * angle_rad))

    def _to_angle_rad(self, radius_px: Floats | float) -> Floats:
        k = self._k
        scaled = k * radius_px / self.focal_px
        return np.asarray(
            (np.arctan(scaled) if self.barrel < 1 else np.arctanh(np.minimum(scaled, 0.95))) / k
        )

    @property
    def fov_deg(self) -> Pair:
        return _compute_fov_deg(self)

    def to_rays(self, points_px: Floats) -> Floats:
        """Unit vectors with x right, y down and z forward. A pixel's centre is at its index."""
        offsets = points_px - ((self.width_px - 1) / 2, (self.height_px - 1) / 2)
        radii = np.hypot(offsets[..., :1], offsets[..., 1:]) + 1e-9
        angles = self._to_angle_rad(radii)
        return np.concatenate([offsets * (np.sin(angles) / radii), np.cos(angles)], axis=-1)

    def to_pixels(self, rays: Floats) -> Floats:
        """The inverse of `to_rays`. Rays from behind the camera project far outside the image."""
        radial = np.hypot(rays[..., :1], rays[..., 1:2]) + 1e-9
        radii = self._to_radius_px(np.minimum(np.arctan2(radial, rays[..., 2:]), 1.55))
        centre = (self.width_px - 1) / 2, (self.height_px - 1) / 2
        points: Floats = rays[..., :2] * (radii / radial) + centre
        return points

    def to_angles(self, point_px: Pair) -> Pair:
        x = point_px[0] - self.width_px / 2
        y = self.height_px / 2 - point_px[1]
        radius_px = max(math.hypot(x, y), 1e-9)
        forward = radius_px / math.tan(self._to_angle_rad(radius_px))
        right = math.atan2(x, forward)
        up = math.atan2(y, math.hypot(x, forward))
        return math.degrees(right), math.degrees(up)

    def to_point(self, angles_deg: Pair) -> Pair:
        right, up = (math.radians(clamp(angle, -85, 85)) for angle in angles_deg)
        x = math.sin(right) * math.cos(up)
        y = math.sin(up)
        radial = max(math.hypot(x, y), 1e-9)
        scale = float(self._to_radius_px(math.asin(min(radial, 0.999)))) / radial
        return self.width_px / 2 + x * scale, self.height_px / 2 - y * scale

    def compute_transform(self, point_px: Pair, rotation: Rotation) -> ImageTransform:
        """The shift and scale of the static scene near `point_px` under `rotation`."""
        right, up = self.to_angles(point_px)
        angles_deg = right - rotation.right_deg, up - rotation.up_deg
        x, y = self.with_zoom(rotation.zoom).to_point(angles_deg)
        shift_px = x - point_px[0], y - point_px[1]
        return ImageTransform.from_displacement(point_px, shift_px, rotation.zoom)


@lru_cache(maxsize=8)  # it is called many times per frame
def _compute_fov_deg(lens: Lens) -> Pair:
    width, height = (2 * math.degrees(lens._to_angle_rad(side / 2)) for side in lens[:2])
    return width, height


def compute_pan_gain(elevation_deg: float, min_gain: float) -> float:
    """Degrees of image rotation per degree of azimuth, bounded so that it can be inverted."""
    return max(math.cos(math.radians(elevation_deg)), min_gain)


def compute_azimuth_deg(rotation: Rotation, elevation_deg: float) -> float:
    """The change of azimuth. Away from the horizon, a pan appears partly as a roll."""
    elevation = math.radians(elevation_deg)
    return rotation.right_deg * math.cos(elevation) + rotation.roll_deg * math.sin(elevation)
