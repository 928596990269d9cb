"""JPEG and PNG coding, thumbnails and annotation."""

import cv2
import numpy as np

from firmware_app.camera.raw_image import RawImage
from firmware_app.errors import FollowcamError
from firmware_app.geometry import Box, Image

_STATE_COLOURS = {"tracking": (90, 220, 60), "recovering": (30, 180, 255)}
_LOST_COLOUR = (70, 70, 240)
_MAX_THUMBNAIL_SIDE_PX = 960


def to_jpeg(image: Image, quality: int = 80) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def from_jpeg(jpeg: bytes) -> Image:
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR) if jpeg else None
    if image is None:
        raise FollowcamError("A stored frame is damaged, and cannot be decoded.")
    return image


def to_png(image: Image) -> bytes:
    return cv2.imencode(".png", image)[1].tobytes()


def from_png(png: bytes) -> Image:
    """Decode to grayscale."""
    return cv2.cvtColor(from_jpeg(png), cv2.COLOR_BGR2GRAY)


def encode_thumbnail(image: RawImage, box: Box) -> bytes:
    """Return a 4:3 JPEG crop around `box`, with enough background to show its location."""
    width_px = max(2 * box.w, 2 * box.h, min(image.size_px) / 2)
    region = Box.from_centre(box.centre, (width_px, 0.75 * width_px)).clamp_to(image.bounds)
    scale = min(_MAX_THUMBNAIL_SIDE_PX / max(region.size), 1)
    width, height = (max(round(scale * side / 2) * 2, 2) for side in region.size)
    return to_jpeg(image.crop_and_resize(region, (width, height)).to_bgr(), quality=85)


def annotate_image(image: Image, state: str, box: Box | None, caption: str = "") -> Image:
    """Return a copy of `image` with `box`, and a title bar that shows `state` and `caption`."""
    canvas = image.copy()
    colour = _STATE_COLOURS.get(state, _LOST_COLOUR)
    scale = max(canvas.shape[1] / 1100, 0.35)
    thickness = max(round(2 * scale), 1)
    if box:
        cv2.rectangle(canvas, [round(value) for value in box], colour, thickness + 1)
    canvas[: round(36 * scale)] //= 3
    origin = round(10 * scale), round(26 * scale)
    text, font = f"{state}  {caption}", cv2.FONT_HERSHEY_SIMPLEX
    cv2.putText(canvas, text, origin, font, 0.8 * scale, colour, thickness, cv2.LINE_AA)
    return canvas
