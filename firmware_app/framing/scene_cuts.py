"""Detects hard cuts in edited video."""

import cv2
import numpy as np

from firmware_app.geometry import Floats, Image, get_image_bounds
from firmware_app.tracking.patches import extract_antialiased_patch

_TILE_ROW_COUNT = 3
_TILE_COLUMN_COUNT = 4
_TILE_SIDE_PX = 12
_MIN_TILE_DEVIATION = 2.0  # in grey levels; a flatter tile's correlation is mostly noise
_MIN_TEXTURED_TILE_COUNT = 4
_MIN_CUT_DISTANCE = 0.75
_MIN_DISTANCE_RATIO = 3.0  # to the recent peak, which is high during fast camera motion
_PEAK_DECAY = 0.7  # per frame


class SceneCutDetector:
    """An adaptive threshold on the median correlation distance of consecutive frames' tiles.

    Correlation is invariant to exposure and flashes. The median ignores a local change, such as a
    new slide or a passer-by.
    """

    def __init__(self) -> None:
        self._previous_tiles: Floats | None = None
        self._peak_distance = 0.0

    def detect_cut(self, image: Image) -> bool:
        """Whether `image` starts a new scene. Call this for every frame, in order."""
        tiles = _extract_tiles(image)
        if np.count_nonzero(tiles.any(axis=1)) < _MIN_TEXTURED_TILE_COUNT:
            return False  # the frames on either side of a blank interval are compared instead
        previous_tiles, self._previous_tiles = self._previous_tiles, tiles
        if previous_tiles is None:
            return False
        is_textured = tiles.any(axis=1) & previous_tiles.any(axis=1)
        if np.count_nonzero(is_textured) < _MIN_TEXTURED_TILE_COUNT:
            return False
        distance = 1 - float(np.median((tiles * previous_tiles).mean(axis=1)[is_textured]))
        threshold = max(_MIN_CUT_DISTANCE, _MIN_DISTANCE_RATIO * self._peak_distance)
        self._peak_distance = max(distance, _PEAK_DECAY * self._peak_distance)
        return distance > threshold


def _extract_tiles(image: Image) -> Floats:
    """One row of standardized grey levels per tile of a thumbnail. A flat tile's row is zero."""
    size_px = _TILE_COLUMN_COUNT * _TILE_SIDE_PX, _TILE_ROW_COUNT * _TILE_SIDE_PX
    thumbnail = extract_antialiased_patch(image, get_image_bounds(image), *size_px)
    grid = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY).reshape(
        _TILE_ROW_COUNT, _TILE_SIDE_PX, _TILE_COLUMN_COUNT, _TILE_SIDE_PX
    )
    tiles = grid.swapaxes(1, 2).reshape(-1, _TILE_SIDE_PX**2).astype(float)
    deviations = tiles.std(axis=1, keepdims=True)
    deviations[deviations < _MIN_TILE_DEVIATION] = np.inf
    standardized: Floats = (tiles - tiles.mean(axis=1, keepdims=True)) / deviations
    return standardized
