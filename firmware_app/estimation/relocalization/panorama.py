"""Renders the keyframes as one equirectangular panorama."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from firmware_app.estimation.lens import Lens
from firmware_app.geometry import Floats, Image, Pair
from firmware_app.tracking.patches import as_bgr

_WIDTH_PX = 1200
_MARGIN_FOVS = 0.3  # blank at each side, so that the operator can point at unmapped areas
_GRID_PX = 8  # between the points that are projected exactly


class PanoramaTile(NamedTuple):
    """An image, with its lens and the orientation at which it was captured."""

    image: Image
    lens: Lens
    orientation_deg: Pair


class Panorama(NamedTuple):
    """A snapshot of what `render_panorama` needs, so that it can run on another thread."""

    tiles: list[PanoramaTile]  # the last is the latest frame
    zero_elevation_deg: float  # above the horizon, at an orientation of zero
    to_pose: Floats  # 2 by 3: from right, up and 1 to pan and tilt
    margin_fovs: float = _MARGIN_FOVS


def render_panorama(scene: Panorama) -> tuple[Image, list[list[float]]]:
    """Return the image, and the 2 by 3 affine matrix from its pixels to pan and tilt."""
    tiles, zero_elevation_deg, to_pose, margin_fovs = scene
    centres = np.array([tile.orientation_deg for tile in tiles])
    half_fovs = np.array([tile.lens.fov_deg for tile in tiles]) / 2
    margin_deg = 2 * margin_fovs * half_fovs.max(axis=0) * (1, 0.3)
    left, low = (centres - half_fovs).min(axis=0) - margin_deg
    right, high = (centres + half_fovs).max(axis=0) + margin_deg
    step_deg = max(right - left, high - low) / _WIDTH_PX
    to_angles = np.array([[step_deg, 0, left], [0, -step_deg, high], [0, 0, 1]])
    shape = math.ceil((high - low) / step_deg), math.ceil((right - left) / step_deg)
    image = np.full((*shape, 3), 24, np.uint8)
    # Wide tiles last, as they hide the seams, and the latest frame on top.
    for tile in [*sorted(tiles[:-1], key=lambda each: -each.lens.focal_px), tiles[-1]]:
        _draw_tile(image, to_angles, tile, zero_elevation_deg)
    return image, (to_pose @ to_angles).tolist()


def _draw_tile(
    image: Image, to_angles: Floats, tile: PanoramaTile, zero_elevation_deg: float
) -> None:
    radius_px = 0.7 * np.array(tile.lens.fov_deg) / to_angles[0, 0]
    centre_px = np.linalg.solve(to_angles, (*tile.orientation_deg, 1))[:2]
    left, top = np.maximum(centre_px - radius_px, 0).astype(int)
    region = image[top : int(centre_px[1] + radius_px[1]), left : int(centre_px[0] + radius_px[0])]
    height, width = region.shape[:2]
    columns, rows = (math.ceil(side / _GRID_PX) for side in (width, height))
    x, y = np.meshgrid(
        left + (np.arange(columns) + 0.5) * width / columns,
        top + (np.arange(rows) + 0.5) * height / rows,
    )
    azimuth = np.radians(to_angles[0, 0] * x + to_angles[0, 2] - tile.orientation_deg[0])
    up = np.radians(to_angles[1, 1] * y + to_angles[1, 2] + zero_elevation_deg)
    pitch = math.radians(tile.orientation_deg[1] + zero_elevation_deg)
    # Forward and up as one complex number, so that a product applies the pitch.
    upright = (np.cos(up) * np.cos(azimuth) + 1j * np.sin(up)) * np.exp(-1j * pitch)
    rays = np.dstack([np.cos(up) * np.sin(azimuth), -upright.imag, upright.real])
    sources = cv2.resize(tile.lens.to_pixels(rays).astype(np.float32), (width, height))
    warped = cv2.remap(as_bgr(tile.image), sources[..., 0], sources[..., 1], cv2.INTER_LINEAR)
    mask = cv2.inRange(sources, (0, 0), (tile.lens.width_px - 1, tile.lens.height_px - 1))
    np.copyto(region, warped, where=mask[..., None] > 0)
