"""Converts a goal for each knot into bands for the crop's zoom, pan and tilt, and solves them.

The zoom is solved first and independently, so that it never changes to save a pan.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from firmware_app.control.shot import Shot
from firmware_app.framing.l1_path import (
    KNOT_INTERVAL_S,
    Band,
    Smoothness,
    interpolate_path,
    solve_path,
)
from firmware_app.framing.settings import FramingSettings
from firmware_app.geometry import Box, Floats, Pair, clamp, find_truncated_axes

# Moving costs 1 per unit of distance, so an excursion from a band of weight w is followed, out and
# back, only if it lasts for more than 2 / w seconds.
_IDEAL_WEIGHT = 0.03  # of the exact composition; it mostly selects among equally short paths
_DEAD_ZONE_WEIGHT = 0.12
_TOLERANCE_WEIGHT = 15.0
_CONTAINMENT_WEIGHT = 60.0
_PRESET_WEIGHT = 60.0
_TRUNCATED_SIZE_FACTOR = 0.003  # on the zoom's weights: a box at the image's side has no true size
_HOLD_VELOCITY_WEIGHT = 20.0
_TRANSITION_FACTOR = 0.002  # on motion costs, so that it ends on the shot and not at a band's edge
_ACCELERATION_WEIGHT = 0.06
_JERK_WEIGHT = 0.04
_DRIFT_VIEWS_PER_S = 0.02  # in view heights

# The pan's and the tilt's tolerance, in multiples of the default dead zone. A configured dead zone
# is itself the tolerance.
_TOLERANCE_FACTORS = 1.7, 1.0
# The ratio by which the crop's height may differ from the shot's, and the weight beyond that.
_ZOOM_BANDS = (1.0, 0.02), (1.1, 0.3), (1.18, 6.0)
# Near the image's side a pan cannot compose the shot, so the crop shrinks by up to this ratio.
_MAX_EDGE_ZOOM_RATIO = 1.15
_EDGE_ZOOM_WEIGHT = 0.5
_CLOSING_KNOT_COUNT = round(30.0 / KNOT_INTERVAL_S)
_MEDIAN_RADIUS_KNOT_COUNT = round(1.6 / KNOT_INTERVAL_S)
_PADDING_KNOT_COUNT = 3  # their median is the padding, since a track's first box may be an outlier
_EDGE_MARGIN = 0.04  # as a fraction of the image; a box within it counts as truncated
# As fractions of the crop:
_CONTAINMENT_MARGIN = 0.03
_MAX_CONTAINED_WIDTH = 0.6  # of a wider subject, only the central part is contained

_UNBOUNDED = math.nan, math.nan


class CropGoal(NamedTuple):
    """What to show at one knot. With no field set, the crop is unconstrained."""

    shot: Shot | None = None
    subject: Box | None = None  # to contain
    preset_crop: Box | None = None
    is_holding: bool = False
    is_transition: bool = False  # to or from a preset


class CropLimits(NamedTuple):
    """The crops that are possible, in pixels."""

    image: Box
    aspect_ratio: float
    min_height_px: float
    max_height_px: float


def solve_crops(
    goals: Sequence[CropGoal], times_s: Floats, limits: CropLimits, framing: FramingSettings
) -> list[Box]:
    """One continuous path through `goals`, sampled at `times_s` from the first knot."""
    responsiveness = 4 ** (framing.tightness - 0.5)
    smoothness = _create_smoothness(goals, responsiveness)
    bands = _create_zoom_bands(goals, limits, framing)
    heights_px = solve_path(bands, smoothness, _DRIFT_VIEWS_PER_S * limits.max_height_px)
    sizes_px = [(limits.aspect_ratio * height, height) for height in heights_px.tolist()]
    columns = []
    for axis in (0, 1):
        factor = _TOLERANCE_FACTORS[axis] if framing.dead_zone is None else 1
        bands = _create_position_bands(goals, sizes_px, axis, factor, responsiveness, limits)
        path = solve_path(bands, smoothness, _DRIFT_VIEWS_PER_S * heights_px)
        columns.append(interpolate_path(path, times_s))
    heights_px = interpolate_path(heights_px, times_s)
    columns.append(np.clip(heights_px, limits.min_height_px, limits.max_height_px))
    return [
        Box.from_centre((x, y), (limits.aspect_ratio * height, height)).clamp_to(limits.image)
        for x, y, height in np.transpose(columns).tolist()
    ]


def _create_smoothness(goals: Sequence[CropGoal], responsiveness: float) -> Smoothness:
    is_holding = np.array([goal.is_holding for goal in goals])
    factors = np.where([goal.is_transition for goal in goals], _TRANSITION_FACTOR, 1)
    return Smoothness(
        np.where(is_holding, _HOLD_VELOCITY_WEIGHT, factors),
        factors * _ACCELERATION_WEIGHT / responsiveness,
        factors * _JERK_WEIGHT / responsiveness,
    )


def _create_zoom_bands(
    goals: Sequence[CropGoal], limits: CropLimits, framing: FramingSettings
) -> list[Band]:
    """Bands for the crop's height."""
    low = np.full(len(goals), limits.min_height_px)
    high = np.full(len(goals), limits.max_height_px)
    ideal = _filter_shot_heights(goals, not framing.sets_size)
    preset = np.array([goal.preset_crop.h if goal.preset_crop else math.nan for goal in goals])
    is_truncated = [
        bool(goal.subject and find_truncated_axes(goal.subject, limits.image, _EDGE_MARGIN)[0])
        for goal in goals
    ]
    # A named shot's size comes from the height estimator, which already allows for truncation.
    factors = np.where(is_truncated, 1 if framing.sets_size else _TRUNCATED_SIZE_FACTOR, 1)
    bands = [Band(low, high, math.inf), Band(preset, preset, _PRESET_WEIGHT)]
    for ratio, weight in _ZOOM_BANDS:
        bounds = np.clip([ideal / ratio, ideal * ratio], low, high)
        bands.append(Band(bounds[0], bounds[1], weight * factors))
    composable = [_compute_max_composable_height(goal, limits) for goal in goals]
    edge_high = np.maximum(composable, np.clip(ideal / _MAX_EDGE_ZOOM_RATIO, low, high))
    return [*bands, Band(low, edge_high, _EDGE_ZOOM_WEIGHT)]


