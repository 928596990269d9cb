"""USB cameras, through OpenCV."""

import contextlib
import logging
import os
import time
from collections.abc import Generator
from pathlib import Path

import cv2

from firmware_app.camera.controls import V4l2Controls
from firmware_app.camera.settings import CameraSettings
from firmware_app.errors import FollowcamError
from firmware_app.files import open_utf8_alias
from firmware_app.geometry import Image

log = logging.getLogger(__name__)
_READ_TIMEOUT_S = 2
_FIRST_FRAME_TIMEOUT_S = 10.0
_EXPOSURE_AUTO_PRIORITY = 0x009A0903
_FOCUS_ABSOLUTE = 0x009A090A
_FOCUS_AUTO = 0x009A090C


def _set_focus_and_exposure(path: Path, settings: CameraSettings) -> None:
    """Set the controls that exist. Focus is left alone by default, as a zoom lens must refocus."""
    values = {_EXPOSURE_AUTO_PRIORITY: int(settings.exposure == "long")}
    if settings.focus:
        values[_FOCUS_AUTO] = int(settings.focus == "auto")
    if settings.focus == "far":
        values[_FOCUS_ABSOLUTE] = 0
    with contextlib.suppress(OSError), contextlib.closing(V4l2Controls(str(path))) as controls:
        for control, value in values.items():
            if limits := controls.query_range(control):
                controls.set_values({control: max(value, limits[0])})


def read_device_images(settings: CameraSettings) -> Generator[Image, None, None]:
    """Yield BGR frames from a V4L2 device, and raise `FollowcamError` when they stop."""
    source = settings.source
    path = Path(f"/dev/video{source}" if source.isdecimal() else source)
    if not path.exists():
        raise FollowcamError(
            f"There is no camera at {path}. Check the cable; `followcam doctor` lists the cameras."
        )
    if not os.access(path, os.R_OK | os.W_OK):
        raise FollowcamError(
            f"Permission denied on {path}. Run `sudo usermod -aG video $USER` and log in again."
        )
    os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", str(_READ_TIMEOUT_S))
    with open_utf8_alias(path.resolve()) as name:
        capture = cv2.VideoCapture(name, cv2.CAP_V4L2)
    if not capture.isOpened():
        raise FollowcamError(
            f"{path} does not open as a camera. Stop any program that is using it; "
            "for a Pi or Jetson ribbon camera, set camera.source to rpicam or jetson."
        )
    # MJPG comes first: uncompressed frames are too slow over USB 2.
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
    properties = cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FPS
    requested = *settings.size_px, settings.fps
    for key, value in zip(properties, requested, strict=True):
        capture.set(key, value)
    actual = tuple(capture.get(key) for key in properties)
    if any(abs(a - b) > 0.5 for a, b in zip(requested, actual, strict=True)):
        log.warning(
            "%s: requested %gx%g at %g fps, got %gx%g at %g fps.", path, *requested, *actual
        )
    _set_focus_and_exposure(path, settings)
    try:
        waited_s = 0.0  # for the first frame: reopening the device would restart its warm-up
        polled_s = time.monotonic()
        while (
            (image := capture.read()[1]) is None
            and waited_s < _FIRST_FRAME_TIMEOUT_S
            and path.exists()
        ):
            time.sleep(0.1)
            previous_s, polled_s = polled_s, time.monotonic()
            waited_s += min(polled_s - previous_s, _READ_TIMEOUT_S)  # excludes process stalls
        while image is not None:
            yield image
            image = capture.read()[1]
    finally:
        capture.release()
    raise FollowcamError(f"The camera at {path} stopped sending. Check its cable and power.")
