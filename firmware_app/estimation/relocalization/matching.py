"""Registers a frame against a keyframe that may have been captured in very different lighting.

Both are reduced to gradient orientations, which are stable across dusk, lamps and infrared.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple

import cv2
import numpy as np

from firmware_app.estimation.lens import Lens, compute_pan_gain
from firmware_app.estimation.odometry.registration import Thumbnail, fit_rotation
from firmware_app.geometry import Floats, Image, Pair

_TILE_PX = 24
_STRIDE_PX = 22
_SEARCH_RADIUS_PX = 6
_MIN_CORRELATION = 0.3
_INLIER_TOLERANCE_PX = 1.0
_MIN_INLIERS = 6
_MIN_INLIER_RATIO = 0.3
_MESH_PX = 8  # between the points that are projected exactly
_CELL_PX = 3  # thumbnail pixels per cell of an edge map
_CANVAS = 128, 96  # cells of an edge map, with padding for the correlation
_SHIFTS = [np.abs(np.fft.fftfreq(side, 1 / side)) for side in _CANVAS]  # in cells, by DFT index
_MIN_OVERLAP = 0.3


class ViewDirection(NamedTuple):
    """An optical axis: right of the map's zero, and above the horizon."""

    azimuth_deg: float
    elevation_deg: float


class KeyframeMatch(NamedTuple):
    """The measured direction and focal length of a query, and the evidence for them."""

    direction: ViewDirection
    focal_px: float
    inlier_count: int  # of tiles
    inlier_ratio: float  # of the tiles that were searched for
    compute_similarity: Callable[[], float]  # lazy, since only a jump of the estimate needs it


def _to_rotation_matrix(direction: ViewDirection) -> Floats:
    """From camera rays to world rays."""
    pan = cv2.Rodrigues(np.radians([0, direction.azimuth_deg, 0]))[0]
    matrix: Floats = pan @ cv2.Rodrigues(np.radians([direction.elevation_deg, 0, 0]))[0]
    return matrix


def _compute_edges(grey: Image, blur_px: float) -> Image:
    """Contrast-normalized double-angle gradients, which are invariant to contrast reversal."""
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), blur_px)
    x = cv2.Sobel(smooth, -1, 1, 0)
    y = cv2.Sobel(smooth, -1, 0, 1)
    xx = x * x
    yy = y * y
    power = xx + yy
    power += cv2.blur(power, (15, 15)) * 0.5 + 2
    return cv2.merge([(xx - yy) / power, 2 * x * y / power])


def _build_background_mask(thumbnail: Thumbnail) -> Image:
    """1 on the background, and 0 on the subject."""
    mask = np.ones(thumbnail.grey.shape, np.uint8)
    if thumbnail.subject:
        cv2.rectangle(mask, [round(value) for value in thumbnail.subject], (0,), cv2.FILLED)
    return mask


