"""Reads a camera in its own thread, keeps the latest frame, and reopens it after a failure."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2

from firmware_app.camera.files import Frame, VideoReader, check_size
from firmware_app.camera.freeze import FROZEN_FAULT, FreezeDetector
from firmware_app.camera.packets import AudioSamples, Packet
from firmware_app.camera.raw_image import RawImage
from firmware_app.camera.settings import CameraSettings, classify_source
from firmware_app.camera.subprocess_sources import (
    build_jetson_pipeline,
    read_gstreamer_images,
    read_rpicam_images,
)
from firmware_app.camera.usb import read_device_images
from firmware_app.errors import FollowcamError, LoginError
from firmware_app.files import escape_non_utf8
from firmware_app.geometry import Image

_Item = Image | RawImage | Packet | AudioSamples | str  # a string says why there is no frame yet
CameraSource = Callable[[], Generator[_Item, None, None]]  # only a file's generator returns
_RETRY_INTERVAL_S = 0.5
_ROTATIONS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


def _read_in_real_time(video: VideoReader) -> Generator[Image, None, None]:
    start_s = time.monotonic()
    for image, time_s in video:
        time.sleep(max(start_s + time_s - time.monotonic(), 0))
        yield image


class Capture(NamedTuple):
    """A full-size image, and its downscaled BGR copy for tracking with the arrival time."""

    raw_image: RawImage
    frame: Frame

    @property
    def time_s(self) -> float:
        return self.frame.time_s

    @classmethod
    def from_raw_image(cls, raw_image: RawImage, time_s: float) -> "Capture":
        return cls(raw_image, Frame(raw_image.downscale_for_tracking().to_bgr(), time_s))


def create_source(settings: CameraSettings, with_audio: bool) -> CameraSource:
    """Return the generator function that reads `settings.source`. Each call reopens it."""
    match classify_source(settings.source):
        case "device":
            return partial(read_device_images, settings)
        case "url":
            from firmware_app.camera.stream import read_stream_items  # slow to import

            return partial(read_stream_items, settings, with_audio)
        case "rpicam":
            return partial(read_rpicam_images, settings)
        case "jetson":
            return partial(read_gstreamer_images, build_jetson_pipeline(settings))
        case "pipeline":
            return partial(read_gstreamer_images, settings.source)
        case "file":
            from firmware_app.camera.stream import read_file_items

            video = VideoReader(Path(settings.source), settings.fps)  # validates the file
            if video.path.is_file():
                return partial(read_file_items, video.path, with_audio)
            return partial(_read_in_real_time, video)


class LiveCamera:
    """Buffers only the latest frame of a source, so a slow consumer adds no latency.

    `on_media`, if set, receives encoded packets and audio on the camera thread.
    """

    def __init__(
        self, settings: CameraSettings, source: CameraSource | None = None, with_audio: bool = False
    ) -> None:
        self._settings = settings
        self._source = source or create_source(settings, with_audio)
        self.on_media: Callable[[Packet | AudioSamples], None] | None = None
        self._latest: tuple[RawImage, float] | None = None
        self._freeze_detector = None if settings.may_repeat_frames else FreezeDetector()
        self._has_read_first_frame = False
        self._is_interrupted = False
        self._frame_available = threading.Condition()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._read_source, name="camera", daemon=True)
        self.dropped_count = 0
        self.fault: str | None = None
        self.has_ended = False
        self.has_failed = False

    def start(self) -> None:
        self._thread.start()

    def read_capture(self, timeout_s: float) -> Capture | None:
        """Return the latest unread frame, or None after `timeout_s` or `interrupt_read`."""
        with self._frame_available:
            self._frame_available.wait_for(lambda: self._latest or self._is_interrupted, timeout_s)
            self._is_interrupted = False
            latest = self._latest
            self._latest = None
            self._has_read_first_frame |= latest is not None
        # Converted on the caller's thread, in parallel with decoding the next frame.
        return Capture.from_raw_image(*latest) if latest else None

    def interrupt_read(self) -> None:
        """Make the current or next `read_capture` return without waiting."""
        with self._frame_available:
            self._is_interrupted = True
            self._frame_available.notify()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(timeout=1.5)

    def _read_source(self) -> None:
        rejection_count = 0
        while not self._closing.is_set() and not self.has_ended:
            try:
                with contextlib.closing(self._source()) as items:
                    for item in items:
                        self._handle_item(item)
                        if self._closing.is_set():
                            return
                self.has_ended = True
            except (FollowcamError, OSError, cv2.error) as error:
                self.fault = escape_non_utf8(str(error).strip())
                self.has_failed = True
                if isinstance(error, LoginError):
                    rejection_count += 1
                    self._closing.wait(LoginError.get_retry_delay_s(rejection_count))
                else:
                    rejection_count = 0
                    self._closing.wait(_RETRY_INTERVAL_S)

    def _handle_item(self, item: _Item) -> None:
        if isinstance(item, str):
            self.fault = item
        elif isinstance(item, Packet | AudioSamples):
            if on_media := self.on_media:
                on_media(item)
        else:
            image = item if isinstance(item, RawImage) else RawImage((item,))
            self._store_image(image, time.monotonic())

    def _store_image(self, image: RawImage, arrival_s: float) -> None:
        settings = self._settings
        check_size(*image.size_px, "The camera's image")
        is_frozen = self._freeze_detector and self._freeze_detector.check_frame(image, arrival_s)
        if settings.rotate:
            image = image.map_planes(lambda plane: cv2.rotate(plane, _ROTATIONS[settings.rotate]))
        if settings.mirror or settings.flip:
            flip_code = settings.mirror - 2 * (settings.mirror and settings.flip)
            image = image.map_planes(lambda plane: cv2.flip(plane, flip_code))
        with self._frame_available:
            self.fault = FROZEN_FAULT if is_frozen else None
            self.dropped_count += self._latest is not None
            # The first frame is never overwritten, since `target.box` refers to it.
            if self._has_read_first_frame or self._latest is None:
                self._latest = image, arrival_s
            self._frame_available.notify()
