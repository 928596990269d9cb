"""Composes a shot from the tracked boxes: its size, headroom, lead room and dead zone."""

import math

from firmware_app.control.shot import Shot
from firmware_app.framing.height_estimator import HEIGHT_WINDOW_S, HeightEstimator, SlidingWindow
from firmware_app.framing.results import TrackedObjects
from firmware_app.framing.settings import FramingSettings
from firmware_app.geometry import Box, clamp

# For each shot, in view heights: a person's full height, and the box of any other subject.
_PERSON_HEIGHTS = {"full": 0.76, "waist": 1.55, "close": 2.8}
_FILLS = {"auto": 0.4, "full": 0.55, "waist": 0.7, "close": 0.85}
_PERSON_FILL = 0.7  # of a person's box in the shot `auto`
_GROUP_FILL = 0.75  # of the view's width
_MAX_GROUP_FILL = 0.9  # of the widest view's
_HEADROOM = 0.12
_DEAD_ZONE = 0.05
_COMPOSED_DEAD_ZONE = 0.1
_FULL_LEAD_VIEWS_PER_S = 0.2
_GROUP_DISTANCE_HEIGHTS = 1.2
_GROUP_JOIN_S = 3.0
_GROUP_LEAVE_S = 1.5


class ShotComposer:
    """Applies the `framing` settings to one subject."""

    def __init__(
        self,
        framing: FramingSettings,
        image_box: Box,
        view: Box,
        is_digital: bool,
        min_height_px: float = 0.0,
    ) -> None:
        """`view` is the largest part of the image that is output, and `min_height_px` the least."""
        self._min_height_px = min_height_px
        self._framing = framing
        self._image_box = image_box
        self._view = view
        self._is_digital = is_digital
        self._height_estimator = HeightEstimator()
        self._view_heights_px = SlidingWindow(HEIGHT_WINDOW_S)  # at a zoom of 1
        self._velocity = 0.0  # horizontal, from -1 to 1
        self._adjacent_s = 0.0
        self._companion: Box | None = None  # relative to the subject's body

    def compose_shot(self, objects: TrackedObjects, zoom: float, dt_s: float) -> Shot:
        """`zoom` is the lens's cumulative zoom factor."""
        framing = self._framing
        box = objects.box
        is_named = framing.shot != "auto" and framing.size is None
        # A track with no detections does not survive a lens zooming past its box, so only a crop
        # may treat an unclassified subject as a person.
        is_assumed_person = is_named and self._is_digital and not objects.label
        is_person = objects.label == "person" or is_assumed_person
        headroom = _HEADROOM * is_person if framing.head_room is None else framing.head_room
        point_px = box.centre
        height_px: float | None = None
        if is_person and is_named:
            person_px = self._height_estimator.update(objects.body, self._image_box, zoom, dt_s)
            box = objects.body
            if framing.group:
                box = self._update_group(objects, person_px, zoom, dt_s)
            height_px = person_px / _PERSON_HEIGHTS[framing.shot]
            point_px = (
                box.centre[0],
                box.y + (0.5 - _HEADROOM) * max(height_px, self._min_height_px),
            )
            if self._companion:
                height_px = max(height_px, self._fit_view(box._replace(h=0), _GROUP_FILL))
        elif framing.size:
            height_px = self._filter_height(box.h / framing.size, zoom, dt_s)
        elif is_named or self._is_digital:
            fill = _PERSON_FILL if is_person else _FILLS[framing.shot]
            height_px = self._filter_height(self._fit_view(box, fill), zoom, dt_s)
        default_zone = _COMPOSED_DEAD_ZONE if height_px and not framing.size else _DEAD_ZONE
        dead_zone = default_zone if framing.dead_zone is None else framing.dead_zone
        position = framing.x - self._update_lead_room(objects, height_px, dt_s), framing.y
        is_steady = is_person and framing.dead_zone is None and default_zone == _COMPOSED_DEAD_ZONE
        top_offset_px = point_px[1] - box.y
        return Shot(point_px, position, height_px, top_offset_px, headroom, dead_zone, is_steady)

    def _filter_height(self, height_px: float, zoom: float, dt_s: float) -> float:
        """A running median, so that a brief outlier does not start a zoom."""
        self._view_heights_px.add_sample(height_px / zoom, dt_s)
        return self._view_heights_px.compute_quantile(0.5) * zoom

    def _fit_view(self, box: Box, fill: float) -> float:
        """The height of the smallest view of which `box` spans at most the fraction `fill`."""
        return max(box.h, box.w * self._view.h / self._view.w) / fill

    def _update_lead_room(
        self, objects: TrackedObjects, height_px: float | None, dt_s: float
    ) -> float:
        """The space to add ahead of the subject, as a signed fraction of the view's width."""
        width_px = self._view.w * min((height_px or math.inf) / self._view.h, 1)
        velocity = math.tanh(objects.right_px_s / width_px / _FULL_LEAD_VIEWS_PER_S)
        self._velocity += (velocity - self._velocity) * dt_s  # a 1 s low-pass, against oscillation
        return self._framing.lead_room * self._velocity

    def _update_group(
        self, objects: TrackedObjects, person_height_px: float, zoom: float, dt_s: float
    ) -> Box:
        """The subject's body, united with that of a companion who has stayed adjacent.

        Both must fit in the widest view, which would otherwise show the gap between them.
        """
        body = objects.body
        max_width_px = _MAX_GROUP_FILL * self._view.w * max(zoom, 1)
        adjacent = [
            each
            for each in objects.others
            if abs(each.centre[0] - body.centre[0]) < _GROUP_DISTANCE_HEIGHTS * person_height_px
            and abs(each.y - body.y) < 0.25 * person_height_px
            and 0.7 < each.h / body.h < 1.4
            and body.union(each).w < max_width_px
        ]
        change_s = dt_s if adjacent else -dt_s * _GROUP_JOIN_S / _GROUP_LEAVE_S
        self._adjacent_s = clamp(self._adjacent_s + change_s, 0, _GROUP_JOIN_S)
        if adjacent and (self._companion or self._adjacent_s == _GROUP_JOIN_S):
            nearest = min(adjacent, key=lambda each: abs(each.x - body.x)).to_relative(body)
            self._companion = (self._companion or nearest).interpolate_to(nearest, min(2 * dt_s, 1))
        elif not self._adjacent_s:
            self._companion = None
        return body.union(self._companion.to_absolute(body)) if self._companion else body