def _compute_max_composable_height(goal: CropGoal, limits: CropLimits) -> float:
    """The largest crop that the image's sides allow within the dead zone of the shot's position.

    It is never so small that it truncates a subject whom the shot contains.
    """
    if not (shot := goal.shot) or not shot.is_steady:
        return math.nan
    x_px, position = shot.point_px[0], shot.position[0]
    sides = (x_px, position), (limits.image.w - x_px, 1 - position)
    widths_px = [
        gap_px / (side - shot.dead_zone) for gap_px, side in sides if side > shot.dead_zone
    ]
    height_px = min(widths_px) / limits.aspect_ratio
    body_px = goal.subject.h / (1 - 2 * _CONTAINMENT_MARGIN - shot.headroom) if goal.subject else 0
    is_body_in_shot = body_px <= (shot.height_px or 0)
    return max(height_px, body_px) if is_body_in_shot else height_px


def _filter_shot_heights(goals: Sequence[CropGoal], fits_visible_part: bool) -> Floats:
    """The shots' heights without brief changes. Both filters preserve a monotonic approach.

    With `fits_visible_part`, a morphological closing also fills the dips that occlusion causes.
    """
    runs = []
    for _, group in groupby(goals, lambda goal: goal.shot is None):
        heights_px = np.array(
            [(g.shot.height_px or math.inf) if g.shot else math.nan for g in group]
        )
        radius = _MEDIAN_RADIUS_KNOT_COUNT
        padded = np.pad(heights_px, radius, "median", stat_length=_PADDING_KNOT_COUNT)
        heights_px = np.median(sliding_window_view(padded, 2 * radius + 1), axis=1)
        if fits_visible_part:
            padded = np.pad(heights_px, _CLOSING_KNOT_COUNT - 1, "edge")
            dilated = sliding_window_view(padded, _CLOSING_KNOT_COUNT).max(axis=1)
            heights_px = sliding_window_view(dilated, _CLOSING_KNOT_COUNT).min(axis=1)
        runs.append(heights_px)
    return np.concatenate(runs)


