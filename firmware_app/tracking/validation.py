"""Validation of the frames and boxes that a caller passes to a tracker."""

import math
from collections.abc import Iterable

import numpy as np

from firmware_app.errors import FollowcamError
from firmware_app.geometry import Box, Image, get_image_bounds

MIN_SIDE_PX = 1
_MIN_VISIBLE_FRACTION = 0.1
_MAX_FRAME_SIDE_PX = 32000  # the limit of OpenCV's warp functions


def check_frame(frame: Image) -> Image:
    """Return `frame` as a contiguous array; raise unless it is uint8 grey, BGR or BGRA."""
    if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8:
        kind = getattr(frame, "dtype", type(frame).__name__)
        raise FollowcamError(f"A frame must be an array of uint8, not {kind}.")
    is_valid_shape = frame.ndim == 2 or frame.shape[2:] in ((1,), (3,), (4,))
    if not is_valid_shape or not frame.size or max(frame.shape) > _MAX_FRAME_SIDE_PX:
        raise FollowcamError(
            f"A frame must be a grey, BGR or BGRA image, not of shape {frame.shape}."
        )
    return np.ascontiguousarray(frame)


def check_box(numbers: Iterable[float], frame: Image) -> Box:
    """Return `numbers` as a box; raise if it is degenerate or mostly outside `frame`."""
    try:
        box = Box(*map(float, numbers))
    except (TypeError, ValueError):
        raise FollowcamError(f"A box is four numbers, x, y, w and h, not {numbers!r}.") from None
    name = f"The box {','.join(f'{value:g}' for value in box)}"
    image_bounds = get_image_bounds(frame)
    if not all(map(math.isfinite, box)) or min(box.size) < MIN_SIDE_PX:
        raise FollowcamError(
            f"{name} cannot be tracked. x, y, w, h must be finite, and w and h at least 1 px."
        )
    if box.intersection(image_bounds).area / box.w / box.h < _MIN_VISIBLE_FRACTION:
        raise FollowcamError(
            f"{name} is outside the {image_bounds.w:g}x{image_bounds.h:g} picture. "
            "Give x, y, w, h in pixels from its top left."
        )
    return box
