"""Moves and zooms the crop, which is the part of the image that is output."""

import math

import numpy as np

from firmware_app.control.crop_axis_filter import APPROACH_LAG_RATIO, CropAxisFilter
from firmware_app.control.dead_band import DeadBandFilter
from firmware_app.control.settings import CropSettings
from firmware_app.control.shot import Shot
from firmware_app.geometry import Box, ImageTransform, Pair, clamp

_PAN_VIEWS_PER_S = 0.8
_ZOOM_PER_S = 0.45  # of the log height
_SMOOTH_LAG_S = 0.28  # at tightness 0
_TIGHT_LAG_S = 0.12  # at tightness 1
_ZOOM_LAG_S = 0.35
_GOAL_LAG_S = 0.3
_FULL_LAG_DEAD_ZONE = 0.05  # a smaller dead zone scales the lag too, so that at 0 there is none
_MIN_LAG_FACTOR = 0.3
# A steady shot's vertical lag factor is piecewise linear in the actual over the desired headroom.
_STEADY_HEADROOM_RATIOS = 0.32, 1.6, 1.75, 2.35
_STEADY_LAG_FACTORS = 0.2, 1.0, 1.0, 0.4
_ZOOM_DEAD_ZONE = 0.14  # of the log height


class CropController:
    """Filters the crop's centre and log height, and keeps the crop inside the image."""

    def __init__(
        self, image_size_px: tuple[int, int], output: CropSettings, tightness: float, margin: float
    ) -> None:
        """`margin` is the fraction of the image at each edge to reserve for stabilization."""
        width_px, height_px = output.compute_size(image_size_px)
        self._image_box = Box(0, 0, *image_size_px)
        self._aspect_ratio = width_px / height_px
        full_height_px = min(image_size_px[1], image_size_px[0] / self._aspect_ratio)
        self.max_height_px = full_height_px * (1 - 2 * margin)
        self.min_height_px = min(height_px / output.max_enlargement, self.max_height_px)
        self._zoom_limits = math.log(self.min_height_px), math.log(self.max_height_px)
        self._log_height = CropAxisFilter(self._zoom_limits[1], _ZOOM_PER_S)
        self._axes = [CropAxisFilter(side / 2, _PAN_VIEWS_PER_S) for side in image_size_px]
        self._dead_bands = DeadBandFilter(), DeadBandFilter()
        self._lag_s = _SMOOTH_LAG_S + tightness * (_TIGHT_LAG_S - _SMOOTH_LAG_S)

    @property
    def box(self) -> Box:
        centre = self._axes[0].position, self._axes[1].position
        return Box.from_centre(centre, self._size_px).clamp_to(self._image_box)

    @property
    def _size_px(self) -> Pair:
        height_px = math.exp(self._log_height.position)
        return height_px * self._aspect_ratio, height_px

    def reset_goals(self) -> None:
        for axis in (*self._axes, self._log_height):
            axis.reset_goal()
        for dead_band in self._dead_bands:
            dead_band.reset()

    def stabilize_view(self, shot: Shot | None, transform: ImageTransform, dt_s: float) -> None:
        """With motors: cancel the background's motion, and follow `shot` at a constant size."""
        for axis, shift_px in zip(self._axes, transform.shift_px, strict=True):
            axis.apply_transform(transform.scale, shift_px)
        if shot:
            self.follow_shot(shot._replace(height_px=None, is_steady=False), dt_s)
        else:
            self.approach_goal(self._image_box.centre, self.max_height_px, dt_s)

    def set_box(self, box: Box) -> None:
        self._set_height(box.h)
        self._set_centre(box.centre)

    def cut_to_shot(self, shot: Shot) -> None:
        self._set_height(shot.height_px or self.max_height_px)
        self._set_centre(self._compute_centre(shot))
        self._set_centre(self.box.centre)  # which is clamped to the image

    def follow_shot(self, shot: Shot, dt_s: float) -> None:
        if shot.height_px:
            goal = math.log(shot.height_px)
            self._log_height.update(goal, dt_s, self._zoom_limits, 1, _ZOOM_DEAD_ZONE, _ZOOM_LAG_S)
        lag_s = self._lag_s * min(shot.dead_zone / _FULL_LAG_DEAD_ZONE, 1)
        factor = self._compute_tilt_lag_factor(shot)
        dead_zones = shot.compute_dead_zones(self._size_px[1])
        bands = shot.compute_dead_bands(*self._size_px)
        goals = zip(self._dead_bands, self._compute_centre(shot), bands, strict=True)
        x, y = (dead_band.update(goal, band, dt_s) for dead_band, goal, band in goals)
        self._update_axes((x, y), dt_s, dead_zones, (lag_s, factor * lag_s))

    def approach_goal(self, centre_px: Pair, height_px: float, dt_s: float) -> None:
        """Move towards a fixed view, with no dead zone and no feed-forward."""
        self.reset_goals()
        self._log_height.update(math.log(height_px), dt_s, self._zoom_limits, 1, 0, _GOAL_LAG_S)
        self._update_axes(centre_px, dt_s, (0, 0), (_GOAL_LAG_S, _GOAL_LAG_S))

    def apply_velocity(
        self, right: float, up: float, zoom: float, views_per_s: float, dt_s: float
    ) -> None:
        """`right`, `up` and `zoom` are from -1 to 1. With all at 0 it decelerates to rest."""
        box = self.box
        offset = views_per_s * APPROACH_LAG_RATIO * _GOAL_LAG_S
        centre_px = box.translate_by(right * offset * box.w, -up * offset * box.w).centre
        self.approach_goal(centre_px, box.h * math.exp(-zoom * offset), dt_s)

    def _compute_tilt_lag_factor(self, shot: Shot) -> float:
        """The vertical lag shrinks with the headroom, so that the subject's head stays in view.

        A steady shot's dead band uses up the tolerance, so an excess of headroom shortens it too.
        """
        if not shot.headroom:
            return 1.0
        ratio = (shot.point_px[1] - shot.top_offset_px - self.box.y) / self.box.h / shot.headroom
        if shot.is_steady:
            return float(np.interp(ratio, _STEADY_HEADROOM_RATIOS, _STEADY_LAG_FACTORS))
        return clamp(ratio, _MIN_LAG_FACTOR, 1)

    def _set_height(self, height_px: float) -> None:
        self._log_height.position = clamp(math.log(height_px), *self._zoom_limits)

    def _set_centre(self, centre_px: Pair) -> None:
        self._axes[0].position, self._axes[1].position = centre_px

    def _compute_centre(self, shot: Shot) -> Pair:
        width_px, height_px = self._size_px
        x, y = shot.point_px
        x_fraction, y_fraction = shot.compute_position(height_px)
        return x + (0.5 - x_fraction) * width_px, y + (0.5 - y_fraction) * height_px

    def _update_axes(self, centre_px: Pair, dt_s: float, dead_zones: Pair, lags_s: Pair) -> None:
        for index, (axis, side_px) in enumerate(zip(self._axes, self._size_px, strict=True)):
            limits = side_px / 2, max(self._image_box.size[index] - side_px / 2, side_px / 2)
            axis.update(centre_px[index], dt_s, limits, side_px, dead_zones[index], lags_s[index])