def _create_position_bands(
    goals: Sequence[CropGoal],
    sizes_px: Sequence[Pair],
    axis: int,
    tolerance_factor: float,
    responsiveness: float,
    limits: CropLimits,
) -> list[Band]:
    """Bands for the crop's centre on `axis`, which is 0 for x and 1 for y."""
    rows = []
    for goal, size_px in zip(goals, sizes_px, strict=True):
        ideal_px = dead_zone_px = math.nan
        if shot := goal.shot:
            shot = _scale_top_offset(shot, size_px[1], limits)
            position = shot.compute_position(size_px[1])[axis]
            ideal_px = shot.point_px[axis] + (0.5 - position) * size_px[axis]
            dead_zone_px = shot.dead_zone * size_px[axis]
            if axis == 1 and shot.headroom:
                dead_zone_px = min(dead_zone_px, shot.headroom / 2 * size_px[1])
        preset_px = goal.preset_crop.centre[axis] if goal.preset_crop else math.nan
        contained = _compute_containment_bounds(goal, size_px, axis)
        rows.append((ideal_px, dead_zone_px, preset_px, *contained, size_px[axis] / 2))
    ideal, dead_zone, preset, contained_low, contained_high, half_side = np.transpose(rows)
    tolerance = tolerance_factor * dead_zone
    return [
        Band(half_side, np.maximum(limits.image.size[axis] - half_side, half_side), math.inf),
        Band(preset, preset, _PRESET_WEIGHT),
        Band(contained_low, contained_high, _CONTAINMENT_WEIGHT),
        Band(ideal - tolerance, ideal + tolerance, _TOLERANCE_WEIGHT),
        Band(ideal - dead_zone, ideal + dead_zone, _DEAD_ZONE_WEIGHT * responsiveness),
        Band(ideal, ideal, _IDEAL_WEIGHT),
    ]


def _scale_top_offset(shot: Shot, crop_height_px: float, limits: CropLimits) -> Shot:
    """Keep a person's relative headroom in a crop whose height differs from the shot's."""
    if not (shot.is_steady and shot.height_px):
        return shot
    scale = crop_height_px / clamp(shot.height_px, limits.min_height_px, limits.max_height_px)
    x_px, y_px = shot.point_px
    point_px = x_px, y_px + (scale - 1) * shot.top_offset_px
    return shot._replace(point_px=point_px, top_offset_px=scale * shot.top_offset_px)


def _compute_containment_bounds(goal: CropGoal, size_px: Pair, axis: int) -> Pair:
    """The range of the crop's centre that contains the subject's top, and the rest if it fits."""
    if (subject := goal.subject) is None:
        return _UNBOUNDED
    side_px = size_px[axis]
    reach_px = (0.5 - _CONTAINMENT_MARGIN) * side_px
    if axis == 0:
        slack_px = reach_px - min(subject.w, _MAX_CONTAINED_WIDTH * side_px) / 2
        return subject.centre[0] - slack_px, subject.centre[0] + slack_px
    headroom = goal.shot.headroom if goal.shot else _CONTAINMENT_MARGIN
    if subject.h + headroom * side_px <= 2 * reach_px:
        return subject.y + subject.h - reach_px, subject.y + reach_px
    return (math.nan, subject.y + reach_px) if headroom else _UNBOUNDED
