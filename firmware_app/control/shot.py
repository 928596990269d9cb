"""The desired view of a subject, which is independent of the actuator."""

from typing import NamedTuple

from firmware_app.estimation.lens import Lens
from firmware_app.geometry import Box, Pair

_HEADROOM_DEAD_ZONE_FRACTION = 0.5  # of the headroom; it bounds the vertical dead zone
# A steady shot's dead bands, as fractions of the view:
_SIDE_BAND = 0.12
_RISE_BAND = 0.08
_DROP_BAND = 0.06
_STEADY_DEAD_ZONES = 0.08, 0.02  # after the dead bands; the first absorbs a pan's overshoot


class Shot(NamedTuple):
    """A point of the image, its desired position in the view, and the view's desired size."""

    point_px: Pair
    position: Pair  # as fractions of the view
    height_px: float | None  # of the view; None leaves the zoom unchanged
    top_offset_px: float  # from the point up to the subject's top
    headroom: float  # the minimum space above the subject, as a fraction of the view
    dead_zone: float  # as a fraction of the view
    is_steady: bool = False  # dead bands replace most of the dead zone, for fewer reversals

    def compute_dead_bands(self, width: float, height: float) -> tuple[Pair, Pair]:
        """The point's free travel (left, right) and (up, down), in a view of that size."""
        if not self.is_steady:
            return (0, 0), (0, 0)
        return (_SIDE_BAND * width,) * 2, (_RISE_BAND * height, _DROP_BAND * height)

    def compute_position(self, view_height_px: float) -> Pair:
        """`position`, lowered if a view of that height would otherwise lose the headroom."""
        x, y = self.position
        if self.headroom:
            y = max(y, self.headroom + self.top_offset_px / view_height_px)
        return x, y

    def compute_error_deg(self, lens: Lens, view: Box) -> Pair:
        """The angles, right and up, from the desired position in `view` to the point."""
        desired = lens.to_angles(Box(*self.compute_position(view.h), 0, 0).to_absolute(view).centre)
        right, up = lens.to_angles(self.point_px)
        return right - desired[0], up - desired[1]

    def compute_dead_zones(self, view_height_px: float) -> Pair:
        """The horizontal and vertical dead zones, as fractions of the view."""
        if self.is_steady:
            return _STEADY_DEAD_ZONES
        if not self.headroom:
            return self.dead_zone, self.dead_zone
        top = self.compute_position(view_height_px)[1] - self.top_offset_px / view_height_px
        return self.dead_zone, min(self.dead_zone, _HEADROOM_DEAD_ZONE_FRACTION * top)
