"""Boxes and image transforms, in 0-based pixels of the source image."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Image = NDArray[Any]
Floats = NDArray[Any]
Pair = tuple[float, float]


class Box(NamedTuple):
    """An axis-aligned rectangle: its top-left corner, width and height."""

    x: float
    y: float
    w: float
    h: float

    @classmethod
    def from_centre(cls, centre: Pair, size: Pair) -> "Box":
        return cls(centre[0] - size[0] / 2, centre[1] - size[1] / 2, size[0], size[1])

    @property
    def centre(self) -> Pair:
        return self.x + self.w / 2, self.y + self.h / 2

    @property
    def size(self) -> Pair:
        return self.w, self.h

    @property
    def area(self) -> float:
        return self.w * self.h

    @property
    def side(self) -> float:
        """The side length of a square of the same area."""
        return math.sqrt(self.area)

    def translate_by(self, dx: float, dy: float) -> "Box":
        return Box(self.x + dx, self.y + dy, self.w, self.h)

    def scale_by(self, factor: float) -> "Box":
        """Scale the box about its centre."""
        return Box.from_centre(self.centre, (self.w * factor, self.h * factor))

    def intersection(self, other: "Box") -> "Box":
        """The overlapping region, with an area of 0 if the boxes are disjoint."""
        left = max(self.x, other.x)
        top = max(self.y, other.y)
        right = min(self.x + self.w, other.x + other.w)
        bottom = min(self.y + self.h, other.y + other.h)
        return Box(left, top, max(right - left, 0.0), max(bottom - top, 0.0))

    def union(self, other: "Box") -> "Box":
        """The smallest box that contains both."""
        left = min(self.x, other.x)
        top = min(self.y, other.y)
        right = max(self.x + self.w, other.x + other.w)
        return Box(left, top, right - left, max(self.y + self.h, other.y + other.h) - top)

    def clamp_to(self, region: "Box") -> "Box":
        """Translate the box into `region`, and shrink it only where it is larger."""
        w = min(self.w, region.w)
        h = min(self.h, region.h)
        x = clamp(self.centre[0] - w / 2, region.x, region.x + region.w - w)
        y = clamp(self.centre[1] - h / 2, region.y, region.y + region.h - h)
        return Box(x, y, w, h)

    def iou(self, other: "Box") -> float:
        """Intersection over union."""
        overlap_area = self.intersection(other).area
        return overlap_area / (self.area + other.area - overlap_area) if overlap_area else 0.0

    def compute_overlap(self, other: "Box") -> float:
        """The overlap coefficient: intersection over the smaller area."""
        overlap_area = self.intersection(other).area
        return overlap_area / min(self.area, other.area) if overlap_area else 0.0

    def to_relative(self, outer: "Box") -> "Box":
        """Express the box in fractions of `outer`. The inverse of `to_absolute`."""
        x, y, w, h = outer
        return Box((self.x - x) / w, (self.y - y) / h, self.w / w, self.h / h)

    def to_absolute(self, outer: "Box") -> "Box":
        """Convert from fractions of `outer` to the units of `outer`."""
        x, y, w, h = outer
        return Box(x + self.x * w, y + self.y * h, self.w * w, self.h * h)

    def interpolate_to(self, other: "Box", fraction: float) -> "Box":
        """Interpolate linearly: a `fraction` of 0 gives this box, and 1 gives `other`."""
        return Box(*(old + fraction * (new - old) for old, new in zip(self, other, strict=True)))

    def with_side(self, side: float) -> "Box":
        return self.scale_by(side / self.side)

    def contains(self, point: Pair) -> bool:
        return self.x <= point[0] <= self.x + self.w and self.y <= point[1] <= self.y + self.h


class ImageTransform(NamedTuple):
    """The image motion of static points under camera rotation and zoom: a scale, then a shift."""

    shift_px: Pair = (0.0, 0.0)
    scale: float = 1.0

    @classmethod
    def from_displacement(
        cls, point_px: Pair, displacement_px: Pair, scale: float
    ) -> "ImageTransform":
        """The transform with this `scale` that moves `point_px` by `displacement_px`."""
        x, y = (
            displacement - (scale - 1) * coordinate
            for coordinate, displacement in zip(point_px, displacement_px, strict=True)
        )
        return cls((x, y), scale)

    def transform_box(self, box: Box) -> Box:
        (x, y), scale = self
        return Box(scale * box.x + x, scale * box.y + y, scale * box.w, scale * box.h)

    def compose_with(self, second: "ImageTransform") -> "ImageTransform":
        """The transform that applies this one, and then `second`."""
        return ImageTransform(
            second.transform_box(Box(*self.shift_px, 0, 0)).centre, self.scale * second.scale
        )

    @property
    def inverse(self) -> "ImageTransform":
        (x, y), scale = self
        return ImageTransform((-x / scale, -y / scale), 1 / scale)


IDENTITY_TRANSFORM = ImageTransform()
UNIT_BOX = Box(0.0, 0.0, 1.0, 1.0)  # any box, relative to itself


def get_image_size(image: NDArray[np.generic]) -> tuple[int, int]:
    """Width and height."""
    return image.shape[1], image.shape[0]


def get_image_bounds(image: NDArray[np.generic]) -> Box:
    return Box(0.0, 0.0, *map(float, get_image_size(image)))


def clamp(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


def compute_ramp(value: float, zero: float, one: float) -> float:
    """A linear ramp that is 0 at `zero` and 1 at `one`, clamped to [0, 1]."""
    return clamp((value - zero) / (one - zero), 0.0, 1.0)


def find_truncated_axes(box: Box, region: Box, margin: float = 0.01) -> tuple[bool, bool]:
    """Whether `box` is truncated in x and in y by `region`, less a `margin` fraction per edge."""
    inside = region.scale_by(1 - 2 * margin).intersection(box)
    return inside.w < 0.999 * box.w, inside.h < 0.999 * box.h
