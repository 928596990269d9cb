"""Full-resolution images in the source's own pixel format, which is converted only on demand."""

import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from firmware_app.geometry import UNIT_BOX, Box, Image, get_image_bounds, get_image_size

ColorMatrix = Literal["smpte170m", "bt709"]  # FFmpeg's names. The first is BT.601.
_MAX_TRACKING_SIDE_PX = 1280
_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
# The gain and offset from full to limited range, for luma and for chroma.
_TO_LIMITED_RANGE = (219 / 255, 16), (224 / 255, 128 * 31 / 255)
_converters = threading.local()  # cached, since creating one costs more than a conversion


class RawImage(NamedTuple):
    """The planes of a BGR or YUV image, with their colour metadata."""

    planes: tuple[Image, ...]  # one BGR plane; or Y, U and V, with any chroma subsampling
    matrix: ColorMatrix = "smpte170m"
    is_full_range: bool = False
    time_s: float | None = None  # on the monotonic clock, if the source has timestamps
    is_predicted: bool = False  # decoded from other frames, unlike a keyframe or a raw frame

    @classmethod
    def from_i420(cls, data: Image, matrix: ColorMatrix, is_full_range: bool = False) -> "RawImage":
        return cls(_split_planes(data), matrix, is_full_range)

    @property
    def size_px(self) -> tuple[int, int]:
        return get_image_size(self.planes[0])

    @property
    def bounds(self) -> Box:
        return get_image_bounds(self.planes[0])

    def map_planes(self, function: Callable[[Image], Image]) -> "RawImage":
        return self._replace(planes=tuple(map(function, self.planes)))

    def downscale_for_tracking(self) -> "RawImage":
        """Return the image at tracking resolution."""
        factor = compute_downscale_factor(self.size_px)
        return self.map_planes(lambda plane: _downscale_plane(plane, factor))

    def crop_and_resize(self, box: Box, size_px: tuple[int, int]) -> "RawImage":
        """Resample `box` to `size_px` with subpixel accuracy, so that a slow pan is smooth."""
        if box == self.bounds and size_px == self.size_px:
            return self
        region = box.to_relative(self.bounds)
        half_px = (size_px[0] // 2, size_px[1] // 2)
        sizes = zip(self.planes, (size_px, half_px, half_px), strict=False)
        planes = tuple(_crop_plane(plane, region, size) for plane, size in sizes)
        return self._replace(planes=planes)

    def to_i420(self) -> Image:
        """Convert to limited-range I420 with the same `matrix`. Odd sizes are truncated."""
        width_px, height_px = (side // 2 * 2 for side in self.size_px)
        if len(self.planes) == 1:
            return cv2.cvtColor(self.planes[0][:height_px, :width_px], cv2.COLOR_BGR2YUV_I420)
        data = self._pack_planes()
        for index, plane in enumerate(_split_planes(data) if self.is_full_range else ()):
            cv2.convertScaleAbs(plane, plane, *_TO_LIMITED_RANGE[index > 0])
        return data

    def to_bgr(self) -> Image:
        if len(self.planes) == 1:
            return self.planes[0]
        import av  # slow to import, and not needed for a USB camera

        if not hasattr(_converters, "to_bgr"):
            _converters.to_bgr = av.video.reformatter.VideoReformatter()
        frame: Any = av.VideoFrame.from_numpy_buffer(self._pack_planes(), format="yuv420p")
        frame.colorspace = 1 if self.matrix == "bt709" else 6
        frame.color_range = 2 if self.is_full_range else 1
        converted = _converters.to_bgr.reformat(frame, format="bgr24", threads=1)
        return np.ascontiguousarray(converted.to_ndarray())

    def _pack_planes(self) -> Image:
        width_px, height_px = (side // 2 * 2 for side in self.size_px)
        data = np.empty((height_px * 3 // 2, width_px), np.uint8)
        planes = self.planes[0][:height_px, :width_px], *self.planes[1:]
        for plane, destination in zip(planes, _split_planes(data), strict=True):
            cv2.resize(plane, get_image_size(destination), destination)
        return data


def compute_downscale_factor(size_px: tuple[int, int]) -> int:
    """Return source pixels per tracking pixel: a power of two, since halving is cheapest."""
    factor = 1
    while max(size_px) > _MAX_TRACKING_SIDE_PX * factor and min(size_px) >= 64 * factor:
        factor *= 2
    return factor


def compute_tracking_size(size_px: tuple[int, int], downscale_factor: int) -> tuple[int, int]:
    """Return the downscaled width and height, which are even if there is any downscaling."""
    width_px, height_px = (side // downscale_factor // 2 * 2 for side in size_px)
    return (width_px, height_px) if downscale_factor > 1 else size_px


def get_default_matrix(height_px: int) -> ColorMatrix:
    """Return the colour matrix that players assume for untagged video of this height."""
    return "bt709" if height_px > 576 else "smpte170m"


def _split_planes(i420: Image) -> tuple[Image, ...]:
    height_px = len(i420) * 2 // 3
    width_px = i420.shape[1]
    return i420[:height_px], *i420[height_px:].reshape(2, height_px // 2, width_px // 2)


def _downscale_plane(plane: Image, factor: int) -> Image:
    width_px, height_px = compute_tracking_size(get_image_size(plane), factor)
    plane = plane[: height_px * factor, : width_px * factor]
    while len(plane) > height_px:
        plane = cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return plane


def _crop_plane(plane: Image, relative_box: Box, size_px: tuple[int, int]) -> Image:
    box = relative_box.to_absolute(get_image_bounds(plane))
    factor = 1
    while box.w >= 2 * factor * size_px[0]:  # halve first, to avoid aliasing
        factor *= 2
    step_x = box.w / factor / size_px[0]
    step_y = box.h / factor / size_px[1]
    left = box.x / factor + step_x / 2 - 0.5
    top = box.y / factor + step_y / 2 - 0.5
    plane = _downscale_plane(plane, factor)
    if relative_box == UNIT_BOX and get_image_size(plane) == size_px:
        return plane
    affine = np.array([[step_x, 0.0, left], [0.0, step_y, top]])
    return cv2.warpAffine(plane, affine, size_px, None, _WARP_FLAGS, cv2.BORDER_REPLICATE)