@cache
def _build_mesh(width_px: int, height_px: int) -> Floats:
    columns, rows = (np.arange(-1, side // _MESH_PX + 2) for side in (width_px, height_px))
    return (np.dstack(np.meshgrid(columns, rows)) + 0.5) * _MESH_PX - 0.5


def _warp_image(image: Image, mesh_px: Floats, size_px: tuple[int, int], border: int) -> Image:
    """Remap `image` by bilinear interpolation of `mesh_px`, the source point of each mesh node."""
    dense = cv2.resize(mesh_px.astype(np.float32), None, fx=_MESH_PX, fy=_MESH_PX)
    sources = dense[_MESH_PX : _MESH_PX + size_px[1], _MESH_PX : _MESH_PX + size_px[0]]
    return cv2.remap(image, sources, None, cv2.INTER_LINEAR, borderMode=border)


def match_thumbnails(
    keyframe: Thumbnail,
    keyframe_direction: ViewDirection,
    query: Thumbnail,
    direction: ViewDirection,
) -> KeyframeMatch | None:
    """Refine the query's `direction` and focal length, which must be right to a few pixels.

    Each iteration warps the keyframe into the query, matches tiles, and fits a rotation to them.
    """
    lens = query.lens
    size_px = lens[:2]
    scale = lens.focal_px / keyframe.lens.focal_px
    tolerance_px = _INLIER_TOLERANCE_PX * math.sqrt(max(scale, 1))
    query_edges = _compute_edges(query.grey, 0.8 * max(scale, 1))
    query_mask = _build_background_mask(query)
    keyframe_mask = _build_background_mask(keyframe)
    to_keyframe = _to_rotation_matrix(keyframe_direction)
    for _ in range(3):
        rays = lens.to_rays(_build_mesh(*size_px)) @ _to_rotation_matrix(direction).T @ to_keyframe
        mesh_px = keyframe.lens.to_pixels(rays)
        warped = _warp_image(keyframe.grey, mesh_px, size_px, cv2.BORDER_REPLICATE)
        mask = query_mask * _warp_image(keyframe_mask, mesh_px, size_px, cv2.BORDER_CONSTANT)
        warped_edges = _compute_edges(warped, 0.7 * max(scale, 1))
        starts, ends, tile_count = _match_tiles(warped_edges, query_edges, mask)
        if len(starts) < _MIN_INLIERS:
            return None
        rotation, residuals_px = fit_rotation(lens, starts, ends, tolerance_px)
        azimuth_per_deg = 1 / compute_pan_gain(direction.elevation_deg, min_gain=0.3)
        direction = ViewDirection(
            direction.azimuth_deg + rotation.right_deg * azimuth_per_deg,
            direction.elevation_deg + rotation.up_deg,
        )
        lens = lens.with_zoom(rotation.zoom)
        step_px = math.radians(math.hypot(*rotation[:2])) * lens.focal_px
        if step_px < _SEARCH_RADIUS_PX / 2 and abs(rotation.zoom - 1) < 0.015:
            inliers = residuals_px < tolerance_px
            count = int(inliers.sum())
            if count < max(_MIN_INLIERS, _MIN_INLIER_RATIO * tile_count):
                return None
            similarity = partial(
                _compute_similarity, warped, starts[inliers], query.grey, ends[inliers], scale
            )
            return KeyframeMatch(direction, lens.focal_px, count, count / tile_count, similarity)
    return None


def _compute_similarity(
    warped: Image, starts_px: Floats, query: Image, ends_px: Floats, scale: float
) -> float:
    """The normalized cross-correlation of grey tiles, which is near 1 only in similar lighting.

    It is the lower quartile, since a few tiles correlate by chance.
    """
    blurred = cv2.GaussianBlur(query, (0, 0), 0.5 * scale)  # as upscaling blurred `warped`
    products = _extract_tiles(warped, starts_px) * _extract_tiles(blurred, ends_px)
    return float(np.sort(products.sum(axis=1))[len(products) // 4])


def _extract_tiles(grey: Image, centres_px: Floats) -> Floats:
    """One row for each tile, with zero mean and unit norm."""
    size = _TILE_PX, _TILE_PX
    tiles = np.array([cv2.getRectSubPix(grey, size, centre) for centre in centres_px.tolist()])
    levels: Floats = tiles.reshape(len(tiles), -1).astype(np.float32)
    levels -= levels.mean(axis=1, keepdims=True)
    levels /= np.linalg.norm(levels, axis=1, keepdims=True) + 1e-6
    return levels


def _match_tiles(before: Image, after: Image, mask: Image) -> tuple[Floats, Floats, int]:
    """Block matching. Returns the matched tiles' centres in each image, and the number searched."""
    pairs = []
    tile_count = 0
    span = _TILE_PX + 2 * _SEARCH_RADIUS_PX
    for top in range(0, before.shape[0] - span + 1, _STRIDE_PX - 1):
        for left in range(1, before.shape[1] - span + 1, _STRIDE_PX):
            x = left + _SEARCH_RADIUS_PX
            y = top + _SEARCH_RADIUS_PX
            tile = slice(y, y + _TILE_PX), slice(x, x + _TILE_PX)
            if cv2.countNonZero(mask[tile]) < 0.85 * _TILE_PX**2 or cv2.norm(before[tile]) < 3:
                continue
            tile_count += 1
            window = after[top : top + span, left : left + span]
            scores = cv2.matchTemplate(window, before[tile], cv2.TM_CCOEFF_NORMED)
            _, peak, _, (column, row) = cv2.minMaxLoc(scores)
            is_interior = min(column, row) > 0 and max(column, row) < 2 * _SEARCH_RADIUS_PX
            if peak > _MIN_CORRELATION and is_interior:
                found_x = left + _interpolate_peak(scores[row], column)
                found_y = top + _interpolate_peak(scores[:, column], row)
                pairs.append((x, y, found_x, found_y))
    centres = np.reshape(pairs, (-1, 4)) + (_TILE_PX - 1) / 2
    return centres[:, :2], centres[:, 2:], tile_count


def _interpolate_peak(scores: Floats, index: int) -> float:
    """The vertex of the parabola through three scores."""
    before, peak, after = scores[index - 1 : index + 2].tolist()
    return float(index + 0.5 * (after - before) / (2 * peak - before - after + 1e-9))


class EdgeMap(NamedTuple):
    """The DFT of a frame's edges on a coarse azimuth-elevation grid, where a pan is a shift."""

    spectrum: Image
    size: Pair  # of the frame, in cells
    cell_deg: float

    @classmethod
    def from_thumbnail(
        cls, thumbnail: Thumbnail, elevation_deg: float, cell_deg: float
    ) -> "EdgeMap":
        grey, lens, _ = thumbnail
        cell_px = math.radians(cell_deg) * lens.focal_px
        mask = _build_background_mask(thumbnail)
        edges = _compute_edges(grey, max(cell_px / _CELL_PX, 1) * 0.8) * mask[..., None]
        x, y = np.radians((_build_mesh(*_CANVAS) - np.divide(_CANVAS, 2)) * cell_deg).T
        up = math.radians(elevation_deg) - y
        rays = np.array([np.sin(x) * np.cos(up), -np.sin(up), np.cos(x) * np.cos(up)])
        mesh_px = lens.to_pixels(rays.T @ _to_rotation_matrix(ViewDirection(0, elevation_deg)))
        edges = cv2.GaussianBlur(edges, (0, 0), 0.6 * cell_px)
        cells = _warp_image(edges, mesh_px, _CANVAS, cv2.BORDER_CONSTANT)
        cells -= cv2.blur(cells, (7, 7))  # high-pass, or every horizon would match every other
        width, height = np.minimum(np.divide(lens.fov_deg, cell_deg), _CANVAS).tolist()
        cells *= math.sqrt(width * height) / (cv2.norm(cells) + 1e-6)
        return cls(cv2.dft(cells), (width, height), cell_deg)

    def find_shift(self, query: "EdgeMap") -> tuple[float, float, float]:
        """The cross-correlation's peak in standard deviations, and its degrees right and up."""
        product = cv2.mulSpectrums(self.spectrum, query.spectrum, 0, conjB=True)
        weights = _compute_overlap_weights(self.size, query.size)
        scores = cv2.idft(product, flags=cv2.DFT_SCALE)[..., 0] * weights
        _, peak, _, location = cv2.minMaxLoc(scores)
        x, y = (
            (index + side // 2) % side - side // 2
            for index, side in zip(location, _CANVAS, strict=True)
        )
        return peak, x * self.cell_deg, -y * self.cell_deg


def choose_cell_deg(lens: Lens) -> float:
    """An edge map's cell size. Quantized, so that one map of a query serves many keyframes."""
    return float(1.25 ** round(math.log(math.degrees(_CELL_PX / lens.focal_px), 1.25)))


@lru_cache(maxsize=4)
def _compute_overlap_weights(first_size: Pair, second_size: Pair) -> Floats:
    """For each shift: the inverse square root of the overlapping cells, or 0 if they are few."""
    widths, heights = (
        np.clip((a + b) / 2 - shifts, 0, min(a, b), dtype=np.float32)
        for a, b, shifts in zip(first_size, second_size, _SHIFTS, strict=True)
    )
    cells = np.outer(heights, widths)
    weights: Floats = (cells > _MIN_OVERLAP * cells[0, 0]) / np.sqrt(cells + 1)
    return weights
